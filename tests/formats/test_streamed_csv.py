"""Delimited text in blocks gives what its index gives."""

import pytest
from support.blocks import Streamed, check
from support.tables import SAVED, write

from feedline.errors import SpecError

TEXT = 'id,text,x\n1,"a\nb ""c""\n\nd",0.5\n2,é,1\n3,007,2.5\n4,,3\n5,"x\ny",4\n'


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_gives_its_indexed_rows_however_it_was_saved(tmp_path, saved):
    path = write(tmp_path / "a.csv", SAVED[saved](TEXT))
    assert len(check("csv", path, sizes=(1, 30))) == 5


def test_a_block_never_ends_inside_quotes(tmp_path):
    path = write(tmp_path / "a.csv", TEXT)
    for size, counts in {6: [1, 1, 1, 2], 21: [1, 3, 1], 22: [2, 3]}.items():
        assert [block.count for block in Streamed("csv", path, size).blocks()] == counts


def test_bad_records_titles_and_options_are_as_in_the_index(tmp_path):
    text = (
        'A title\n\na;b\n1;x\n2;"open\n3;y\n4\na;b\n5;"z"\nsix;w\n7;v\n' + "8;u\n" * 30 + '9;"end'
    )
    path = write(tmp_path / "a.csv", text)
    assert len(check("csv", path, sizes=(9, 999), types={"a": "int"})) == 34
    named = {"header": ["p", "q"], "separator": ";", "quotes": False, "fields": ["q"]}
    assert len(check("csv", path, sizes=[50], **named)) == 39
    assert check("csv", [write(tmp_path / "b", ""), write(tmp_path / "c", "a,b\n")]) == []
    with pytest.raises(SpecError, match='no column "c"'):
        Streamed("csv", path, types={"c": "int"})


@pytest.mark.parametrize(
    ("first", "kept"),
    [
        (["1"], [1, 2, 3, 2**60]),
        (["1.5"], [1.5, 2.0, 3.0, 2.5, 2.0**60]),
        (["a"], ["a", "2", "3.0", "2.5", "007", "NA", "", str(2**60)]),
    ],
)
def test_later_cells_are_read_as_the_first_were(tmp_path, first, kept):
    later = ["2", "3.0", "2.5", "007", "NA", "", str(2**60)]
    texts = ["k,x\n" + "".join(f"k,{cell}\n" for cell in cells) for cells in (first, later)]
    paths = [write(tmp_path / name, text) for name, text in zip("ab", texts, strict=True)]
    for size in (1, 10, 999):
        stream = Streamed("csv", paths, size)
        assert repr(stream.column("x")) == repr(kept)
        assert len(stream.bad()) == 8 - len(kept)
        assert all("option types" in cause for cause in stream.bad().values())


def test_a_bookmark_goes_straight_to_its_place(web):
    path = write(web.folder / "a.csv", "a,b\n" + f"1,{'x' * 2000}\n" * 4000)
    bookmark = Streamed("csv", path).blocks()[-2].next
    stream = Streamed("csv", f"{web.url}/a.csv")
    (opened,) = stream.sections()
    web.forget()
    (last,) = stream.source.blocks_of(*opened, bookmark)
    assert last.first + last.count == 4000
    assert web.sent < 2_200_000


def test_real_files(samples):
    for path in sorted((samples / "csv").glob("*.csv")):
        assert check("csv", path, sizes=[1 << 20])
