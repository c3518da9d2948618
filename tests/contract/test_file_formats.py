"""File formats and export formats that a plugin adds."""

import gzip
import itertools
import json
import sys

import pytest
import torch
from support.exporting import export, files, manifest
from support.helpers import chain, run, table, through_json
from support.transforming import batch, column, functions

import feedline

_numbers = itertools.count()

SOURCE = """
import json, numpy as np, feedline
from feedline import Field
opened = []

@feedline.register("{name}")
class Rows(feedline.FileSource):
    suffixes = (".rows",)
    {fields}

    def samples(self, stream):
        opened.append(1)
        for line in stream:
            row = json.loads(line)
            yield feedline.DataError("it is null") if row is None else {sample}
"""

WRITER = """
import feedline

@feedline.register("{name}")
class Ids(feedline.Writer):
    rows_per_file = 4

    def write(self, part, pieces, folder):
        {body}
"""
WRITES = "(folder / part.name).write_text(str([row['id'] for rows in pieces for row in rows]))"


@pytest.fixture
def name():
    return f"own_format_{next(_numbers)}"


@pytest.fixture
def source(tmp_path, name):
    def make(rows, sample="row", fields=""):
        (tmp_path / "a.rows").write_text("".join(json.dumps(row) + "\n" for row in rows))
        text = SOURCE.format(name=name, sample=sample, fields=fields and f"fields = {fields}")
        make.module = functions(tmp_path, text, name)
        return {"type": name, "path": str(tmp_path)}

    return make


def test_rows_come_back_as_they_were_yielded_from_plain_and_packed_files(source, tmp_path):
    rows = [{"n": n, "ids": [n] * (n % 3), "meta": {"a": [n]}, "s": str(n)} for n in range(4100)]
    del rows[-1]["s"]
    stage = source(rows)
    (tmp_path / "b.ROWS.gz").write_bytes(gzip.compress(json.dumps(rows[1]).encode()))
    (tmp_path / "empty.rows").touch(), (tmp_path / "other.txt.gz").touch()
    found = run(chain(stage, batch(5000)))
    for key in ("n", "meta", "s"):
        assert column(found, key) == [row.get(key) for row in [*rows, rows[1]]]
    assert [ids[:1] for ids in column(found, "ids")][4:6] == [[4], [5]]


def test_a_reader_may_fill_one_dict_again_for_each_row(source):
    stage = source(
        [[1], [2]], "(kept := vars(self).setdefault('kept', {'n': []}))['n'].__init__(row) or kept"
    )
    assert run(chain(stage)) == [{"n": [1]}, {"n": [2]}]


def test_declared_fields_are_validated_and_typed_and_what_does_not_fit_is_bad(source):
    rows = [{"x": [1, 2]}, None, {"x": [300]}, {"x": [1.5]}, {"x": 3}, {}, {"x": [4, 5]}]
    stage = source(rows, fields="{'x': Field('array', 'uint8', (None,))}")
    with pytest.raises(feedline.SpecError, match='has no field "y"'):
        feedline.load(chain({**stage, "fields": ["y"], "path": "nowhere"}))
    with pytest.raises(feedline.DataError, match=r"a.rows, row 1: it is null\n.* 5 bad rows"):
        feedline.load(chain(stage))
    (found,) = feedline.load(chain(stage, batch(9), runner={"on_error": "skip"}))
    assert (found["x"].tolist(), str(found["x"].dtype)) == ([[1, 2], [4, 5]], "torch.uint8")


@pytest.mark.parametrize(
    ("sample", "fields", "words"),
    [
        ("{'n': 1 / row}", "", "a.rows, row 1: its reader raised ZeroDivisionError"),
        ("row", "", "a.rows, row 0: it must return a dict"),
        ("{'n': {row}}", "", 'cannot store "n"'),
        ("{'m': row}", "{'n': Field()}", '"m" was yielded, but is not listed in fields'),
    ],
)
def test_a_fault_of_the_reader_stops_even_under_skip(source, sample, fields, words):
    with pytest.raises(feedline.DataError, match=words):
        feedline.load(chain(source([1, 0], sample, fields), runner={"on_error": "skip"}))


def test_the_index_follows_the_code_and_a_state_follows_what_the_code_gives(source):
    spec = chain(source([1, 2], "{'n': row}"))
    state = through_json(feedline.load(spec).state_dict())
    source([1, 2], "{'n': row}  # A comment.")
    assert run(spec) == [{"n": 1}, {"n": 2}] and not source.module.opened
    source([1, 2], "dict(n=row)")
    feedline.load(spec).load_state_dict(state)
    source([1, 2], "{'n': -row}")
    assert run(spec) == [{"n": -1}, {"n": -2}]
    with pytest.raises(feedline.StateError):
        feedline.load(spec).load_state_dict(state)


def test_an_export_is_written_again_when_its_format_changes(tmp_path, name):
    functions(tmp_path, WRITER.format(name=name, body=WRITES), name)
    spec = chain(table(tmp_path, "in", n=range(6)))
    export(tmp_path, spec, name)
    assert files(tmp_path / "out")["s0-00001"].read_text() == "[4, 5]"
    assert "up to date" in export(tmp_path, spec, name).stdout
    functions(tmp_path, WRITER.format(name=name, body=f"return dict(size={WRITES})"), name)
    assert "--overwrite" in export(tmp_path, spec, name, code=1).stderr
    export(tmp_path, spec, name, "--overwrite")
    assert manifest(tmp_path / "out")["parts"][1]["facts"] == {"size": 6}
    assert f'did you mean "{name}"' in export(tmp_path, spec, f"{name}x", code=2).stderr


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("(folder / part.name).touch()", "must go through all pieces"),
        ("list(pieces)", "put its files in `folder`"),
        (WRITES.replace("part.name", "'all'"), 'cannot name a file "all"'),
        (f"return {WRITES}", "must return None, or a dict of JSON values"),
        (f"return dict(size={WRITES}, folder=folder)", "must return None, or a dict of JSON"),
        pytest.param(
            "self.out = open(folder / part.name, 'w'); self.out.write(str(list(pieces)))",
            "left s0-0000",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /proc"),
        ),
    ],
)
def test_a_format_that_would_lose_rows_is_an_error(tmp_path, name, body, words):
    functions(tmp_path, WRITER.format(name=name, body=body), name)
    assert words in export(tmp_path, chain(table(tmp_path, "in", n=range(6))), name, code=1).stderr
    assert "manifest.json" not in files(tmp_path / "out")


@pytest.mark.parametrize(("finished", "more"), [("None", {}), ("{'all.txt': 'é'}", {"all.txt"})])
def test_a_format_may_tell_numpy_numbers_and_finish_with_text(tmp_path, name, finished, more):
    body = (
        f"return dict(size=np.int64({WRITES}))\n"
        f"    def finish(self, receipts, prefix): return {finished}"
    )
    functions(tmp_path, "import numpy as np" + WRITER.format(name=name, body=body), name)
    export(tmp_path, chain(table(tmp_path, "in", n=range(6))), name)
    assert manifest(tmp_path / "out")["parts"][1]["facts"] == {"size": 6}
    written = {n: path.read_bytes() for n, path in files(tmp_path / "out").items() if "all" in n}
    assert written == dict.fromkeys(more, "é".encode())


@pytest.mark.parametrize("members", [{"keeps": "text"}, {"rows_per_file": 0}])
def test_a_format_that_could_hold_no_field_or_row_is_refused(name, members):
    with pytest.raises((TypeError, ValueError), match=f"Own.{min(members)} must be"):
        feedline.register(name)(type("Own", (feedline.Writer,), members))


def test_a_reader_may_declare_bfloat16(source):
    spec = source([[1.5, -2]], "{'v': row}", "{'v': Field('array', 'bfloat16', (2,))}")
    [found] = feedline.load(chain(spec))
    torch.testing.assert_close(found["v"], torch.tensor([1.5, -2]).bfloat16(), rtol=0, atol=0)
