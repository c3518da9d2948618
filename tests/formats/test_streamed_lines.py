"""Text and JSON lines in blocks give what their index gives."""

import itertools
import json
import os
import random

import numpy as np
import pytest
from support.blocks import Streamed, check, good_rows, summary
from support.helpers import json_lines
from support.tables import PACKERS, SAVED, write

from feedline.errors import DataError
from feedline.formats import lines

ROWS = [
    {"id": n, "text": "é" * (n % 5) + f"t{n}", "ids": list(range(1 + n % 3)), "meta": {"a": n}}
    for n in range(7)
]
MESSY = b'@{"a": 1}\r\n\n \n{"a": 2}\nbroken\n@\n@{"a":3}\n\xff\n{"a": 4}'.replace(b"@", lines.MARK)


@pytest.mark.parametrize("kind", ["jsonl", "text"])
@pytest.mark.parametrize("saved", SAVED)
def test_a_file_gives_its_indexed_rows_however_it_was_saved(tmp_path, kind, saved):
    path = write(tmp_path / "a", SAVED[saved](json_lines(ROWS)))
    assert len(check(kind, path, sizes=(1, 150))) == len(ROWS)


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_array_is_cut_between_its_objects(tmp_path, indent):
    path = write(tmp_path / "a.json", json.dumps([*ROWS[:3], "x", *ROWS[3:]], indent=indent))
    assert len(check("jsonl", path, sizes=(1, 150, 10**6))) == len(ROWS)
    assert not Streamed("jsonl", path).sections()[0][1].by_line


def test_a_file_can_be_one_sample(tmp_path):
    paths = [
        write(tmp_path / "a", "x\r\ny\n"),
        write(tmp_path / "b", b"\xff\xff"),
        write(tmp_path / "c", ""),
    ]
    assert len(check("text", paths, sample_by="file")) == 2


def test_a_block_ends_at_the_first_border_at_or_after_its_size(tmp_path):
    path = write(tmp_path / "a.txt", "aaa\nbbb\nc\nddddddddddd\ne\n")
    packed = write(tmp_path / "a.txt.zst", PACKERS["zst"](path.read_bytes()))
    for size, counts in {8: [2, 2, 1], 9: [3, 1, 1], 11: [4, 1]}.items():
        blocks = Streamed("text", path, size).blocks()
        assert [block.count for block in blocks] == counts
        assert [b.digest for b in Streamed("text", packed, size).blocks()] == [
            b.digest for b in blocks
        ]
    assert len({block.digest for block in Streamed("text", path, 1).blocks()}) == 5


@pytest.mark.parametrize("kind", ["jsonl", "text"])
def test_spans_share_out_the_rows_by_their_first_byte(tmp_path, kind):
    path = write(tmp_path / "a", MESSY)
    check(kind, path)
    stream = Streamed(kind, path, 12)
    ((unit, section),) = stream.sections()

    def rows(span):
        found = []
        for block in stream.source.blocks_of(unit, section, None, span):
            assert block.first == len(found)
            good = iter(summary(block)[-1])
            found += [(at, block.bad.get(row) or next(good)) for row, at in enumerate(block.starts)]
        return found

    whole = rows(None)
    starts = [3, 16, 25, 36, 47, 49] if kind == "jsonl" else [3, 16, 25, 32, 36, 47, 49]
    assert [at for at, _ in whole] == starts
    for cut in range(len(MESSY) + 1):
        for low, high in [(0, cut), (cut, cut + 1), (cut, len(MESSY))]:
            assert rows((low, high)) == [each for each in whole if low <= each[0] < high]
    for row, start in enumerate(starts):
        assert stream.source.line_numbers(unit, np.array([start])).tolist() == [row]
    first, *rest = stream.source.blocks_of(unit, section, None, (5, 48))
    again = stream.source.blocks_of(unit, section, first.next, (5, 48))
    assert list(map(summary, again)) == list(map(summary, rest)) != []


def test_a_line_that_is_too_long_is_one_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MOST_RECORD", 20)
    path = write(tmp_path / "a.txt", "a\n" + "b" * 21 + "\n" + "c" * 20 + "\n" + "d" * 9000)
    stream = Streamed("text", path, 8)
    assert stream.column("text") == ["a", "c" * 20]
    assert stream.bad() == {1: lines.TOO_LONG, 3: lines.TOO_LONG}


def test_empty_files_have_no_blocks_and_do_not_set_the_fields(tmp_path):
    paths = [
        write(tmp_path / n, t) for n, t in zip("abcd", ["", "\n\n", "x\n", '{"a": 1}'], strict=True)
    ]
    assert list(Streamed("jsonl", paths).fields) == ["a"]
    assert len(check("jsonl", paths)) == 1
    assert Streamed("jsonl", paths[:2]).blocks() == []


@pytest.mark.parametrize(
    ("first", "later", "kept"),
    [
        (1, [2.0, 2.5, None, "3", True, [1], 2**60, 2**70, 1e30], [2, 2**60]),
        (0.5, [2, 2**53 + 1, None, 2**70, 1.5], [2.0, 1.5]),
        (True, [False, 1, None], [False]),
        ("a", [None, 5, ["b"], "c"], [None, "c"]),
        ([1], [[], [2.0], [2.5], [None], 3, None, [[1]], ["a"], [2**60]], [[], [2], [2**60]]),
        ([0.5], [[1, 2], [2**53 + 1, 0.5]], [[1.0, 2.0]]),
        ({"a": 1}, [1, "b", None, [1, 2]], [1, "b", None, [1, 2]]),
    ],
)
def test_later_values_take_the_first_type_or_are_bad(tmp_path, first, later, kept):
    paths = [write(tmp_path / "a", json_lines([{"x": first}]))]
    paths.append(write(tmp_path / "b", json_lines({"x": each} for each in later)))
    for size in (1, 25, 10**6):
        stream = Streamed("jsonl", paths, size)
        assert repr(stream.column("x")) == repr([first, *kept])
        assert len(stream.bad()) == len(later) - len(kept)
        assert all('field "x" is' in cause for cause in stream.bad().values())


@pytest.mark.parametrize(
    ("first", "later", "kept"),
    [
        (1, [2.0, None, 2.5, "3", 4], [2, None, 4]),
        (0.5, [2, None, 2**53 + 1, 3], [2.0, None, 3.0]),
        ([1], [[2.0], None, [3, None], [0.5], 4, []], [[2], None, [3, None], []]),
    ],
)
def test_numbers_that_start_with_a_null_among_them_may_have_more(tmp_path, first, later, kept):
    paths = [write(tmp_path / "a", json_lines([{"x": None}, {"x": first}]))]
    paths.append(write(tmp_path / "b", json_lines({"x": each} for each in later)))
    for size in (13, 25, 10**6):
        stream = Streamed("jsonl", paths, size)
        assert repr(stream.column("x")) == repr([None, first, *kept])
        assert len(stream.bad()) == len(later) - len(kept)


def test_later_keys_are_passed_over_and_a_missing_field_shows_the_others(tmp_path):
    path = write(tmp_path / "a", json_lines([{"a": "x", "n": [1]}, {"b": 1, "n": [1, 2]}]))
    stream = Streamed("jsonl", path, 1)
    assert [list(block.unknown) for block in stream.blocks()] == [[], ["b"]]
    assert stream.column("a") == ["x", None]
    assert [b.sizes(good_rows(b), "n").tolist() for b in stream.blocks()] == [[1], [2]]
    assert not any(block.unknown for block in Streamed("jsonl", path, 1, fields=["a"]).blocks())
    assert set(Streamed("jsonl", path, 1, fields=["a", "z"]).fields) == {"a", "n"}


def test_a_file_of_another_kind_is_refused_without_reading_all_of_it(tmp_path):
    with pytest.raises(DataError, match=r"(?s)not valid JSON.*None of the first"):
        Streamed("jsonl", write(tmp_path / "a", "x\n" * 20_000), 4000)


@pytest.mark.parametrize("packer", PACKERS)
def test_a_cut_file_stops_the_stream(tmp_path, packer):
    paths = [
        write(tmp_path / "a", "x\n"),
        write(tmp_path / "b", PACKERS[packer](b"abc\n" * 999)[:-9]),
    ]
    with pytest.raises(DataError, match="cut short"):
        Streamed("text", paths).blocks()


def test_a_file_that_changes_stops_the_stream(tmp_path):
    stream = Streamed("text", path := write(tmp_path / "a", "x\ny\n"))
    os.utime(write(path, "x\nz\n"), (1, 1))
    with pytest.raises(DataError, match="changed while in use"):
        stream.blocks()


def served(web, count=30_000):
    rng = random.Random(0)
    texts = [rng.randbytes(50).hex() for _ in range(count)]
    return texts, write(web.folder / "a.txt", "\n".join(texts) + "\n").stat().st_size


@pytest.mark.parametrize("ranges", [True, False])
def test_a_remote_file_is_downloaded_once_and_leaves_nothing(web, cache, ranges):
    texts, size = served(web)
    web.ranges = ranges
    stream = Streamed("text", f"{web.url}/a.txt", 1 << 18)
    (opened,) = stream.sections()
    web.forget()
    found = [b.read(good_rows(b), None)["text"] for b in stream.source.blocks_of(*opened)]
    assert list(itertools.chain(*found)) == texts
    assert len(web.gets) <= 4
    assert web.sent == size or not ranges
    assert not [each for each in cache.rglob("*") if each.is_file()]


def test_a_span_or_a_bookmark_downloads_little_more_than_its_rows(web):
    texts, _ = served(web)
    stream = Streamed("text", f"{web.url}/a.txt", 1 << 16)
    (opened,) = stream.sections()
    web.forget()
    blocks = list(stream.source.blocks_of(*opened, None, (1_010_000, 1_212_000)))
    assert [t for b in blocks for t in b.read(good_rows(b), None)["text"]] == texts[10_000:12_000]
    assert web.sent < 210_000
    web.forget()
    assert next(stream.source.blocks_of(*opened, blocks[0].next)).digest == blocks[1].digest
    assert web.sent < 140_000


def test_a_dropped_connection_is_taken_up_and_a_lasting_failure_stops_the_stream(web):
    texts, _ = served(web, 3000)
    stream = Streamed("text", f"{web.url}/a.txt", 1 << 16)
    faults = itertools.cycle(["cut", None, "short"])
    web.fault = lambda request: next(faults)
    assert stream.column("text") == texts
    web.fault = lambda request: 404
    with pytest.raises(DataError, match="no longer on the server"):
        stream.blocks()


def test_bytes_stay_on_disk_only_within_a_limit(web, cache):
    texts, size = served(web)
    stream = Streamed("text", f"{web.url}/a.txt", runner={"cache_limit": 2_300_000})
    assert stream.column("text") == texts
    assert 0 < sum(each.stat().st_size for each in cache.rglob("*") if each.is_file()) <= 2_300_000
    web.forget()
    assert stream.column("text") == texts
    assert web.sent < size / 2


def test_real_files(samples):
    for path in sorted((samples / "jsonl").iterdir()):
        assert check("jsonl", path, sizes=[100_000])
