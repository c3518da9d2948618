"""Feeding Megatron's training loop. The tests against megatron-core skip where it is absent."""

import itertools
import re
import shlex
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.commands import invoke
from support.helpers import plain, write_megatron
from support.megatron_runs import data_path, imported, rows_of

import feedline
from feedline.integrations import megatron

SWITCHES = [
    dict(zip(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), each, strict=True))
    for each in itertools.product([False, True], repeat=3)
]
EOD, PAD = 1, 2


def write(prefix, rng, count, longest=25):
    """Documents of few distinct tokens, so that rows have end and pad tokens anywhere."""
    sizes = rng.integers(0, longest, count)
    write_megatron(prefix, [rng.integers(1, 9, size) for size in sizes], "uint16")
    return prefix


@pytest.fixture
def spec(tmp_path):
    rng = np.random.default_rng(0)
    paths = data_path([write(tmp_path / name, rng, 30) for name in "ab"], [2, 1])
    run = {"seq_length": 7, "micro_batch_size": 3, "train_samples": 60, "eval_iters": 0}
    return imported(tmp_path / "run.yaml", data_path=paths, **run)


def as_rank(monkeypatch, rank, size):
    state = SimpleNamespace(
        is_initialized=lambda: True,
        get_data_parallel_rank=lambda: rank,
        get_data_parallel_world_size=lambda: size,
    )
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)


def by_row(batches):
    found = map(plain, batches)
    return [dict(zip(b, row, strict=True)) for b in found for row in zip(*b.values(), strict=True)]


def by_hand(row, reset_position_ids, reset_attention_mask, eod_mask_loss):
    tokens, labels, places = row[:-1], row[1:], range(len(row) - 1)
    document = [tokens[:at].count(EOD) for at in places]
    return {
        "tokens": [0 if each == PAD else each for each in tokens],
        "labels": [0 if each == PAD else each for each in labels],
        "loss_mask": [
            float(labels[at] != PAD and not (eod_mask_loss and tokens[at] == EOD)) for at in places
        ],
        "position_ids": [
            document[:at].count(document[at]) if reset_position_ids else at for at in places
        ],
        "attention_mask": [
            [
                [k > q or (reset_attention_mask and document[k] != document[q]) for k in places]
                for q in places
            ]
        ],
    }


@pytest.mark.parametrize("switches", SWITCHES, ids=lambda each: str([*each.values()]))
def test_masks_and_positions_follow_each_switch(switches, spec):
    with feedline.load(spec) as loader:
        found = by_row(megatron.batches(loader, eod=EOD, pad=PAD, **switches))
    assert found == [by_hand(row, **switches) for row in rows_of(spec)]


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        # Far beyond what the sources were asked for, so that they start later passes.
        ["stages.train_rows.count=600"],
        ["+stages.train_mix.schedule=[{at:20,weights:{a_train:1,b_train:5}}]"],
        ["+stages.train_mix.run_length=2"],
        ["+stages.end={type:take,input:train,count:19}", "output=end"],
    ],
    ids=str,
)
def test_consumed_samples_give_the_position_in_any_spec(overrides, spec):
    rows = rows_of(spec, overrides)
    for consumed in 0, 18, len(rows) - 9:
        with feedline.load(spec, overrides) as loader:
            found = megatron.batches(loader, consumed_samples=consumed)
            assert [row["tokens"] for row in by_row(found)] == [r[:-1] for r in rows[consumed:]]


def test_what_would_train_on_wrong_batches_is_refused(spec, monkeypatch):
    with pytest.raises(RuntimeError, match="parallel state is not initialised"):
        megatron.load(spec)
    with pytest.raises(ValueError, match="needs eod"):
        megatron.batches(feedline.load(spec), eod_mask_loss=True)
    shifted = ["+stages.end={type:collate,input:train,labels:shift}", "output=end"]
    with pytest.raises(ValueError, match="Leave out labels"):
        megatron.batches(feedline.load(spec, shifted))
    as_rank(monkeypatch, 1, 2)
    with pytest.raises(ValueError, match=r"is rank 0 of 1, but .* \(1, 2\)"):
        megatron.batches(feedline.load(spec))


def test_the_manual_moves_a_run_over(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/guides/migrating.md").read_text("utf-8")
    section = page.partition("\n## Megatron\n")[2].partition("\n## ")[0]
    shell, python = re.findall(r"(?ms)^```\w+\n(.*?)^```", section)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for at, name in enumerate(["web", "code"]):
        write(tmp_path / "data" / name, np.random.default_rng(at), 2000, 200)
    for line in shell.replace("\\\n", " ").splitlines():
        done = invoke(*shlex.split(line)[1:])
        assert (done.returncode, done.stderr) == (0, "")

    args = SimpleNamespace(consumed_train_samples=4800, consumed_valid_samples=8, **SWITCHES[0])
    args.create_attention_mask_in_dataloader = False
    script = {"get_args": lambda: args, "get_tokenizer": lambda: SimpleNamespace(eod=EOD)}
    exec(python, script)
    as_rank(monkeypatch, 3, 4)
    found = script["train_valid_test_datasets_provider"](None)
    for name, batches, done in zip(("train", "valid", "test"), found, (4800, 8, 0), strict=True):
        batch, rows = next(batches), rows_of("run.yaml", output=name)[done + 6 : done + 8]
        assert batch.keys() == {"tokens", "labels", "loss_mask", "position_ids"}
        assert batch["labels"].tolist() == [row[1:] for row in rows]


@pytest.fixture
def core():
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("megatron.core.datasets.gpt_dataset")
        from megatron.core.datasets import blended_megatron_dataset_builder, gpt_dataset, utils
    return SimpleNamespace(
        Builder=blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder,
        Config=gpt_dataset.GPTDatasetConfig,
        Dataset=gpt_dataset.GPTDataset,
        blend=lambda words: utils.get_blend_from_list([*map(str, words)]),
    )


@pytest.mark.parametrize("seed", range(48))
def test_random_runs_equal_megatron_cores(seed, core, tmp_path):
    rng, switches, names = (
        np.random.default_rng(seed),
        SWITCHES[seed % 8],
        ("train", "valid", "test"),
    )

    def paths(name):
        count = rng.choice([1, 2, 3, 11])
        prefixes = [write(tmp_path / f"{name}{n}", rng, rng.integers(60, 99)) for n in range(count)]
        return data_path(prefixes, (rng.integers(1, 99, count) / 10).tolist() * (seed % 3 > 0))

    length, steps, interval, evals = map(int, rng.integers([2, 5, 3, 1], [20, 90, 40, 9]))
    sizes = [steps * 4, (steps // interval + 1) * evals * 4, evals * 4]
    if seed % 5:
        data = {"data_path": paths("all"), "split": ",".join(map(str, rng.integers(2, 9, 3)))}
        theirs = {"blend": core.blend(data["data_path"]), "split": data["split"]}
    else:
        data = {f"{name}_data_path": paths(name) for name in names}
        theirs = {"blend_per_split": [core.blend(each) for each in data.values()]}
    # With no switch on, Megatron keeps the mask of the first row that it reads, padding included.
    pad = PAD if any(switches.values()) else -1
    config = core.Config(
        random_seed=seed * 977,
        sequence_length=length,
        tokenizer=SimpleNamespace(vocab_size=9, eod=EOD, pad=pad, unique_identifiers={}),
        **theirs | switches,
    )
    datasets = core.Builder(core.Dataset, sizes, lambda: True, config).build()
    run = {"seq_length": length, "seed": seed * 977, "micro_batch_size": 2, "global_batch_size": 4}
    run |= {"train_iters": steps, "eval_interval": interval, "eval_iters": evals}
    spec = imported(tmp_path / "run.yaml", **data, **run)
    for name, dataset, size in zip(names, datasets, sizes, strict=True):
        rows = torch.utils.data.Subset(dataset, range(min(size, len(dataset))))
        with feedline.load(spec, output=name) as loader:
            ours = megatron.batches(loader, eod=EOD, pad=pad, **switches)
            for found, expected in zip(ours, torch.utils.data.DataLoader(rows, 2), strict=True):
                expected.pop("dataset_id", None)  # A blend's, which the loop does not use.
                torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_rank_is_that_of_megatrons_parallel_state(core, spec):
    from megatron.core import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=13, world_size=16)
    try:
        parallel_state.initialize_model_parallel(
            2, context_parallel_size=2, create_gloo_process_groups=False
        )
        with megatron.load(spec) as loader:
            assert (loader.rank, loader.world_size) == (3, 4)
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()
