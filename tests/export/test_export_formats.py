import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.exporting import checksums, doubting, export, files, manifest, write_tokenizer
from support.helpers import chain, corpus, run, table, write_megatron
from support.transforming import functions

LENGTHS = np.random.default_rng(0).integers(1, 30, 230).tolist()


def read(kind, path, **options):
    return run(chain({"type": kind, "path": str(path), **options}))


def dtype_codes(folder):
    return [path.read_bytes()[17] for path in sorted(folder.glob("*.idx"))]


def write_tar(path, samples):
    with tarfile.open(path, "w") as tar:
        for key, members in samples:
            for name, data in members.items():
                member = tarfile.TarInfo(f"{key}.{name}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return {"type": "webdataset", "path": str(path)}


@pytest.mark.parametrize("format", ["megatron", "parquet"])
@pytest.mark.parametrize("rows", [7, 115, 1000])
def test_samples_read_back_in_the_order_of_the_epoch(tmp_path, format, rows):
    spec = {
        "seed": 3,
        "stages": {
            "a": corpus(tmp_path, 0, LENGTHS[:130], shuffle=True),
            "b": corpus(tmp_path, 1, LENGTHS[130:]),
            "mix": {"type": "random_mix", "inputs": ["a", "b"], "on_exhausted": "continue"},
        },
    }
    export(tmp_path, spec, format, "--rows-per-file", rows)
    assert read(format, tmp_path / "out") == run(spec)
    parts = manifest(tmp_path / "out")["parts"]
    assert [part["rows"] for part in parts] == [min(rows, 230 - at) for at in range(0, 230, rows)]
    assert all(name.startswith(("mix-", "manifest")) for name in files(tmp_path / "out"))


@pytest.mark.parametrize(
    "stages",
    [
        [{"type": "pack", "length": 16, "eos": 0}],
        [{"type": "pack", "length": 40, "method": "best_fit"}, {"type": "batch", "size": 3}],
        [{"type": "bucketize", "budget": 100}],
        [{"type": "bucketize", "budget": 100, "mode": "clipping"}],
    ],
)
def test_packs_and_batches_are_written_as_rows_without_padding(tmp_path, stages):
    spec = chain(corpus(tmp_path, 0, LENGTHS, shuffle=True), *stages)
    expected = [item["input_ids"] for item in run(spec)]
    if isinstance(expected[0][0], list):
        expected = [[token for token in row if token] for batch in expected for row in batch]
    export(tmp_path, spec, "megatron", "--rows-per-file", 11)
    assert [row["input_ids"] for row in read("megatron", tmp_path / "out")] == expected


@pytest.mark.parametrize(("largest", "code"), [(65535, 8), (65536, 4), (2**31 - 1, 4)])
def test_megatron_has_the_smallest_type_that_holds_even_its_last_id(tmp_path, largest, code):
    documents = [[at, 65000] for at in range(500)] + [[], [largest]]
    export(tmp_path, chain(write_megatron(tmp_path / "in", documents, "int64")), "megatron")
    assert dtype_codes(tmp_path / "out") == [code]
    assert [row["input_ids"] for row in read("megatron", tmp_path / "out")] == documents


@pytest.mark.parametrize("token", [-1, 2**31])
def test_an_id_out_of_range_is_an_error_even_where_bad_samples_are_skipped(tmp_path, token):
    source = write_megatron(tmp_path / "in", [[1]] * 40 + [[2, token]], "int64")
    result = export(tmp_path, chain(source, runner={"on_error": "skip"}), "megatron", code=1)
    assert "row 40 of" in result.stderr and f"id {token} is out of range" in result.stderr
    assert not (tmp_path / "out" / "manifest.json").exists()


@pytest.mark.parametrize(("words", "code"), [(100, 8), (70_000, 4)])
def test_raw_text_becomes_tokens_in_the_type_of_the_whole_vocabulary(tmp_path, words, code):
    documents = [[at % 100 for at in range(length)] for length in LENGTHS]
    texts = [" ".join(f"w{token}" for token in each) for each in documents]
    tokenize = {"type": "tokenize", "tokenizer": write_tokenizer(tmp_path / "t.json", words)}
    spec = chain(table(tmp_path, "raw", text=texts), tokenize)
    result = export(tmp_path, spec, "megatron", "--rows-per-file", 120)
    assert [row["input_ids"] for row in read("megatron", tmp_path / "out")] == documents
    assert dtype_codes(tmp_path / "out") == [code, code]
    assert manifest(tmp_path / "out")["outputs"]["s1"]["tokens"] == sum(LENGTHS)
    assert 'no room for these fields of "s1": id' in result.stderr


def test_text_without_a_tokenize_stage_is_refused_before_anything_is_written(tmp_path):
    result = export(tmp_path, chain(table(tmp_path, "raw", text=["a"])), "megatron", code=1)
    assert "A tokenize stage" in result.stderr
    assert not (tmp_path / "out").exists()


def test_webdataset_keeps_keys_and_bytes_for_its_owner_and_for_us(tmp_path):
    import webdataset

    keys = ["plain", "in/a.b/folder", "größe", "long" * 40, "./dotted"]
    samples = [
        (key, {"jpg": bytes([at]) * 511 * at, "seg.png": b"x"}) for at, key in enumerate(keys)
    ]
    del samples[2][1]["seg.png"]
    spec = chain(write_tar(tmp_path / "in.tar", samples))
    export(tmp_path, spec, "webdataset")
    assert read("webdataset", tmp_path / "out") == run(spec)
    shard = tmp_path / "out" / "s0-00000.tar"
    theirs = webdataset.WebDataset(str(shard), shardshuffle=False)
    found = [(s["__key__"], {k: v for k, v in s.items() if k[:2] != "__"}) for s in theirs]
    assert found == samples
    assert shard.read_bytes() == (tmp_path / "in.tar").read_bytes(), "as tarfile writes it"


def test_webdataset_numbers_other_samples_and_encodes_each_kind_of_value(tmp_path):
    import webdataset

    columns = {"txt": ["é", "b"], "cls": [3, 4], "npy": [[1, 2], [3]], "json": [{"a": 1}, {"a": 2}]}
    export(tmp_path, chain(table(tmp_path, "in", **columns)), "webdataset", "--rows-per-file", 1)
    shards = sorted(map(str, (tmp_path / "out").glob("*.tar")))
    theirs = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert [sample["__key__"] for sample in theirs] == ["000000000", "000000001"]
    for name, values in columns.items():
        assert [s[name].tolist() if name == "npy" else s[name] for s in theirs] == values


@pytest.mark.parametrize(
    "key", ["../up", "a/../../up", "/root", "a.b", "", "..\\up", "__x__/a", "a"]
)
def test_a_key_that_would_leave_the_folder_or_not_read_back_is_an_error(tmp_path, key):
    spec = chain(table(tmp_path, "in", __key__=["a", key], txt=["x", "y"]))
    assert "Leave __key__ out" in export(tmp_path, spec, "webdataset", code=1).stderr
    assert not list(tmp_path.rglob("*.tar"))


def test_parquet_keeps_every_kind_of_column_for_pyarrow(tmp_path):
    count = 300
    original = pa.table(
        {
            "small": pa.array(range(count), pa.int16()),
            "flag": [at % 3 == 0 for at in range(count)],
            "text": [None] * 200 + ["é"] * 100,
            "blob": [bytes([at % 256]) for at in range(count)],
            "ragged": [[1.5] * (at % 4) for at in range(count)],
            "grid": pa.array(
                [[[1, 2], [3, at]] for at in range(count)], pa.list_(pa.list_(pa.int32(), 2), 2)
            ),
            "nested": [None] * 100 + [{"a": [at], "b": "x"} for at in range(200)],
        }
    )
    pq.write_table(original, tmp_path / "in.parquet")
    spec = chain({"type": "parquet", "path": str(tmp_path / "in.parquet")})
    export(tmp_path, spec, "parquet")
    written = pq.read_table(tmp_path / "out" / "s0-00000.parquet")
    assert written.to_pylist() == original.to_pylist()
    assert written.schema.types == original.schema.types
    assert read("parquet", tmp_path / "out") == run(spec)


def test_a_field_of_two_types_is_an_error_for_parquet(tmp_path):
    (tmp_path / "two_types.py").write_text("ROWS = lambda: [{'x': 1}] * 100 + [{'x': 'a'}] * 100")
    spec = chain({"type": "python", "target": "two_types:ROWS"})
    assert "does not fit a Parquet column" in export(tmp_path, spec, "parquet", code=1).stderr


LINKED = """
import numpy as np

def rows(shape):
    root = {} if shape in ("tree", "deep") else np.empty(2, object) if shape == "array" else []
    if shape == "tree":
        root["kids"] = [{"parent": root} for _ in range(50)]
    elif shape == "deep":
        for _ in range(20_000):
            root = {"a": root}
    elif shape == "array":
        root[0] = root[1] = root
    else:
        root += [root, root]
    return [{"v": {"mixed": [1, root], "pairs": [("a", root)]}.get(shape, root)}] * 3
"""


@pytest.mark.usefixtures("full_stack")
@pytest.mark.parametrize("shape", ["tree", "list", "mixed", "pairs", "array", "deep"])
@pytest.mark.parametrize(
    ("format", "told"),
    [
        ("parquet", "does not fit a Parquet column: it leads back to itself, or has over 128"),
        ("webdataset", "cannot be written to a tar"),
    ],
)
def test_a_value_that_has_no_end_is_refused_with_its_row(tmp_path, shape, format, told):
    (tmp_path / "endless.py").write_text(LINKED)
    spec = chain({"type": "python", "target": "endless:rows", "args": [shape]})
    assert f'row 0: field "v" {told}' in export(tmp_path, spec, format, code=1).stderr


def grouped(tmp_path, groups):
    rows = range(len(groups))
    source = table(tmp_path, "in", features=[[at, at / 2] for at in rows], label=rows, group=groups)
    return chain({**source, "fields": ["features", "label", "group"], "shuffle": True})


def test_tensor_shards_are_named_by_group_and_keep_the_order_within_it(tmp_path):
    import torch

    spec = grouped(tmp_path, ["tagger", "parser", "tagger"] * 9)
    export(tmp_path, spec, "tensor_shards", "--rows-per-file", 8)
    assert set(files(tmp_path / "out")) == {
        *("parser_0-7.pt", "parser_8-8.pt", "tagger_0-7.pt", "tagger_8-15.pt", "tagger_16-17.pt"),
        "manifest.json",
    }
    expected = sorted(run(spec), key=lambda row: row["group"])
    first = torch.load(tmp_path / "out" / "parser_0-7.pt", weights_only=True)
    assert first.tolist() == [[*row["features"], row["label"]] for row in expected[:8]]
    assert read("tensor_shards", tmp_path / "out") == expected


def test_a_label_too_large_for_the_features_type_widens_the_tensor(tmp_path):
    import torch

    np.savez(tmp_path / "in.npz", features=np.ones((2, 1), np.float32), label=[1, 2**24 + 1])
    export(tmp_path, chain({"type": "arrays", "path": str(tmp_path / "in.npz")}), "tensor_shards")
    assert torch.load(tmp_path / "out" / "s0_0-1.pt").tolist() == [[1, 1], [1, 2**24 + 1]]


@pytest.mark.parametrize("group", ["../up", "/root", "..", "", "a\\b", "x" * 300])
def test_a_group_that_is_no_file_name_is_refused_before_anything_is_written(tmp_path, group):
    result = export(tmp_path, grouped(tmp_path, ["a", group]), "tensor_shards", code=1)
    assert "row 1 of" in result.stderr and "cannot be the start of a file's name" in result.stderr
    assert set(files(tmp_path)) == {"in.jsonl", "spec.yaml"}


def test_each_output_has_its_own_folder_of_tensor_shards(tmp_path):
    source = grouped(tmp_path, ["a"] * 4)["stages"]["s0"]
    spec = {"stages": {"x": {**source, "slice": [0, 0.5]}, "y": {**source, "slice": [0.5, 1]}}}
    export(tmp_path, spec, "tensor_shards", "--output", "x", "--output", "y")
    assert set(files(tmp_path / "out")) == {"x/a_0-1.pt", "y/a_0-1.pt", "manifest.json"}
    export(tmp_path, spec, "tensor_shards", "--output", "x", "--overwrite")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a_0-1.pt", "manifest.json"}


def test_the_name_of_an_output_cannot_lead_outside_the_folder(tmp_path):
    export(tmp_path, {"stages": {"../up": corpus(tmp_path, 0, [3])}}, "parquet")
    assert list(files(tmp_path / "out")) == ["%2E%2E%2Fup-00000.parquet", "manifest.json"]


@pytest.mark.parametrize("format", ["parquet", pytest.param("webdataset", marks=pytest.mark.slow)])
def test_processes_write_the_same_bytes_as_threads(tmp_path, monkeypatch, format):
    spec = chain(corpus(tmp_path, 0, LENGTHS, shuffle=True))
    monkeypatch.setattr("feedline.export.local.usable_cpus", lambda: 1)
    export(tmp_path, spec, format, "--rows-per-file", 100, to="threads")
    monkeypatch.setattr("feedline.export.local.usable_cpus", lambda: 2)
    monkeypatch.setattr("feedline.export.local._ROWS_FOR_PROCESSES", 1)
    export(tmp_path, spec, format, "--rows-per-file", 100, to="processes")
    assert checksums(tmp_path / "processes") == checksums(tmp_path / "threads")
    assert len(json.loads((tmp_path / "threads" / "manifest.json").read_text())["parts"]) == 3


@pytest.mark.parametrize("apart", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_warning_that_comes_while_writing_is_shown_once(tmp_path, monkeypatch, apart):
    monkeypatch.setattr("feedline.export.local.usable_cpus", lambda: 2)
    monkeypatch.setattr("feedline.export.local._ROWS_FOR_PROCESSES", 1 if apart else 1000)
    done = export(tmp_path, doubting(tmp_path), "parquet", "--rows-per-file", 50)
    assert done.stderr.count("has a doubt") == 1


def made(folder, rows):
    """Return a spec whose samples are the value of an expression."""
    module = functions(
        folder, f"import datetime, decimal, uuid, numpy as np, torch\nrows = lambda: {rows}"
    )
    return chain({"type": "python", "target": f"{module.__name__}:rows"})


def stored(folder, **columns):
    pq.write_table(pa.table(columns), folder / "in.parquet")
    return chain({"type": "parquet", "path": str(folder / "in.parquet")})


def members(folder):
    with tarfile.open(folder / "out" / "s0-00000.tar") as tar:
        return [tar.extractfile(member).read() for member in tar]


def test_parquet_keeps_times_that_python_cannot_hold_among_those_that_it_can(tmp_path):
    columns = {
        "fine": pa.array([1000, 1001, None, 2000], pa.timestamp("ns")),
        "finer": pa.array([1, 2, 3, 4], pa.timestamp("ns")),
        "far": pa.array([0, 2**50, 1, None], pa.timestamp("ms")),
        "day": pa.array([0, 3_000_000, 1, 2], pa.date32()),
        "span": pa.array([1000, 1001, 0, 1], pa.duration("ns")),
    }
    export(tmp_path, stored(tmp_path, **columns), "parquet")
    written, original = pq.read_table(tmp_path / "out" / "s0-00000.parquet"), pa.table(columns)
    assert all(map(pa.types.is_temporal, written.schema.types))
    assert written.cast(original.schema).equals(original)


def test_parquet_keeps_maps_and_hashes_though_whole_pieces_hold_none(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.export.writers.parquet._ROW_GROUP", 100)
    scores, hashes = pa.map_(pa.string(), pa.float64()), pa.uint64()
    typed = {
        "scores": (scores, [], [("a", 0.5), ("a", None)]),
        "blobs": (pa.map_(pa.string(), pa.binary()), [], [("a", b"b")]),
        "deep": (pa.map_(pa.int64(), pa.list_(scores)), [(1, [[]])], [(2, [[("b", 1.5)], None])]),
        "hash": (hashes, 1, 2**64 - 1),
        "bands": (pa.list_(hashes), [1], [None, 2**63]),
        "meta": (pa.struct({"hash": hashes, "by": scores}), (1, None), (2**63, [("c", 2.0)])),
    }
    columns = {
        name: pa.array([plain] * 100 + [telling, None] * 3 + [plain] * 100, kind)
        for name, (kind, plain, telling) in typed.items()
    }
    export(tmp_path, stored(tmp_path, **columns), "parquet")
    file = pq.ParquetFile(tmp_path / "out" / "s0-00000.parquet")
    assert file.num_row_groups > 2
    assert file.read().equals(pa.table(columns))


@pytest.mark.parametrize("before", [0, 100])
def test_parquet_keeps_a_map_though_whole_pieces_hold_only_keys(tmp_path, monkeypatch, before):
    monkeypatch.setattr("feedline.export.writers.parquet._ROW_GROUP", 100)
    scores = pa.map_(pa.string(), pa.float64())
    typed = {
        "scores": (scores, [("a", None), ("b", None)], [("a", 0.5)]),
        "names": (pa.map_(pa.int64(), pa.string()), [(1, None)], [(2, "b")]),
        "deep": (pa.map_(pa.int64(), scores), [(1, [("a", None)])], [(2, [("b", 1.5)])]),
    }
    columns = {
        name: pa.array([bare] * before + [full, None] * 8 + [bare, [], None] * 100, kind)
        for name, (kind, bare, full) in typed.items()
    }
    export(tmp_path, stored(tmp_path, **columns), "parquet")
    assert pq.read_table(tmp_path / "out" / "s0-00000.parquet").equals(pa.table(columns))


@pytest.mark.parametrize("calls", [[None] * 3, [{"id": None, "name": "f"}] * 3])
def test_parquet_widens_a_key_beside_a_list_with_nothing_but_nulls_in_one_place(tmp_path, calls):
    chats = [{"calls": calls, "score": None}] * 16 + [{"calls": [], "score": 0.5}]
    export(tmp_path, made(tmp_path, repr([{"chat": each} for each in chats])), "parquet")
    assert pq.read_table(tmp_path / "out" / "s0-00000.parquet").to_pydict() == {"chat": chats}


def test_parquet_does_not_write_bytes_into_a_list_of_text(tmp_path):
    export(tmp_path, made(tmp_path, r"[{'parts': ['a', b'\xff']}]"), "parquet")
    written = pq.read_table(tmp_path / "out" / "s0-00000.parquet")
    assert written.to_pydict() == {"parts": [[b"a", b"\xff"]]}


def test_parquet_keeps_arrays_and_times_inside_other_values(tmp_path):
    inside = "{'box': np.eye(2), 'scores': torch.ones(1), 'at': [np.datetime64(1, 'ns'), None]}"
    export(tmp_path, made(tmp_path, f"[({inside}, np.array([1, 2], 'M8[ns]'))]"), "parquet")
    written = pq.read_table(tmp_path / "out" / "s0-00000.parquet").flatten()
    assert written["item0.box"].to_pylist() == [[[1, 0], [0, 1]]]
    assert written["item0.scores"].to_pylist() == [[1]]
    times = pa.list_(pa.timestamp("ns"))
    assert written["item0.at"].equals(pa.chunked_array([[[1, None]]], times))
    assert written["item1"].equals(pa.chunked_array([[[1, 2]]], times))


def test_webdataset_writes_an_array_of_times_in_json_as_text(tmp_path):
    export(tmp_path, made(tmp_path, "[{'a': {'at': np.array([1], 'M8[ns]')}}]"), "webdataset")
    assert json.loads(members(tmp_path)[0]) == {"at": ["1970-01-01T00:00:00.000000001"]}


def test_webdataset_writes_every_time_as_text(tmp_path):
    export(tmp_path, stored(tmp_path, at=pa.array([1000, 1001], pa.timestamp("ns"))), "webdataset")
    start = "1970-01-01T00:00:00.000001"
    assert list(map(json.loads, members(tmp_path))) == [start, f"{start}001"]


def test_webdataset_takes_what_a_model_returns(tmp_path):
    tensors = "torch.tensor([[1.5, 2]]).bfloat16(), torch.ones(1, requires_grad=True)"
    values = f"{tensors}, bytearray(b'x'), {{'a': np.arange(2), 'b': np.float32(0.5)}}"
    export(tmp_path, made(tmp_path, f"[({values})]"), "webdataset")
    half, tracked, blob, nested = members(tmp_path)
    assert [np.load(io.BytesIO(each)).tolist() for each in (half, tracked)] == [[[1.5, 2]], [1]]
    assert (blob, json.loads(nested)) == (b"x", {"a": [0, 1], "b": 0.5})


def test_parquet_widens_bfloat16_and_gives_all_row_groups_the_last_rows_types(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("feedline.export.writers.parquet._ROW_GROUP", 100)
    monkeypatch.setattr("feedline.export.writers.parquet.Parquet.most_rows", 8)
    rows = "[(n if n < 49 else 0.5, torch.tensor([n / 2]).bfloat16()) for n in range(50)]"
    export(tmp_path, made(tmp_path, rows), "parquet")
    file = pq.ParquetFile(tmp_path / "out" / "s0-00000.parquet")
    assert file.num_row_groups > 2
    expected = {"item0": [*range(49), 0.5], "item1": [[n / 2] for n in range(50)]}
    assert file.read().to_pydict() == expected


@pytest.mark.parametrize(
    ("format", "rows", "told"),
    [
        ("parquet", "[datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)]", "one type"),
        ("parquet", "[datetime.datetime(2020, 1, 1), 5]", "one type"),
        ("parquet", "[{'a': [datetime.date(2020, 1, 1), 5]}]", "one type"),
        ("parquet", "[{'a': [datetime.date.min, datetime.datetime.max]}]", "one type"),
        ("parquet", "[datetime.datetime.now(zone) for zone in (None, datetime.UTC)]", "one type"),
        ("parquet", "[{'a': {'b': n}} for n in (2**63, -1)]", "one type"),
        ("parquet", "[{'a': {'b': n}} for n in [-1] * 99 + [None] * 99 + [2**63]]", "one type"),
        ("parquet", "[decimal.Decimal(10**20 + 1)] * 16 + [0.5]", "decimals and floats"),
        ("parquet", "[{'a': [0.5, True]}]", "a bool among numbers"),
        ("parquet", "[{'a': {'b': n}} for n in (0.5, None, np.True_)]", "a bool among numbers"),
        ("parquet", "[{'a': [1, uuid.UUID(int=5)]}]", "a UUID among numbers"),
        ("parquet", "[datetime.time(1, tzinfo=datetime.UTC)]", "time of day has no zone"),
        ("parquet", "[{'a': [p]} for p in [('k', 'v')] * 16 + [('k', 1)] * 16]", "one type"),
        ("parquet", "[{'a': [p]} for p in [('k', 1)] * 16 + [('k', None, 'v')] * 16]", "one type"),
        ("parquet", "[{'a': {1: 2}}]", "keys of a dict must be text"),
        ("webdataset", "[np.timedelta64(1, 'ns')]", "no form for timedelta64. Turn it into"),
        ("webdataset", "[{'a': None}]", "cannot hold an empty sample"),
        ("webdataset", "[{'a/b': 1}]", "cannot be a file's extension"),
        ("webdataset", "[{'a': 1, 'A': 2}]", "only in case"),
        ("megatron", "[{'input_ids': [0.5]}]", "must be a sequence of integers"),
    ],
)
def test_a_value_that_the_format_would_change_is_an_error(tmp_path, format, rows, told):
    assert told in export(tmp_path, made(tmp_path, rows), format, code=1).stderr


@pytest.mark.parametrize("together", [1, 8])
@pytest.mark.parametrize(
    ("rows", "told"),
    [
        ("(np.ones((2, 2)), 1),", "must be a row of numbers"),
        ("([1], 1), ([1, 2], 1)", "from 1 to 2 values"),
        ("([0.5], 2**53 + 1),", "no type holds"),
        ("([2**53 + 1], 1), ([1], 0.5)", "no type holds"),
        ("([1], 1, 'a'), ([1], 1, [2])", "text or a whole number"),
    ],
)
def test_rows_that_make_no_matrix_are_an_error(tmp_path, monkeypatch, together, rows, told):
    monkeypatch.setattr("feedline.export.worker._PROBE", together)
    spec = made(tmp_path, f"[dict(zip(['features', 'label', 'group'], row)) for row in ({rows})]")
    assert told in export(tmp_path, spec, "tensor_shards", code=1).stderr
