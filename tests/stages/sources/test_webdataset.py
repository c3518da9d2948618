import gzip
import json
import random
import subprocess
import sys
import tarfile

import pyarrow as pa
import pytest
from support.helpers import chain, run
from support.shards import members_of, tar_bytes, write_shards

import feedline
from feedline.formats.archives.tar import Archive
from feedline.storage.files import FileSystem
from feedline.testing import check_stage

SKIP = {"on_error": "skip"}
THREE = [{"__key__": key, "txt": key.encode() * 600, "cls": b"1"} for key in "abc"]


@pytest.fixture
def read(tmp_path):
    """Read members, or an archive's bytes, as one shard."""

    def read(content, *rest, runner=None, **options):
        path = tmp_path / f"shard{len(list(tmp_path.iterdir()))}.tar"
        path.write_bytes(content if isinstance(content, bytes) else tar_bytes(content))
        stage = {"type": "webdataset", "path": str(path), **options}
        return run(chain(stage, *rest, runner={"workers": 0, **(runner or {})}))

    return read


def special(name, kind, **more):
    info = tarfile.TarInfo(name)
    info.type = kind
    for key, value in more.items():
        setattr(info, key, value)
    return info


def test_the_stage_keeps_the_shared_contract(tmp_path):
    write_shards(tmp_path, 3, 5, 10)
    check_stage("webdataset", {"path": str(tmp_path), "shuffle": True, "columns": {"y": "cls"}})


@pytest.mark.parametrize(
    ("name", "count", "fields", "first", "last", "size"),
    [
        ("sample.tgz", 90, "cls png", "10", "99", 24253),
        ("compressed.tar", 3, "txt.gz", "compressed/0001", "compressed/0003", 104),
        ("tendata.tar", 100, "ten", "000000", "000099", 1273600),
        ("image1.tar", 4, "jpg", "123_456", "389_535", 78307),
        ("image2.tar", 3, "jpg", "416_264", "524_316", 68784),
        ("wenet_shards_000000000.tar", 2, "txt wav", "S0724W0121", "1995-1837-0001", 416619),
        ("torchdata_json.tar.gz", 3, "json", "json/0", "json/2", 138),
        ("lhotse_recording.000000.tar", 2, "nodata nometa", "0870994e9829", "51a8c68f8db0", 0),
    ],
)
def test_public_shards_give_their_known_content(samples, name, count, fields, first, last, size):
    path = samples / "webdataset" / name
    found = run(chain({"type": "webdataset", "path": str(path)}))
    with tarfile.open(path) as archive:
        expected = {each.name: archive.extractfile(each).read() for each in archive if each.isreg()}

    assert len(found) == count and sorted(found[0]) == ["__key__", *fields.split()]
    assert found[0]["__key__"].endswith(first) and found[-1]["__key__"].endswith(last)
    assert dict(members_of(found)) == expected
    assert sum(map(len, expected.values())) == size


def test_public_shards_give_their_known_columns(samples):
    def column(name, path):
        stage = {"type": "webdataset", "path": str(samples / "webdataset" / name)}
        return [each["x"] for each in run(chain({**stage, "columns": {"x": path}}))]

    assert sum(column("sample.tgz", "cls")) == 392
    assert column("wenet_shards_000000000.tar", "txt")[0] == "广州市房地产中介协会分析"


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("codec", ["", "gz", "bz2", "xz", "zstd"])
def test_every_header_format_and_compression_reads_the_same(read, format, codec):
    keys = ["./a", "BZh91AY&SY", "d" * 140 + "/" + "é" * 40, "latin\udce9"]
    keys += ["n" * 3000] * (format != tarfile.USTAR_FORMAT)
    samples = [{"__key__": key, "x": bytes(511 + at), "y": b""} for at, key in enumerate(keys)]
    data = tar_bytes(members_of(samples), "w:" + codec.replace("zstd", ""), format)

    assert read(pa.compress(data, "zstd", asbytes=True) if codec == "zstd" else data) == samples


def test_a_member_over_8_gib_is_stepped_over(tmp_path):
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        big = special("a.big", tarfile.REGTYPE, size=9 << 30)
        with (tmp_path / "big.tar").open("wb") as stream:
            stream.write(big.tobuf(format))
            stream.seek(big.size, 1)
            stream.write(tar_bytes([("a.txt", b"beyond")]))
        # The parser alone, since a source would also take the digest of all those zeros.
        file = FileSystem().file(str(tmp_path / "big.tar"))
        with file.open() as stream:
            members = list(Archive(file, stream))
        assert [(each.name, each.size) for each in members] == [("a.big", 9 << 30), ("a.txt", 6)]


def test_a_compressed_shard_is_unpacked_once(tmp_path, monkeypatch):
    samples = write_shards(tmp_path, 2, 20, 100, ".TAR.GZ")
    spec = chain({"type": "webdataset", "path": str(tmp_path), "shuffle": True})
    first = run(spec)
    monkeypatch.delattr(gzip, "GzipFile")

    assert run(spec) == first != samples
    assert sorted(first, key=samples.index) == samples


def test_a_plain_shard_is_not_copied_into_the_cache(tmp_path, cache):
    write_shards(tmp_path, 1, 20, 50_000)
    run(chain({"type": "webdataset", "path": str(tmp_path)}))
    assert sum(each.stat().st_size for each in cache.rglob("*") if each.is_file()) < 5000


def test_names_split_at_the_first_dot_of_the_base_name(read):
    assert read([("a/b.c/X.seg.PNG", b"1")]) == [{"__key__": "a/b.c/X", "seg.png": b"1"}]


@pytest.mark.parametrize(
    ("rest", "options"),
    [
        ([], {"fields": ["wav"]}),
        ([{"type": "stratify", "key": "wav", "batch_size": 1}], {}),
        ([], {"columns": {"x": "wav"}}),
    ],
)
def test_a_dot_in_a_key_is_hinted_at_when_a_field_is_missing(read, rest, options):
    with pytest.raises(feedline.FeedlineError, match=r'0\.wav.*first dot.*"0\.wav"'):
        read([("take2.0.wav", b"")], *rest, **options)


def test_names_that_make_a_field_of_each_member_are_refused(read):
    with pytest.raises(feedline.DataError, match=r"shard0\.tar.*1,000 different.*first dot"):
        read([(f"{at}.{at}.jpg", b"") for at in range(1001)])


def test_members_are_regrouped_by_key(read):
    members = members_of(THREE)
    assert read(members[::2] + members[1::2]) == THREE


def test_a_key_that_returns_with_the_same_fields_is_another_sample(read):
    assert read(members_of(THREE * 2)) == THREE * 2


def test_a_field_repeated_within_a_sample_is_bad(read):
    members = [("a.jpg", b"1"), ("a.JPG", b"2"), ("b.jpg", b"3")]
    with pytest.raises(feedline.DataError, match=r'sample a at byte 0: .*a\.JPG.*"jpg" a second'):
        read(members)
    assert [each["jpg"] for each in read(members, runner=SKIP)] == [b"3"]


def test_a_member_that_a_sample_lacks_is_none(read):
    (batch,) = read([("a.x", b"1"), ("b.y", b"2")], {"type": "batch", "size": 2})
    assert batch == {"__key__": ["a", "b"], "x": [b"1", None], "y": [None, b"2"]}


@pytest.mark.parametrize("largest", [400_000, 3_000_001], ids=["in the caches", "past them"])
def test_large_members_come_out_right_beside_tiny_and_missing_ones(read, largest):
    sizes = [largest, 0, 1, None, 70_000, *range(60, 135), 2047, 2048, 2049]
    values = [None if size is None else random.Random(size).randbytes(size) for size in sizes]
    members = [
        (f"{at}.x", each) if each is not None else ("3.y", b"") for at, each in enumerate(values)
    ]
    assert read(members, {"type": "batch", "size": len(sizes)})[0]["x"] == values


def test_sidecars_and_what_is_no_sample_are_passed_over(read, tmp_path):
    names = "._a.txt", "d/._a.txt", ".DS_Store", "README", "__MACOSX/a.txt", "__meta__/a.json"
    others = [(name, b"?") for name in names]
    others += [special("d.x", tarfile.DIRTYPE), special("s.txt", tarfile.SYMTYPE, linkname="a.txt")]
    members = members_of(THREE)
    assert read(members[:1] + others + members[1:]) == THREE

    (tmp_path / "._shard0.tar").write_bytes(b"Mac OS X")
    assert run(chain({"type": "webdataset", "path": str(tmp_path)})) == THREE


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_hard_link_has_the_content_of_its_member(read, mode):
    members = [("a.cls", b"7"), special("b.cls", tarfile.LNKTYPE, linkname="a.cls")]
    found = read(tar_bytes(members, mode), columns={"y": "cls"})
    assert found == [{"__key__": key, "cls": b"7", "y": 7} for key in "ab"]


@pytest.mark.parametrize(
    ("kind", "said"), [(tarfile.GNUTYPE_SPARSE, "is sparse"), (tarfile.LNKTYPE, "is a hard link")]
)
def test_a_member_whose_content_is_not_there_is_bad(read, kind, said):
    with pytest.raises(feedline.DataError, match=f"a.bin {said}"):
        read([special("a.bin", kind, linkname="absent.bin")])


def test_archives_joined_end_to_end_are_all_read(read):
    assert read(b"".join(tar_bytes(members_of([each])) for each in THREE)) == THREE


def test_an_archive_of_nothing_adds_no_samples(tmp_path):
    samples = write_shards(tmp_path, 1, 2, 10)
    (tmp_path / "empty.tar").write_bytes(tar_bytes([]))
    assert run(chain({"type": "webdataset", "path": str(tmp_path)})) == samples


def test_columns_hold_numbers_text_and_nested_values(read):
    def sample(key, seconds, note):
        meta = {"duration": seconds, "who": {"name": note}, "size": [4, 5], "a.b": True}
        members = {"cls": b" 007\r\n", "txt": "12".encode("utf-8-sig"), "score": b"0.5\n"}
        return {"__key__": key, **members, "lang": b"08", "meta.json": json.dumps(meta).encode()}

    paths = "duration", "who.name", "who", "size", "size.1", "a.b"
    columns = {name: name for name in ("cls", "txt", "score", "lang")}
    columns |= {path: f"meta.json.{path}" for path in paths}
    members = members_of([sample("a", 2, "é"), sample("b", 0.5, None)])
    (batch,) = read(members, {"type": "batch", "size": 2}, columns=columns, fields=list(columns))

    assert batch == {
        "cls": [7, 7],
        "txt": ["12", "12"],
        "score": [0.5, 0.5],
        "lang": ["08", "08"],
        "duration": [2.0, 0.5],
        "who.name": ["é", None],
        "who": [{"name": "é"}, {"name": None}],
        "size": [[4, 5]] * 2,
        "size_length": [2, 2],
        "size.1": [5, 5],
        "a.b": [True, True],
    }


def test_the_plan_uses_columns_without_reading_the_shards(tmp_path):
    for shard, values in enumerate([[3, 1, 2], [0.5, 2.5]]):
        members = [(f"{each}".replace(".", "_") + ".json", b'{"s": %r}' % each) for each in values]
        (tmp_path / f"{shard}.tar").write_bytes(tar_bytes(members))
    source = {"type": "webdataset", "path": str(tmp_path), "columns": {"seconds": "json.s"}}
    buckets = {"type": "bucketize", "length_field": "seconds", "budget": 6}
    spec = chain({**source, "fields": ["seconds"]}, {**buckets, "shuffle_batches": False})
    with feedline.load(spec) as loader:
        for shard in tmp_path.iterdir():
            shard.unlink()
        assert [batch["seconds"].tolist() for batch in loader] == [[0.5, 1, 2], [2.5, 3]]


@pytest.mark.parametrize(
    ("member", "path", "said"),
    [
        (("a.cls", b"cat"), "cls", "holds 'cat', which is not a whole number"),
        (("a.txt", b"caf\xe9"), "txt", "not UTF-8"),
        (("a.json", b"{"), "json.x", "is not JSON"),
        (("a.json", b'{"duration": 1}'), "json.duraton", 'no "duraton". Its keys: duration'),
        (("a.json", b"[1]"), "json." + "9" * 5000, 'has no "999'),
        (("a.json", b"[" * 200 + b"]" * 200), "json", "nested over 100 deep"),
        (("a.json", b"[" * 10**6), "json", "is not JSON"),
        (("a.txt", bytes(17 << 20)), "txt", "too many for a column"),
        (("a.jpg", b""), "cls", 'no member gives "cls". It has: jpg'),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("full_stack")
def test_a_value_that_cannot_fill_its_column_is_a_bad_row(read, member, path, said):
    with pytest.raises(feedline.DataError, match=rf"shard0\.tar, sample a at byte 0: .*{said}"):
        read([member], columns={"x": path})


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_cut_anywhere_is_an_error_or_leaves_only_whole_samples(read, mode):
    rng = random.Random(0)
    samples = [{"__key__": key, "jpg": rng.randbytes(900), "cls": b"1"} for key in "abcd"]
    data = tar_bytes(members_of(samples), mode)
    end, counts = 4 * 2560 if mode == "w" else len(data) - 1, set()
    for cut in [*range(2560 if mode == "w" else 1500, end, 256), end]:
        with pytest.raises(feedline.DataError, match=r"\.tar, byte [\d,]+.*: .*cut short"):
            read(data[:cut])
        try:
            found = read(data[:cut], runner=SKIP)
        except feedline.FeedlineError:
            found = []
        assert [{**each, "is_filler": False} for each in samples[: len(found)]] == found
        counts.add(len(found))
    assert counts >= {1, 2, 3, 4}


def test_a_cut_leaves_no_half_samples_of_a_shard_that_is_sorted_by_field(read):
    members = members_of(THREE)
    data = tar_bytes(members[1::2] + members[::2])[: 3 * 1024 + 1536 + 100]
    assert [each["__key__"] for each in read(data, runner=SKIP)] == ["a"]


def test_ranks_stay_in_step_past_a_truncated_shard(tmp_path, caplog):
    write_shards(tmp_path, 3, 8, 100)
    path = tmp_path / "shard-1.tar"
    path.write_bytes(path.read_bytes()[: 2048 * 2 + 600])
    spec = chain({"type": "webdataset", "path": str(tmp_path), "shuffle": True}, runner=SKIP)
    ranks = [run(spec, rank=rank, world_size=2) for rank in range(2)]

    assert [len(each) for each in ranks] == [9, 9]
    assert len({sample["__key__"] for each in ranks for sample in each}) == 18
    assert "shard-1.tar, byte 4,696: the archive is cut short. Only 2 of" in caplog.text
    with pytest.raises(feedline.DataError, match="max_errors"):
        run({**spec, "runner": {**SKIP, "max_errors": 0}})


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"<html>Sign in</html>", "not a tar archive: it starts with b'<html>"),
        (b"", "cut short"),
        (tar_bytes(members_of(THREE)).replace(b"b.txt", b"B.txt"), "byte 2,560: a header is dam"),
        (gzip.compress(tar_bytes(members_of(THREE)))[:-8] + bytes(8), "damaged.*Only 0 of"),
    ],
    ids=["page", "empty", "header", "checksum"],
)
def test_damage_is_located_and_named(read, data, said):
    with pytest.raises(feedline.DataError, match=said):
        read(data)


def resealed(data, at):
    """Give the header at an offset a right checksum, so that its fields are believed."""
    data[at + 148 : at + 156] = b" " * 8
    data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_mutated_archives_are_read_or_refused(read, format):
    rng, outcomes = random.Random(format), set()
    samples = [{"__key__": key * 120, "json": b'{"n": 1}'} for key in "ab"]
    sound = tar_bytes(members_of(samples), format=format)[:5120]
    for _ in range(150):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            block = rng.randrange(8) * 512
            at = block + rng.choice([0, 1, 2, 124, 125, 130, 134, 156, 345, rng.randrange(512)])
            data[at] = rng.choice([rng.randrange(256), rng.choice(b"\0\x80\xff0179 =\nxgLKS")])
            if block % 1024 == 0 and rng.random() < 0.8:
                resealed(data, block)
        if rng.random() < 0.3:
            data = bytearray(gzip.compress(data))
            data[rng.randrange(len(data))] ^= rng.choice([0, 1, 255])
        try:
            outcomes.add(len(read(bytes(data), columns={"n": "json.n"})))
        except feedline.DataError:
            outcomes.add("refused")
    assert outcomes >= {2, "refused"}


def test_claims_of_huge_sizes_are_refused_in_little_memory(tmp_path):
    def header(kind, size):
        return special("a.txt", kind, size=size).tobuf(tarfile.GNU_FORMAT)

    cases = {
        "cut short": header(tarfile.REGTYPE, 1 << 60),
        "headers take over": header(tarfile.XHDTYPE, 4 << 30),
        "headers take over 1": header(tarfile.GNUTYPE_LONGNAME, 4 << 30),
        "unpacks to over": gzip.compress(header(tarfile.REGTYPE, 1 << 40) + bytes(1 << 20)),
    }
    for said, data in cases.items():
        (tmp_path / said).write_bytes(data)
    program = """
import pathlib, resource, sys, feedline, feedline.runner.loader
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        feedline.load({"stages": {"s": {"type": "webdataset", "path": str(path)}}})
    except feedline.DataError as error:
        print(path.name in str(error).replace(str(path), ""))
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 4, done.stderr
