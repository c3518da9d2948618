import csv
import io
import random

import numpy as np
import pytest
from support.tables import SAVED, SKIP, batch, exactly, refusal, rows, write

from feedline import FeedlineWarning
from feedline.formats import compressed

TEXT = 'id,name,score\n1,"Zoë, ""Z""",1.5\n2,Bob,-2\n'
ROWS = [{"id": 1, "name": 'Zoë, "Z"', "score": 1.5}, {"id": 2, "name": "Bob", "score": -2.0}]


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def column(path, **options):
    return exactly([row["v"] for row in rows("csv", path, **options)])


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    write(tmp_path / "my données.CSV", SAVED[saved](TEXT))
    assert exactly(rows("csv", tmp_path)) == exactly(ROWS)


CELLS = list(csv.reader(io.StringIO(TEXT)))
LAYOUTS = {
    **{f"split at {sep!r}": table(CELLS, delimiter=sep) for sep in "\t;|"},
    "all quoted": table(CELLS, quoting=csv.QUOTE_ALL),
    "stated separator": "sep=:\n" + table(CELLS, delimiter=":"),
    "title": "Scores of 2024\n" + TEXT,
    "title of a word": "Scores\n" + TEXT,
    "title with a comma": "Scores, final\n\n" + TEXT,
    "padded title": "Scores of 2024,,\n,,\n" + TEXT,
    "title above semicolons": "Scores, final\n" + table(CELLS, delimiter=";"),
    "comments": "# made by a script, v2\n# do not edit\n" + TEXT,
    "empty rows and columns": TEXT.replace("\n", ",,\n") + ",,,,\n",
    "spaces after separators": 'id, name, score\n1, "Zoë, ""Z""", 1.5\n2, Bob, -2\n',
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_separator_and_header_are_found(tmp_path, layout):
    assert exactly(rows("csv", write(tmp_path / "a.csv", LAYOUTS[layout]))) == exactly(ROWS)


def test_lines_above_the_header_are_not_passed_over_in_silence(tmp_path):
    with pytest.warns(FeedlineWarning, match="header is taken from line 2"):
        rows("csv", write(tmp_path / "a.csv", LAYOUTS["title"]))


@pytest.mark.parametrize(
    ("text", "hint", "options", "expected"),
    [
        ("a,b;c\n1,2;3\n", "option separator", {"separator": ";"}, {"a,b": "1,2", "c": 3}),
        ("1,2\n3,4\n", "header: [x, y]", {"header": ["x", "y"]}, {"x": 1, "y": 2}),
        ("0,1\n3,4\n", "header: 1", {"header": 1}, {"0": 3, "1": 4}),
        ("By,me\na,b,c\n1,2,3\n", "option header", {"header": 2}, {"a": 1, "b": 2, "c": 3}),
        ("In,,Out\na,b,c\n1,2,3\n", "option header", {"header": 2}, {"a": 1, "b": 2, "c": 3}),
        ("v\nx; y\nz; w\n", "header: 1", {"header": 1, "separator": ","}, {"v": "x; y"}),
        ("v\nx, y\nz, w\n", "header: 1", {"header": 1, "separator": "\t"}, {"v": "x, y"}),
        (
            'a\tb\n"Hi" I said\t1\n',
            "quotes: false",
            {"quotes": False},
            {"a": '"Hi" I said', "b": 1},
        ),
        ("A b\nx, y\nz, w\n", "header: 1", {"header": 1, "separator": "\t"}, {"A b": "x, y"}),
        ("a,a,b\n1,2,3\n", "option fields", {"fields": ["b"]}, {"b": 3}),
        (b"a,b\ncaf\xe9,1\n", "encoding: cp1252", {"encoding": "cp1252"}, {"a": "café", "b": 1}),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(tmp_path, text, hint, options, expected):
    path = write(tmp_path / "a.csv", text)
    assert hint in refusal("csv", path)
    assert rows("csv", path, **options)[0] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("v\na;b\nc\nd\ne\n", ["a;b", "c", "d", "e"]),
        ('v\n"a, b"\n"c, d"\n', ["a, b", "c, d"]),
        ("v,,\n" + "a,,\n" * 30, ["a"] * 30),
        ('v,w\n5" disk,1\n a ,2\n', ['5" disk', " a "]),
        ("v,w\n", None),
    ],
)
def test_plain_files_are_not_mistaken_for_odd_ones(tmp_path, text, expected):
    files = [write(tmp_path / "a.csv", text), write(tmp_path / "b.csv", "v\nlast\n")]
    assert column(files) == exactly([*(expected or []), "last"])


def test_a_column_without_a_name_is_numbered(tmp_path):
    assert rows("csv", write(tmp_path / "a.csv", ",a\n0,x\n")) == [{"column_1": 0, "a": "x"}]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-20", " 0 "], [1, -20, 0]),
        (["1", "2.50", "1e3", ".5"], [1.0, 2.5, 1000.0, 0.5]),
        (["9223372036854775807", "1"], [2**63 - 1, 1]),
        (["1", ""], [1, None]),
        ([f"{0.1:.18e}", "-0.00012345678901234567"], [0.1, -0.00012345678901234567]),
        (["1", "inf"], [1.0, float("inf")]),
        *[
            (cells, cells)
            for cells in (
                ["10115", "08123"],
                ["1", "12345678901234567890"],
                ["0.50", "9007199254740993"],
                ["1", "+4930123"],
                ["1.0", "0.12345678901234567890123"],
                ["1", "12e345"],
                ["1.50", "", "n/a"],
                ["1", "0x10"],
                ["2024-01-02", "true"],
                ["", ""],
            )
        ],
    ],
    ids=str,
)
def test_a_column_is_numeric_only_if_no_value_in_any_file_would_change(tmp_path, cells, expected):
    def file(name, values):
        return write(tmp_path / name, "k,v\n" + "".join(f"k,{value}\n" for value in values))

    assert column(file("all", cells)) == exactly(expected)
    assert column([file(str(at), [cell]) for at, cell in enumerate(cells)]) == exactly(expected)


def test_text_late_in_a_file_leaves_the_earlier_numbers_as_written(tmp_path, monkeypatch):
    monkeypatch.setattr(compressed, "CHUNK", 512)
    cells = [f"{at}.10" for at in range(300)]
    path = write(tmp_path / "a.csv", table([["v", "n"], *([c, 1] for c in cells), ["x", 0.5]]))
    found = batch("csv", path)
    assert found["v"] == [*cells, "x"]
    assert found["n"].tolist() == [1.0] * 300 + [0.5]


def test_types_are_set_outright(tmp_path):
    text = 'a;b;c;d;e;f\n1;08123;1;TRUE;[1, 2];1,5\n2;+12345678901234567890;NA;no;[3];""\n'
    types = {"a": "text", "b": "int", "c": "float", "d": "bool", "e": "json", "f": "float"}
    path = write(tmp_path / "a.csv", text)
    assert exactly(rows("csv", path, types=types, decimal=",")) == exactly(
        [
            {"a": "1", "b": 8123, "c": 1.0, "d": True, "e": [1, 2], "f": 1.5},
            {"a": "2", "b": 12345678901234567890, "c": None, "d": False, "e": [3], "f": None},
        ]
    )
    assert batch("csv", path, types=types, fields=["e"])["e"].tolist() == [[1, 2], [3, 0]]
    assert 'has no column "z"' in refusal("csv", path, types={"z": "int"})


def test_a_point_is_not_a_decimal_mark_where_the_comma_is(tmp_path):
    path = write(tmp_path / "a.csv", "v;w\n1.234;1,5\n")
    assert rows("csv", path, decimal=",") == [{"v": "1.234", "w": 1.5}]


@pytest.mark.parametrize("chunk", [32, 1 << 20])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"7", "has 1 value, but the header has 2"),
        (b"7,x,y", "has 3 values, but the header has 2"),
        (b'7,"never closed', "not closed"),
        (b'7,"x"y', "not closed"),
        (b"7,a\rb", "carriage return"),
        (b"\xef\xbb\xbfn,t", "the header comes again"),
        (b"7,caf\xe9", "not UTF-8"),
        (b"seven,x", "column \"n\" holds 'seven', which is not of type int"),
    ],
)
def test_a_bad_row_is_named_by_its_line_or_skipped_alone(tmp_path, monkeypatch, chunk, line, cause):
    monkeypatch.setattr(compressed, "CHUNK", chunk)
    text = b"n,t\n" + b'1,"two\nlines"\n\n' * 5 + line + b"\n" + b"2,x\n" * 20
    path = write(tmp_path / "a.csv", text)
    message = refusal("csv", path, types={"n": "int"})
    assert f"{path}, line 17: " in message
    assert cause in message
    expected = [{"n": 1, "t": "two\nlines"}] * 5 + [{"n": 2, "t": "x"}] * 20
    assert rows("csv", path, SKIP, types={"n": "int"}) == expected


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_equal_what_pythons_writer_was_given(tmp_path, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(compressed, "CHUNK", rng.choice([40, 300, 1 << 20]))

    def text():
        return "".join(rng.choices(['"', *",;\t| é\n", "\r\n", "\ufeff"], k=rng.randrange(8))) + "x"

    written = [[text(), rng.randrange(-99, 99), rng.random(), text()] for _ in range(100)]
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    content = table([list("abcd"), *written], delimiter=rng.choice(",;\t|"), quoting=quoting)
    found = rows("csv", write(tmp_path / "a.csv", content))
    assert [list(row.values()) for row in found] == written


def test_numpys_own_format_stays_numeric(tmp_path):
    values = np.random.default_rng(0).normal(size=(50, 2))
    np.savetxt(tmp_path / "a.csv", values, delimiter=",")
    assert batch("csv", tmp_path, header=["x", "y"])["y"].tolist() == values[:, 1].tolist()
