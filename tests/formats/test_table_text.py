import pytest
from support.tables import PACKERS, SAVED, SKIP, refusal, rows, write

from feedline.formats import compressed

LINES = ["Zoë went", "  indented ", "form\x0cfeed and\u2028separator"]
TEXT = "\n".join(LINES) + "\n"


def texts(path, runner=None, **options):
    return [row["text"] for row in rows("text", path, runner, **options)]


@pytest.mark.parametrize("chunk", [16, 1 << 20])
@pytest.mark.parametrize("saved", SAVED)
def test_lines_read_the_same_however_they_were_saved(tmp_path, monkeypatch, saved, chunk):
    monkeypatch.setattr(compressed, "CHUNK", chunk * (4 if "utf" in saved else 1))
    write(tmp_path / "my données.TXT", SAVED[saved](TEXT * 3))
    assert texts(tmp_path) == LINES * 3


def test_a_whole_file_is_one_sample(tmp_path):
    for at, saved in enumerate(["bom", "crlf", "utf16", "gz"]):
        write(tmp_path / f"{at}.txt", SAVED[saved]("one\n\ntwo é\n"))
    write(tmp_path / "9.txt", "")
    assert texts(tmp_path, sample_by="file") == ["one\n\ntwo é\n"] * 4 + [""]


def test_plain_lines_are_not_copied_into_the_cache(tmp_path, cache):
    path = write(tmp_path / "a.txt", ("x" * 9999 + "\n") * 100)
    assert texts(path, shuffle=True) == ["x" * 9999] * 100
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) < 10_000


def test_another_encoding_is_refused_until_it_is_named(tmp_path):
    path = write(tmp_path / "a.txt", "one\n\ncafé\ntwo\n".encode("cp1252"))
    marked = write(tmp_path / "b.txt", "thé".encode("utf-8-sig"))
    for sample_by in ("line", "file"):
        assert "line 3: not UTF-8" in refusal("text", path, sample_by=sample_by)
    assert "line 3: not ascii" in refusal("text", path, encoding="ascii")
    assert "not a known text encoding" in refusal("text", path, encoding="hex")
    assert texts(path, SKIP) == ["one", "two"]
    assert texts([path, marked], encoding="cp1252") == ["one", "café", "two", "thé"]


def test_a_stray_byte_is_found_in_a_long_file(tmp_path):
    path = write(tmp_path / "a.txt", ("é" * 999 + "\n").encode() * 99 + b"\xe9\n")
    assert "line 100: not UTF-8" in refusal("text", path)


@pytest.mark.parametrize("packer", PACKERS)
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, packer):
    data = PACKERS[packer]("".join(f"line {at}\n" for at in range(999)).encode())
    for cut in (len(data) // 2, len(data) - 1):
        assert "cut short" in refusal("text", write(tmp_path / str(cut), data[:cut]), SKIP)


@pytest.mark.parametrize("packer", sorted(PACKERS.keys() - {"zip"}))
def test_compressed_files_that_were_joined_are_read_to_the_end(tmp_path, packer):
    data = PACKERS[packer](b"one\n") + PACKERS[packer](b"two\n")
    assert texts(write(tmp_path / "a", data)) == ["one", "two"]
