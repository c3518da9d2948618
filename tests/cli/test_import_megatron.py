"""`feedline import megatron`. The vectors are rows from Megatron-core 0.16.1."""

import json
import math
from itertools import islice
from pathlib import Path

import pytest
import yaml
from support.commands import invoke
from support.helpers import plain, write_megatron
from support.megatron_runs import corpora, data_path, imported, importing, read_json, rows_of

import feedline

VECTORS = read_json(Path(__file__).parents[1] / "vectors" / "megatron_gpt.json")
LENGTHS = VECTORS[3]["lengths"]
RUN = {
    "seq_length": 8,
    "micro_batch_size": 2,
    "global_batch_size": 8,
    "train_iters": 50,
    "eval_interval": 20,
    "eval_iters": 3,
}


@pytest.fixture
def run(tmp_path):
    paths = data_path(corpora(tmp_path, LENGTHS), [0.6, 0.3, 0.1])
    return {**RUN, "data_path": paths, "split": "8,1,1"}


def stages(spec):
    return yaml.safe_load(spec.read_text("utf-8"))["stages"]


def counts(spec):
    found = stages(spec).items()
    return {name[:-5]: each["count"] for name, each in found if each["type"] == "take"}


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: f"{case['weights']}-{case['split']}")
def test_training_rows_are_megatrons(case, tmp_path):
    spec = imported(
        tmp_path / "run.yaml",
        data_path=data_path(corpora(tmp_path, case["lengths"]), case["weights"]),
        **{key: case[key] for key in ("split", "seq_length", "seed", "train_samples")},
        micro_batch_size=2,
        global_batch_size=4,
        lr="3e-4",
        bf16=True,
    )
    assert rows_of(spec) == case["rows"]
    done = invoke("validate", spec, "--strict", "--data")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"train": 400, "valid": 72, "test": 24}),
        ({"train_iters": None, "train_samples": 319}, {"train": 319, "valid": 48, "test": 24}),
        # Steps of 2 up to 50 samples, of 4 up to 100, of 6 up to 150: 25 + 13 + 9, then 20 of 8.
        (
            {"train_iters": None, "train_samples": 319, "rampup_batch_size": [2, 2, 150]}
            | {"eval_interval": 1},
            {"train": 319, "valid": 68 * 24, "test": 24},
        ),
        ({"eval_global_batch_size": 2}, {"train": 400, "valid": 18, "test": 6}),
        ({"eval_iters": 0}, {"train": 400}),
        ({"split": ["9,", "0,", "1"]}, {"train": 400, "test": 24}),
        ({"split": "900,99,1"}, {"train": 400, "valid": 72}),
        ({"train_iters": None, "train_samples": 30, "global_batch_size": None}, {"train": 30}),
    ],
)
def test_each_split_has_the_rows_that_the_run_asks_for(changes, expected, run, tmp_path):
    assert counts(imported(tmp_path / "run.yaml", **run | changes)) == expected


@pytest.mark.parametrize(
    ("changes", "valid", "doubt"),
    [
        ({"train_iters": 999, "eval_interval": None}, 24, ""),
        ({"train_iters": 1000, "eval_interval": None}, 48, "assumes --eval-interval 1000"),
        ({"train_iters": 1000, "eval_interval": 1001}, 24, ""),
        ({"train_iters": None, "train_samples": 319, "rampup_batch_size": [2, 2, 150]}, 96, "ramp"),
    ],
)
def test_what_megatrons_releases_count_differently_is_said(changes, valid, doubt, run, tmp_path):
    said = importing(tmp_path / "run.yaml", **run | changes).stderr
    assert counts(tmp_path / "run.yaml")["valid"] == valid
    assert doubt in said and bool(said) == bool(doubt)


def test_the_older_count_rounds_once(run, tmp_path):
    def asked(name, *own):
        found = stages(imported(tmp_path / name, *own, **run | {"train_iters": 51}))
        return [found[f"corpus{at}_train"]["gpt"]["rows"] for at in range(3)]

    assert asked("new.yaml") == [math.ceil(n * 1.005) for n in (245, 123, 41)] == [247, 124, 42]
    assert asked("old.yaml", "--older-count") == [247, 124, 42]
    run["global_batch_size"] = 6
    assert asked("new6.yaml") == [185, 93, 32]
    assert asked("old6.yaml", "--older-count") == [185, 93, 31]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_paths_gives_the_same_spec(run, tmp_path, encoding):
    words = list(map(str, run["data_path"]))
    lines = "".join(f"{w}\t{p} \r\n" for w, p in zip(words[::2], words[1::2], strict=True))
    (tmp_path / "paths").write_bytes(lines.encode(encoding))
    listed = imported(
        tmp_path / "a", **run | {"data_path": None}, data_args_path=tmp_path / "paths"
    )
    assert listed.read_text() == imported(tmp_path / "b", **run).read_text()

    (tmp_path / "apart").write_text(json.dumps({"train": words, "valid": words[1], "test": []}))
    listed = imported(tmp_path / "c", **RUN, per_split_data_args_path=tmp_path / "apart")
    typed = imported(tmp_path / "d", **RUN, train_data_path=words, valid_data_path=words[:2])
    assert listed.read_text() == typed.read_text()
    assert stages(typed)["corpus0_valid"]["gpt"]["rows"] == counts(typed)["valid"] == 72


@pytest.mark.parametrize("second", ["fr/web", "old/en/web"])
def test_any_prefix_works_from_any_folder(tmp_path, monkeypatch, second):
    names = ["en/web", second, "1 [a], ${b}: #{c,d}", "en/web"]
    for at, name in enumerate(names[:3]):
        # Megatron's own cache.
        (tmp_path / name / "cache").mkdir(parents=True)
        write_megatron(tmp_path / name, [[at] * 50])
    monkeypatch.chdir(tmp_path)
    spec = imported(tmp_path / "specs" / "run.yaml", **RUN, data_path=names, split="1")
    assert [row[0] for row in rows_of(spec)] == [0, 1, 2, 0] * 6


@pytest.mark.parametrize("consumed", [0, 2, 198, 398, 400])
def test_the_state_is_that_of_a_loader_that_read_so_far(consumed, run, tmp_path):
    own = "--consumed-samples", consumed, "--state", tmp_path / "state.json"
    spec, state = imported(tmp_path / "run.yaml", *own, **run), read_json(own[3])
    with feedline.load(spec) as loader:
        loader.seek(consumed // 2)
        assert loader.state_dict() == state
        rest = [plain(each) for each in loader]
    for rank in range(2):
        with feedline.load(spec, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            assert [plain(each) for each in loader] == rest[: len(rest) // 2 * 2][rank::2]


def test_a_far_state_plans_no_row(run, tmp_path, monkeypatch):
    own = "--consumed-samples", 600_000, "--state", tmp_path / "state.json"
    with monkeypatch.context() as patch:
        patch.setattr("feedline.stages.sources.megatron.Megatron.plan", None)
        spec = imported(tmp_path / "run.yaml", *own, **run | {"train_iters": 80_000})
    with feedline.load(spec) as loader, feedline.load(spec) as resumed:
        loader.seek(300_000)
        resumed.load_state_dict(read_json(own[3]))
        assert plain(list(islice(resumed, 20))) == plain(list(islice(loader, 20)))


@pytest.mark.parametrize(
    ("own", "changes", "message"),
    [
        (
            [],
            {"dataloader_type": "cyclic", "fim_data": True},
            "--fim-data, --dataloader-type cyclic",
        ),
        ([], {"use_varlen_dataset": True}, "cannot follow --use-varlen-dataset"),
        ([], {"dataloader_inter_document_masking": True}, "follow --dataloader-inter-document"),
        ([], {"seq_length": None}, "--seq-length is missing"),
        ([], {"seq_length": "4k"}, "--seq-length: invalid int value: '4k'"),
        ([], {"micro_batch_size": 0}, "--micro-batch-size must be at least 1"),
        ([], {"seed": 2**32}, "--seed must be at least 0 and below"),
        ([], {"train_samples": 5}, "one of --train-samples and --train-iters"),
        ([], {"global_batch_size": None}, "--train-iters needs --global-batch-size"),
        ([], {"data_path": None}, "name the data in exactly one way"),
        ([], {"data_path": [1, "a", "b"]}, "a weight before every prefix or before none"),
        ([], {"data_path": ["nan", "a", 1, "b"]}, "the weights must be finite"),
        ([], {"data_path": ["nowhere"]}, "nowhere.idx"),
        ([], {"data_path": None, "data_args_path": "nowhere"}, "nowhere cannot be read"),
        ([], {"data_path": None, "train_data_path": "a"}, "--split cannot go with"),
        ([], {"split": "1,1,1,1"}, "up to three numbers"),
        ([], {"split": "0.999,1e-3"}, "reads an exponent"),
        ([], {"data_path": ["a.bin"]}, "leave .bin off a.bin"),
        ([], {"data_path": ["0.7 a 0.3 b"]}, "Remove the quotes"),
        ([], {"data_path": ["0.1 data/a " * 500]}, "Remove the quotes"),
        ([], {"split": "1,999"}, "there are no training rows"),
        (["--consumed-samples", 3, "--state", "s.json"], {}, "multiple of the batch size, 2"),
        (["--consumed-samples", 402, "--state", "s.json"], {}, "past the end"),
        (["--consumed-samples", 2], {}, "give both"),
        (["--consumed-samples", 2, "--state", "run.yaml"], {}, "must be different files"),
        (["--consumed-samples", 2, "--state", "s.json"], {"split": "0,1"}, "this run has none"),
        (["--consumed-samples", 2, "--state", "corpus0.idx/s.json"], {}, "cannot write corpus0"),
        ([], {"split": "0,1", "eval_iters": 0}, "give no split any rows"),
        ([], {"split": "0,1,999", "eval_iters": 1, "data_path": ["empty"]}, "no split has any"),
        ([], {"data_path": None, "data_args_path": "empty.bin"}, "empty.bin names no data"),
        (
            [],
            {"data_path": None, "split": None, "per_split_data_args_path": "empty.bin"},
            "empty.bin must be JSON with a list of paths",
        ),
        (
            [],
            {"train_iters": None, "train_samples": 99, "rampup_batch_size": [2, 4, 50]},
            "a rise that leads from it to --global-batch-size",
        ),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(
    own, changes, message, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_megatron("empty", [[]])
    before = set(tmp_path.iterdir())
    done = importing("run.yaml", *own, **run | changes)
    assert done.returncode
    assert message in done.stderr
    assert set(tmp_path.iterdir()) == before


def test_an_edited_spec_is_never_overwritten(run, tmp_path):
    spec = imported(imported(tmp_path / "run.yaml", **run), **run)
    spec.write_text("# mine")
    assert "never overwrites" in importing(spec, **run).stderr
    assert spec.read_text() == "# mine"


@pytest.mark.parametrize("words", [[" --seed", 7], ["--seed 7"], ["\u2013-seed", 7], ["-seed", 7]])
def test_a_damaged_flag_is_not_passed_over(words, run, tmp_path):
    done = importing(tmp_path / "run.yaml", **run, lr=[1, *words])
    assert done.returncode and "Write --seed with two plain hyphens" in done.stderr


def test_a_last_micro_batch_that_is_short_is_dropped(run, tmp_path):
    spec = imported(tmp_path / "run.yaml", **run | {"train_iters": None, "train_samples": 31})
    with feedline.load(spec) as loader:
        assert [len(batch["input_ids"]) for batch in loader] == [2] * 15
