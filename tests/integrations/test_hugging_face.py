"""Accelerate and the Hugging Face Trainer, with DDP under torchrun."""

import math

import numpy as np
import pytest
from support.distributed import launcher
from support.distributed.pipelines import assert_resumed, ids, reference, share, trainer_specs
from support.helpers import chain, corpus, origin, write_megatron

import feedline

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("hugging-face"), np.random.default_rng(0)
    documents = [rng.integers(1, 64, rng.integers(2, 12)) for _ in range(50)]
    flat = chain(
        write_megatron(folder / "small", documents) | {"shuffle": True},
        {"type": "pack", "length": 24, "method": "best_fit", "boundaries": "flat"},
        {"type": "batch", "size": 2},
        {"type": "collate", "labels": "copy"},
    )
    shifted = chain(
        flat["stages"]["s0"],
        {"type": "pack", "length": 6, "overlap": 1},
        {"type": "batch", "size": 2},
        {"type": "take", "count": 2},
        {"type": "collate", "labels": "shift"},
    )
    skipping = chain(
        corpus(folder, 3, [4] * 6),
        {"type": "map", "fn": "support.distributed.pipelines:broken"},
        {"type": "batch", "size": 3},
        {"type": "collate", "labels": "copy"},
        runner={"on_error": "skip"},
    )
    specs = {**trainer_specs(folder), "flat": flat, "shifted": shifted, "skipping": skipping}
    names = ("2:two_ranks", "3:three_ranks", "4:four_ranks", "1:trainer_option_jobs.one_process")
    return specs, *launcher.launch("support.distributed.hugging_face_jobs", folder, specs, *names)


@pytest.fixture
def found(jobs):
    return jobs[:3]


@pytest.fixture
def options(jobs):
    """The first epoch on one rank, and what the Trainer made of it under each option."""
    return reference(jobs[0]["sized"], 1)[0], jobs[4][0]


def test_accelerate_leaves_a_loader_whole_and_resumes_it(found):
    specs, ranks, _ = found
    for rank, cases in enumerate(ranks):
        runs = dict(cases["accelerate"])
        unbroken = runs.pop("unbroken")
        assert unbroken["trained"] == share(reference(specs["sized"], 3), rank, 2)
        assert runs.keys() == {"4-step", "10-step", "10-end", "16-step"}
        for name, resumed in runs.items():
            assert resumed["trained"] == unbroken["trained"][int(name.split("-")[0]) :], name
            assert resumed["weights"] == unbroken["weights"], name


def test_a_second_split_is_refused(found):
    assert "would split the data a second time" in found[1][0]["twice"][1]
    for cases in found[1]:
        assert "would split the data a second time" in cases["twice"][0]
        assert "not a dataset" in cases["stock"] and "feedline.integrations" in cases["stock"]
        assert "splits its data 1 ways, but the Trainer has 2" in cases["unsplit"]


def test_the_trainer_takes_every_step_of_epochs_that_differ_in_length(found):
    specs, ranks, _ = found
    sized = reference(specs["sized"], 3)
    assert [len(epoch) // 2 for epoch in sized] == [10, 11, 10]
    with feedline.load(specs["endless"]) as loader:
        batches = iter(loader)
        endless = [ids(next(batches)) for _ in range(44)]
    for rank, cases in enumerate(ranks):
        steps, epochs = cases["steps"]["unbroken"], cases["epochs"]["unbroken"]
        assert steps["trained"] == share(sized, rank, 2)
        assert (steps["updates"], steps["epoch"], len(steps["evaluated"])) == (5 + 6 + 5, 3, 3)
        assert (epochs["trained"], epochs["epoch"]) == (share(sized, rank, 2)[:26], 2.5)
        unsized = share(reference(specs["unsized"], 3), rank, 2)
        assert cases["unsized"]["unbroken"]["trained"] == unsized[:20]
        assert cases["endless"]["unbroken"]["trained"] == endless[rank:36:2]
        assert cases["latest"]["trained"] == endless[36 + rank :: 2]


@pytest.mark.parametrize(
    ("case", "batches_by_update"),
    [
        ("steps", {"2": 4, "5": 10, "8": 16, "11": 21, "16": 31}),
        ("epochs", {"10": 10, "21": 21, "26": 26}),
        ("unsized", {str(each): each for each in (4, 8, 12, 16, 20)}),
        ("endless", {"4": 8, "8": 16, "9": 18}),
    ],
)
def test_the_trainer_resumes_as_the_unbroken_run_with_no_replay(found, case, batches_by_update):
    for cases in found[1]:
        unbroken = cases[case]["unbroken"]
        for name, done in batches_by_update.items():
            resumed = cases[case][name]
            assert resumed["trained"] == unbroken["trained"][done:], name
            assert resumed["handed"] == len(resumed["trained"]), name
            assert resumed["weights"] == unbroken["weights"], name
            assert resumed["updates"] == unbroken["updates"], name


def test_the_trainer_starts_where_the_loader_was_put_and_a_second_run_starts_anew(found):
    for rank, cases in enumerate(found[1]):
        epoch = share(reference(found[0]["sized"], 1), rank, 2)
        assert cases["again"] == epoch[8:] + epoch


def test_metrics_see_each_validation_sample_once(found):
    evaluated = found[1][0]["steps"]["unbroken"]["evaluated"]
    assert sorted(map(origin, evaluated[0])) == [(2, row) for row in range(5)]
    assert evaluated == [evaluated[0]] * 3


def test_the_trainer_goes_on_in_the_same_order_on_three_ranks(found):
    specs, _, ranks = found
    first, *later = reference(specs["sized"], 3)
    for rank, resumed in enumerate(ranks):
        assert resumed["trained"] == share([first[8:], *later], rank, 3)


def test_the_trainer_resumes_under_an_edit_only_when_allowed(found):
    specs, ranks, _ = found
    with feedline.load(specs["sized"]) as loader:
        loader.seek(8)
        state = loader.state_dict()
    for rank, cases in enumerate(ranks):
        assert "StateError" in cases["not allowed"] and "budget was 40" in cases["not allowed"]
        edit = ["stages.s2.budget=25"]
        with feedline.load(specs["sized"], edit, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state, allow_changes=True)
            assert cases["edited"]["trained"] == list(map(ids, loader))


def test_a_language_model_trains_on_flat_batches_and_resumes_to_the_same_weights(found):
    unbroken, resumed = found[1][0]["llama"]
    assert unbroken == resumed and math.isfinite(unbroken["loss"])


def test_a_document_has_the_same_loss_in_a_flat_batch_as_alone(found):
    losses = found[1][0]["losses"]
    assert len(losses["alone"]) == 50
    assert losses["flat"] == pytest.approx(losses["alone"], rel=1e-4)
    assert all(own == pytest.approx(mean, rel=1e-4) for own, mean in losses["batches"])
    # The reason that the docs insist on use_cache=False.
    assert losses["cached"] != pytest.approx(losses["alone"], rel=1e-2)


@pytest.mark.parametrize(
    ("first", "rest", "done"),
    [("accelerate", "accelerate", 18), ("trainer", "trainer", 18), ("trainer", "afterwards", 12)],
)
def test_lanes_saved_on_two_ranks_go_on_on_three_to_the_same_weights(found, first, rest, done):
    specs, two, three = found
    unbroken, resumed = [r["lanes"][first] for r in two], [r["lanes"][rest] for r in three]
    assert_resumed(specs["lanes"], unbroken, resumed, done)


def test_a_checkpoint_on_a_signal_is_refused_with_lanes(found):
    for cases in found[1]:
        assert "enable_jit_checkpoint does not work with lanes" in cases["lanes"]["jit"]


def test_parts_of_one_model_must_have_the_same_share_and_are_evaluated_once(jobs):
    for process, found in enumerate(jobs[3]):
        rank = process // 2
        assert found["trained"] == share(reference(jobs[0]["sized"], 1), rank, 2)[:2]
        assert sorted(map(origin, found["evaluated"])) == [(2, row) for row in range(5)]
        assert f"share of rank {1 - rank}, but should have that of {rank}" in found["wrong"]


@pytest.mark.parametrize(
    ("save", "done"),
    [
        ("on_step_begin", 4),
        ("on_substep_end", 4),
        ("on_pre_optimizer_step", 4),
        ("on_optimizer_step", 6),
        ("on_step_end", 6),
        ("SIGTERM on_substep_end", 4),
        ("SIGTERM on_optimizer_step", 6),
        ("stopped", 4),
        ("by hand", 6),
        ("by hand, afterwards", 6),
    ],
)
def test_a_save_at_any_moment_goes_on_at_the_next_update(options, save, done):
    epoch, found = options
    assert found["saves"][save][:4] == epoch[done : done + 4]


def test_a_retry_or_a_look_at_a_batch_loses_no_data(options):
    epoch, found = options
    assert found["retries"]["early"] == found["retries"]["by hand"] == epoch[:10]
    assert found["retries"]["looked"] == epoch
    assert "auto_find_batch_size would count them again" in found["retries"]["late"]


def test_a_forward_with_no_kwargs_is_not_given_the_filler_flag(options):
    epoch, found = options[0], options[1]["filler"]
    assert found["trained"] == epoch[:10] and found["flags"] == [False] * len(epoch[9])
    assert len(found["predicted"]) == 5 and found["hooks"] == 0


def test_the_inputs_that_metrics_see_have_no_filler_either(options):
    inputs, predictions = options[1]["filler"]["inputs"]
    assert inputs == predictions
    assert [origin(token) for (token,) in inputs] == [(3, row) for row in (0, 1, 2, 4, 5)]


@pytest.mark.parametrize(("model", "warned"), [("llama", False), ("gpt2", False), ("bart", True)])
def test_labels_that_the_spec_shifts_are_shifted_once(options, model, warned):
    losses, expected, told = options[1]["shifts"][model]
    assert losses == pytest.approx([expected] * 2, rel=1e-5) and told == warned


def test_options_that_cannot_be_right_are_refused(options):
    found = options[1]["refusals"]
    assert "label_smoothing_factor would shift them a second time" in found["smoothed"]
    assert "evaluating with the training loader" in found["shared"]
    assert "DataParallel would cut a flat batch" in found["parallel"]
    assert "sequence parallelism (sp_size) does not work" in found["sequenced"]
