import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import chain, run, write_megatron

import feedline

DOCUMENTS = [[5, 6, 7], [], [100], [1, 2, 3, 4]]


def documents(stage):
    return [each["input_ids"] for each in run(chain(stage))]


@pytest.mark.parametrize(
    ("name", "count", "tokens", "total", "start"),
    [
        ("ag_news_prompt_inputs_document", 100, 5945, 165370737, [10560, 19248, 7733]),
        ("promoters_train.idx", 14, 8414, 601677, [84, 67, 67]),
        ("test_text_document.bin", 1000, 5000, 54608606000, [111214, 343, 54365900]),
        ("fairseq_mrpc_input0_train", 100, 2629, 8568017, [37128, 10939, 3629]),
    ],
)
def test_real_megatron_corpora(samples, name, count, tokens, total, start):
    found = documents({"type": "megatron", "path": str(samples / "megatron" / name)})
    assert (len(found), sum(map(len, found)), sum(map(sum, found))) == (count, tokens, total)
    assert found[0][:3] == start


def test_a_real_folder_with_an_empty_corpus_and_three_types(samples):
    found = documents({"type": "megatron", "path": str(samples / "megatron")})
    assert (len(found), sum(map(sum, found))) == (1214, 165370737 + 601677 + 54608606000 + 8568017)


@pytest.mark.parametrize(
    ("name", "tokens", "total"),
    [("shakespeare_char/val.bin", 111540, 4011099), ("tiny_shakespeare_val.bin", 8539, 32408030)],
)
def test_real_flat_token_files(samples, name, tokens, total):
    (found,) = documents(
        {"type": "tokens", "path": str(samples / "tokens" / name), "dtype": "uint16"}
    )
    assert (len(found), sum(found)) == (tokens, total)


def test_the_everyday_spec_runs_on_real_corpora(samples):
    stages = {
        "web": {
            "type": "megatron",
            "path": "megatron/ag_news_prompt_inputs_document",
            "shuffle": True,
        },
        "code": {
            "type": "tokens",
            "path": "tokens/tiny_*.bin",
            "dtype": "uint16",
            "eos": 198,
            "shuffle": True,
        },
        "mix": {
            "type": "blend",
            "weights": {"web": 0.7, "code": 0.3},
            "unit": "tokens",
            "on_exhausted": "repeat",
        },
        "rows": {"type": "pack", "input": "mix", "length": 2048},
        "batches": {"type": "batch", "input": "rows", "size": 32},
        "train": {"type": "to_device", "input": "batches", "device": "auto"},
    }
    spec = {"version": 1, "seed": 1234, "root": str(samples), "stages": stages, "output": "train"}
    with feedline.load({**spec, "runner": {"workers": 4}}) as loader:
        batch = next(iter(loader))
        assert (batch.keys(), batch["input_ids"].shape) == ({"input_ids"}, (32, 2048))
        assert batch["input_ids"].dtype == torch.int64
        assert loader.stats()["sources/web/tokens"] / 65536 == pytest.approx(0.7, abs=0.005)
    once = ["stages.mix.on_exhausted=continue", "stages.rows.length=4"]
    assert sum(sum(map(sum, each["input_ids"])) for each in run(spec, once)) == 165370737 + 32408030


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64"])
def test_every_stored_type_is_honoured(tmp_path, dtype):
    limits = [int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)]
    assert documents(write_megatron(tmp_path / "é 1", [*DOCUMENTS, limits], dtype)) == [
        *DOCUMENTS,
        limits,
    ]


def test_a_multimodal_index_and_many_files_in_natural_order(tmp_path):
    for at in range(300):
        write_megatron(tmp_path / f"part-{at}", [[at]], "uint16" if at % 2 else "int32")
    with (tmp_path / "part-7.idx").open("ab") as index:
        index.write(b"\0")
    for path in ("", "part-{0..299}", "part-*", "*.bin"):
        assert documents({"type": "megatron", "path": str(tmp_path / path)}) == [
            [at] for at in range(300)
        ]


@pytest.mark.parametrize(
    ("end", "damage", "message"),
    [
        ("bin", None, r"web.bin is missing"),
        ("idx", None, r"no file matches .*web.idx"),
        (
            "bin",
            lambda data: data[:-4],
            r"web.bin has 28 bytes, but web.idx describes 32.*cut short",
        ),
        ("bin", lambda data: data * 2, r"web.bin has 64 bytes.*not a pair"),
        ("idx", lambda data: data[:-3], r"web.idx has 119 bytes.*cut short"),
        ("idx", lambda data: b"", r"web.idx is not a Megatron index"),
        ("idx", lambda data: b"TNTIDX\0\0" + data[8:], r"web.idx is in the old TNTIDX"),
        (
            "idx",
            lambda data: data[:17] + b"\x63" + data[18:],
            r"web.idx has the unknown type code 99",
        ),
    ],
)
def test_a_missing_truncated_or_mismatched_file_is_named(tmp_path, end, damage, message):
    stage, file = write_megatron(tmp_path / "web", DOCUMENTS), tmp_path / f"web.{end}"
    feedline.load(chain(stage))
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(feedline.DataError, match=f'stage "s0".*{message}'):
        feedline.load(chain(stage))


def test_a_file_cut_after_loading_is_an_error_and_not_a_crash(tmp_path):
    loader = feedline.load(chain(write_megatron(tmp_path / "web", DOCUMENTS)))
    (tmp_path / "web.bin").write_bytes(b"")
    with pytest.raises(feedline.DataError, match=r"web.bin changed from 32 to 0 bytes"):
        list(loader)


def test_no_damaged_index_reads_outside_its_file(tmp_path):
    stage, draw = write_megatron(tmp_path / "web", DOCUMENTS, "uint8"), random.Random(0)
    sound, refused = (tmp_path / "web.idx").read_bytes(), 0
    for _ in range(150):
        data = bytearray(sound)
        at = draw.randrange(82)
        data[at : at + 8] = draw.choice(
            [
                b"\xff" * 8,
                struct.pack("<q", 2**62),
                bytes([draw.randrange(256)]) + data[at + 1 : at + 8],
            ]
        )
        (tmp_path / "web.idx").write_bytes(data)
        try:
            assert {t for each in documents(stage) for t in each} <= {
                t for each in DOCUMENTS for t in each
            }
        except feedline.DataError:
            refused += 1
    assert refused > 100


def flat(path, data, **options):
    Path(path).write_bytes(data)
    return {"type": "tokens", "path": str(path), **options}


def test_token_files_with_and_without_headers(tmp_path):
    ids = np.array([7, 0, 0, 8, 9, 0, 60_000])
    np.save(tmp_path / "saved.npy", ids.astype(np.int32))
    stages = [
        flat(tmp_path / "olmo.npy", ids.astype(np.uint32).tobytes(), dtype="uint32"),
        {"type": "tokens", "path": str(tmp_path / "saved.npy")},
    ]
    for magic, version, dtype in [(20240520, 1, np.uint16), (20240801, 7, np.uint32)]:
        header = struct.pack("<3i", magic, version, 7).ljust(1024, b"\0")
        stages.append(flat(tmp_path / f"{version}.bin", header + ids.astype(dtype).tobytes()))
    for stage in stages:
        assert documents(stage) == [ids.tolist()]
        assert documents({**stage, "eos": 0}) == [[7, 0], [0], [8, 9, 0], [60_000]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"\1\0\2\0", {}, "no header.*Set dtype"),
        (b"\1\0\2", {"dtype": "uint16"}, "not a whole number of uint16"),
        (b"\1\0", {"dtype": "uint16", "eos": 70_000}, "eos is 70000"),
        (struct.pack("<3i", 20240520, 1, 9).ljust(1030, b"\0"), {}, "header describes 1,042"),
        (struct.pack("<3i", 20240520, 1, 0).ljust(1024, b"\0"), {"dtype": "uint32"}, "says uint16"),
    ],
    ids=range(5),
)
def test_an_ambiguous_or_cut_token_file_says_what_to_do(tmp_path, data, options, message):
    with pytest.raises(feedline.DataError, match=message):
        feedline.load(chain(flat(tmp_path / "train.bin", data, **options)))


def test_a_tiny_model_learns_from_a_spec(tmp_path):
    counting = [[(start + at) % 16 for at in range(50)] for start in range(40)]
    source = {**write_megatron(tmp_path / "counting", counting, "uint16"), "shuffle": True}
    stages = (
        {"type": "pack", "length": 16, "overlap": 1},
        {"type": "batch", "size": 8},
        {"type": "to_device", "device": "cpu"},
    )
    loader = feedline.load(chain(source, *stages))
    torch.manual_seed(0)
    model = torch.nn.Embedding(16, 16)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=10), []
    for _ in range(4):
        for batch in loader:
            ids = batch["input_ids"]
            loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[0] > 2.5 and losses[-1] < 0.5
