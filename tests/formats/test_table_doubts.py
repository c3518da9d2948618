"""A guess about a file never costs a row or changes a value in silence."""

import datetime
import json
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.tables import rows, write

from feedline import FeedlineWarning
from feedline.formats import compressed
from feedline.stages.sources._tables import TableSource

SWALLOWED = 's\tn\nfine\t0\n"It began\t1\nand went on\t2\nto its end"\t3\n'
NUMBERS = "v,w\n" + "".join(f'{n},"a\nb"\n' for n in range(30))


def told(kind, path, **options):
    """Return a source's rows and the texts of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = rows(kind, path, **options)
    return found, [str(each.message) for each in caught if each.category is FeedlineWarning]


def index_without_doubts(monkeypatch, kind, path):
    """Index a file as release 0.1.0 did, and let no later load index it again."""
    scan = TableSource.scan

    def earlier(self, unit, out):
        scan(self, unit, out)
        del out.meta["doubts"]

    with monkeypatch.context() as patch:
        patch.setattr(TableSource, "scan", earlier)
        patch.setattr(TableSource, "noted", lambda *args: [])
        told(kind, path)
    monkeypatch.setattr(TableSource, "scan", None)


DOUBTS = {
    "quotes over rows": (SWALLOWED, "doubtful-quotes", "lines 3 to 5", {"quotes": True}),
    "the same with bars": (
        *(SWALLOWED.replace("\t", "|").replace("\n", "\r\n"), "doubtful-quotes", "lines 3 to 5"),
        {"quotes": True},
    ),
    "quotes that vanish": (
        *('s\tn\na 5" disk\t1\n"Hello"\t2\n', "doubtful-quotes", "line 3 loses"),
        {"quotes": True},
    ),
    "a number for a name": ("good film\t1\nbad film\t0\n", "doubtful-header", "'1'", {"header": 1}),
    "a class for a name": ("a,pos\nb,neg\nc,pos\nd,neg\n", "doubtful-header", "pos", {"header": 1}),
    "a date for a name": ("2024-01-02,a\n2024-01-03,b\n", "doubtful-header", "2024", {"header": 1}),
    "a title": ("Scores\na,b\n1,2\n", "title-rows", "line 2", {"header": 2}),
    **{
        f"{odd} among numbers": (
            *(f"{NUMBERS}{odd},c", "text-among-numbers", f"line 62 has '{odd}'"),
            {"types": {"v": "text"}},
        )
        for odd in ("NA", "12 kg")
    },
    "a total": ("v\n1\n2\n3\nSum\n", "text-among-numbers", "line 5", {"types": {"v": "text"}}),
    "thousands": ("v;w\n1;a\n1,200;b\n", "text-among-numbers", "1,200", {"types": {"v": "text"}}),
    "as many marks": ("v\n1\n?\n2\n?\n", "text-among-numbers", "line 3", {"types": {"v": "text"}}),
}


@pytest.mark.parametrize("index", ["new", "of the release"])
@pytest.mark.parametrize("case", DOUBTS)
def test_a_doubt_is_told_on_every_load_until_an_option_settles_it(
    tmp_path, monkeypatch, case, index
):
    text, code, place, option = DOUBTS[case]
    path = write(tmp_path / "a.csv", text)
    expected, none = told("csv", path, **option)
    assert not none
    if index != "new":
        path = write(tmp_path / "b.csv", text.encode("utf-8-sig"))
        index_without_doubts(monkeypatch, "csv", path)
    for _ in range(2):
        found, (message,) = told("csv", path)
        assert found == expected
        assert all(each in message for each in (code, str(path), place, f"{min(option)}: "))


@pytest.mark.parametrize("case", DOUBTS)
def test_a_stream_has_the_same_doubts(tmp_path, case):
    text, _, _, option = DOUBTS[case]
    path = write(tmp_path / "a.csv", text)
    for options in ({}, option):
        assert told("csv", path, stream=True, **options) == told("csv", path, **options)


def test_a_stream_tells_of_numbers_in_a_column_that_began_empty(tmp_path):
    write(tmp_path / "0.csv", "a,b,c\n,,x\n")
    write(tmp_path / "1.csv", "a,b,c\nword,,1\n")
    assert told("csv", tmp_path, stream=True) == told("csv", tmp_path)
    write(tmp_path / "2.csv", "a,b,c\n,2.5,z\n")
    (message,) = told("csv", tmp_path, stream=True)[1]
    assert '2.csv: "b" is empty in the first block' in message
    found, none = told("csv", tmp_path, stream=True, types={"b": "float"})
    assert ([row["b"] for row in found], none) == ([None, None, 2.5], [])


def test_the_option_that_a_warning_names_gives_the_right_values(tmp_path):
    found, none = told("csv", write(tmp_path / "a.tsv", SWALLOWED), quotes=False)
    assert [row["s"] for row in found] == ["fine", '"It began', "and went on", 'to its end"']
    found, more = told("csv", write(tmp_path / "b.csv", f"{NUMBERS}NA,c\n"), types={"v": "float"})
    assert [row["v"] for row in found] == [*range(30), None]
    assert not none + more


def test_doubts_are_found_far_into_a_source(tmp_path, monkeypatch):
    monkeypatch.setattr(compressed, "CHUNK", 64)
    write(tmp_path / "1.tsv", "s\tn\n" + "x\t1\n" * 500)
    write(tmp_path / "2.tsv", "s\tn\n" + "x\t1\n" * 500 + '"a\t1\nb"\t2\nc\tn/a\n')
    quotes, text = sorted(told("csv", tmp_path)[1], key=lambda each: "quotes" not in each)
    assert "2.tsv: quotes make one row of lines 502 to 503" in quotes
    assert "2.tsv: line 504 has 'n/a'" in text


@pytest.mark.parametrize("second", ["e,f\ng,h\n", "e,f\n"])
def test_files_that_each_begin_with_other_text_have_no_header(tmp_path, second):
    write(tmp_path / "part-0.csv", "a,b\nc,d\n")
    write(tmp_path / "part-1.csv", second)
    (message,) = told("csv", tmp_path)[1]
    assert "part-1.csv: its header shares no name" in message
    assert message in told("csv", tmp_path, stream=True)[1]


@pytest.mark.parametrize(
    "text",
    [
        's\tn\n"two\nlines"\t1\n"a ""b""\tc"\t2\n',
        's,n\n"Hello, you\nbye",1\n',
        's\tn\na 5" disk\t1\n',
        "zip,x1\n08123,1\n10115,2\n",
        "answer\n1\nParis\n2\nRome\n",
        "word,n\nword,1\nother,2\nmore,3\nlast,4\n",
    ],
)
def test_a_clean_file_is_not_doubted(tmp_path, text):
    found, none = told("csv", write(tmp_path / "a.csv", text))
    assert found
    assert not none


def test_the_public_samples_are_not_doubted(samples):
    for kind, folder in {"csv": "*/*.csv", "jsonl": "jsonl/*", "parquet": "*/*.parquet"}.items():
        for path in samples.glob(folder):
            assert told(kind, path)[1] == [], path


@pytest.mark.parametrize(
    ("value", "doubted"),
    [
        ({"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}, True),
        ({"0": {"a": 1}, "1": {"a": 2}}, True),
        ({"columns": ["a"], "index": [0], "data": [[1]]}, True),
        ({"image": {"width": 1}, "mask": {"width": 1}}, False),
    ],
)
def test_a_whole_table_in_one_json_object_is_told(tmp_path, value, doubted):
    found, messages = told("jsonl", write(tmp_path / "a.json", json.dumps(value)))
    assert found == [value]
    assert ["table-in-one-row" in each for each in messages] == [True] * doubted
    assert told("jsonl", tmp_path / "a.json", stream=True) == (found, messages)


@pytest.mark.parametrize("year", [2024, 9999])
def test_a_released_index_of_times_that_overflowed_is_told(tmp_path, monkeypatch, cache, year):
    times = pa.table({"until": [datetime.datetime(year, 12, 31)]})
    pq.write_table(times, path := tmp_path / "a.parquet", flavor="spark", store_schema=False)
    index_without_doubts(monkeypatch, "parquet", path)
    messages = told("parquet", path)[1]
    assert len(messages) == (year == 9999)
    for message in messages:
        assert 'wrong values of "until"' in message
        assert (cache / message.partition("delete ")[2].split()[0]).is_file()
