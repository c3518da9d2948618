"""The DataModule in Lightning's Trainer, with DDP under torchrun."""

import pytest
from support.distributed import launcher
from support.distributed.pipelines import assert_resumed, ids, reference, share, trainer_specs
from support.helpers import origin

import feedline

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    specs = trainer_specs(folder)
    jobs = ("2:two_ranks", "3:three_ranks", "1:one_process")
    return specs, *launcher.launch("support.distributed.lightning_jobs", folder, specs, *jobs)


def numbered(epochs, rank, size):
    return [
        [number, index, batch]
        for number, epoch in enumerate(epochs)
        for index, batch in enumerate(share([epoch], rank, size))
    ]


def test_lightning_trains_on_every_step_of_epochs_that_differ_in_length(found):
    specs, ranks, *_ = found
    sized, unsized = reference(specs["sized"], 3), reference(specs["unsized"], 3)
    first, second, third = (len(epoch) // 2 for epoch in sized)
    assert first < second > third
    with feedline.load(specs["endless"]) as loader:
        batches = iter(loader)
        endless = [[ids(next(batches)) for _ in range(12)] for _ in range(3)]
    for rank, cases in enumerate(ranks):
        assert cases["epochs"]["unbroken"]["trained"] == numbered(sized, rank, 2)
        assert cases["steps"]["unbroken"]["trained"] == numbered(sized, rank, 2)[:22]
        assert cases["unsized"]["unbroken"]["trained"] == numbered(unsized, rank, 2)
        assert cases["endless"]["unbroken"]["trained"] == numbered(endless, rank, 2)


@pytest.mark.parametrize("case", ["epochs", "steps", "unsized", "endless"])
def test_a_checkpoint_from_any_hook_goes_on_as_the_unbroken_run_did(found, case):
    for cases in found[1]:
        runs = dict(cases[case])
        unbroken = runs.pop("unbroken")
        assert {name.split("-")[1] for name in runs} >= {"batch", "start", "end", "validation"}
        for name, resumed in runs.items():
            assert resumed["trained"] == unbroken["trained"][int(name.split("-")[0]) :], name
            assert resumed["weights"] == unbroken["weights"], name
            steps = [each[:2] for each in resumed["trained"]]
            assert resumed["pauses"] == [at for at in unbroken["pauses"] if at in steps], name


def test_every_validation_sees_each_sample_once_and_in_one_order(found):
    for case in ("epochs", "steps", "unsized", "endless"):
        left, right = (
            [each for run in cases[case].values() for each in run["validated"]]
            for cases in found[1]
        )
        assert len(left) > 10 and left == [left[0]] * len(left) and right == [right[0]] * len(left)
        assert sorted(map(origin, left[0] + right[0])) == [(2, row) for row in range(5)]


def test_lightning_goes_on_in_the_same_order_on_three_ranks(found):
    specs, _, ranks, _ = found
    first, *later = reference(specs["sized"], 3)
    for rank, resumed in enumerate(ranks):
        rest = [[0, 4 + index, batch] for _, index, batch in numbered([first[8:]], rank, 3)]
        assert resumed["trained"] == rest + numbered([[], *later], rank, 3)


def test_lightning_resumes_under_an_edit_as_a_bare_loader_does(found):
    specs, ranks, *_ = found
    with feedline.load(specs["sized"]) as loader:
        loader.seek(8)
        state = loader.state_dict()
    for rank, cases in enumerate(ranks):
        edit = ["stages.s2.budget=25"]
        with feedline.load(specs["sized"], edit, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state, allow_changes=True)
            assert [batch for _, _, batch in cases["edited"]["trained"]] == list(map(ids, loader))


@pytest.mark.parametrize("way", ["no trainer", "tuned", "greedy"])
def test_an_epoch_stays_whole_with_no_trainer_after_the_tuner_or_at_two_batches_a_step(found, way):
    assert [found[3][0][way]] == reference(found[0]["sized"], 1)


@pytest.mark.parametrize(
    ("saved", "done"), [("step=3", 18), ("step=5", 30), ("teardown", 12), ("exception", 24)]
)
def test_lanes_saved_on_two_ranks_go_on_on_three_to_the_same_weights(found, saved, done):
    specs, two, three, _ = found
    resumed = [each["lanes"][saved] for each in three]
    assert_resumed(specs["lanes"], [each["lanes"] for each in two], resumed, done)


def test_after_an_exception_a_rank_saves_its_own_lanes(found):
    assert found[2][0]["own"] == ["lane_0", "lane_2", "lane_4"]


def test_a_trainer_from_pytorch_lightning_fits_and_resumes(found):
    run = found[3][0]["other_package"]
    assert run["trained"] == numbered(reference(found[0]["sized"], 2), 0, 1)
    assert run["moved"] == 5, "the module's own hook moves the batches"


def test_a_checkpoint_between_the_batches_of_an_update_resumes_before_that_update(found):
    runs = dict(found[3][0]["inside_updates"])
    unbroken = runs.pop("unbroken")
    assert {"1-batch", "4-validation", "9-batch", "11-batch", "12-exception"} <= runs.keys()
    for name, resumed in runs.items():
        epoch, steps = divmod(int(name.split("-")[0]), 8)
        assert resumed["trained"] == unbroken["trained"][8 * epoch + steps // 3 * 3 :], name
        assert resumed["end"] == unbroken["end"], name
        trained = [each[:2] for each in resumed["trained"]]
        assert resumed["pauses"] == [at for at in unbroken["pauses"] if at in trained], name


def test_a_checkpoint_inside_a_step_goes_on_at_the_next_update(found):
    epoch = numbered(reference(found[0]["sized"], 1), 0, 1)
    assert found[3][0]["manual"] == {str(done): epoch[done:5] for done in (0, 2, 3)}


def test_overfit_batches_gives_the_same_batches_in_each_epoch(found):
    assert found[3][0]["overfitted"] == reference(found[0]["sized"], 1)[0][:2] * 3


def test_a_bare_loader_and_a_checkpoint_with_no_state_are_warned_of(found):
    expected = {"bare": ["warning[bare-loader]"], "renamed": ["warning[no-state]"], "right": []}
    assert found[3][0]["warned"] == expected
