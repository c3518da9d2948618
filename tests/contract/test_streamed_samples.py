"""A format that only yields dicts can be read in blocks too."""

import json

import pytest
from support.blocks import Streamed, check
from support.helpers import chain, json_lines, run
from support.tables import PACKERS, stage, write

import feedline


class Dicts(feedline.FileSource):
    type_name = "dicts"

    def samples(self, stream):
        for line in stream:
            yield json.loads(line) or feedline.DataError("it is null")


@pytest.mark.parametrize(("name", "pack"), [("a", bytes), ("a.zst", PACKERS["zst"])])
def test_yielded_rows_come_as_the_index_gives_them(tmp_path, name, pack):
    rows = [{"ids": [n] * (1 + n % 3), "text": f"t{n}", "meta": {"a": n}} for n in range(7)]
    path = write(tmp_path / name, pack(json_lines([*rows[:2], None, *rows[2:]]).encode()))
    assert len(check(Dicts, path, sizes=(1, 150, 10**6))) == 7
    stream = Streamed(Dicts, path, 150, fields=["text"])
    assert (list(stream.fields), stream.bad()) == (["text"], {2: "it is null"})
    assert [block.count for block in stream.blocks()] == [4, 3, 1]
    assert len({block.digest for block in stream.blocks()}) == 3


def test_a_plugin_gets_the_option_stream(tmp_path, cache):
    feedline.register("streamed_dicts")(type("Registered", (Dicts,), {}))
    path = write(tmp_path / "a", json_lines({"n": n} for n in range(5)))
    source = stage("streamed_dicts", path, stream=True, block_bytes=100)
    assert run(chain(source, {"type": "batch", "size": 5}))[0]["n"] == [0, 1, 2, 3, 4]
    assert not [each for each in cache.rglob("*") if each.is_file()]
