"""Plain DDP loops under torchrun, on 2, 3 and 4 processes."""

import itertools
import json

import pytest
from support.distributed import launcher
from support.distributed.pipelines import assert_resumed, bucketed, laned, reference
from support.helpers import chain, corpus, origin, run

import feedline

pytestmark = pytest.mark.slow
sizes = pytest.mark.parametrize("size", [2, 3, 4])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def specs(folder):
    spec = bucketed(folder, 83)
    source = spec["stages"]["s0"]
    failing = {"type": "map", "fn": "support.distributed.pipelines:broken"}
    return {
        "bucketed": spec,
        "lanes": laned(folder),
        "padded": {**spec, "runner": {"uneven": "pad"}},
        "packed": chain(source, {"type": "pack", "length": 11}, {"type": "batch", "size": 3}),
        "skipped": chain(
            source, failing, {"type": "batch", "size": 4}, runner={"on_error": "skip"}
        ),
        "five": chain(
            corpus(folder, 2, [4] * 5), {"type": "batch", "size": 1}, runner={"uneven": "pad"}
        ),
    }


@pytest.fixture(scope="module")
def jobs(folder, specs):
    names = ("2:epoch", "3:epoch", "4:epoch")
    return {
        len(each): each
        for each in launcher.launch("support.distributed.plain_jobs", folder, specs, *names)
    }


def interleaved(ranks):
    return [batch for step in zip(*ranks, strict=True) for batch in step]


@sizes
@pytest.mark.parametrize("name", ["bucketed", "packed", "skipped"])
def test_ranks_take_equal_steps_through_the_single_process_order(jobs, specs, size, name):
    ranks, expected = [each[name] for each in jobs[size]], run(specs[name])
    steps = len(expected) // size
    assert interleaved(each["batches"] for each in ranks) == expected[: steps * size]
    assert [each["length"] for each in ranks] == [steps] * size
    assert all(each["weights"] == ranks[0]["weights"] != [0, 0] for each in ranks)
    assert all(each["state"] == ranks[0]["state"] for each in ranks)


def test_the_cases_include_incomplete_steps_and_skipped_samples(jobs, specs):
    for size in (2, 3, 4):
        assert any(len(run(specs[name])) % size for name in ("bucketed", "packed", "skipped"))
        assert sum(each["skipped"]["stats"]["skipped"] for each in jobs[size]) >= 10


@sizes
@pytest.mark.parametrize("name", ["five", "padded"])
def test_padding_counts_each_validation_sample_once(jobs, specs, size, name):
    def real(batches):
        rows = (zip(each["input_ids"], each["is_filler"], strict=True) for each in batches)
        return [origin(row[0]) for row, filler in itertools.chain(*rows) if not filler]

    found = real(interleaved(each[name]["batches"] for each in jobs[size]))
    assert found == real(run(specs[name])) and len(set(found)) == len(found)
    assert name != "five" or found == [(2, row) for row in range(5)]


@sizes
def test_a_loader_made_before_the_group_has_the_right_share_or_is_refused(jobs, specs, size):
    for rank, found in enumerate(each["early"] for each in jobs[size]):
        assert found["srun"] == run(specs["bucketed"], rank=rank, world_size=size)
        assert found["alone"] == run(specs["bucketed"])
        assert f"as rank 0 of 5, but the process group has {size}" in found["srun, then spawn"]
        for name in ("spawn", "sent to the ranks", "begun"):
            assert f"as rank 0 of 1, but the process group has {size}" in found[name]


def test_a_subgroup_splits_the_data_and_its_copies_get_the_same(jobs, specs):
    for rank, found in enumerate(jobs[4]):
        expected = run(specs["bucketed"], rank=rank // 2, world_size=2)
        assert found["subgroup"]["batches"] == found["mesh"] == expected


@sizes
def test_every_rank_is_told_what_differs_between_ranks(jobs, size):
    found = jobs[size][0]["disagreements"]
    assert all(each["disagreements"] == found for each in jobs[size])
    others = {2: "rank 0", 3: "ranks 0, 2", 4: "ranks 0, 2, 3"}[size]
    assert found["options"].splitlines()[1:] == [
        f"  - the loader: seed is 0 on {others}; 5 on rank 1",
        f'  - stage "s2": budget is 40.0 on {others}; 50.0 on rank 1',
    ]
    assert 'stage "s1": fn is' in found["transform"]
    assert 'stage "s0": data is {"rows": 83' in found["data"] and '"rows": 5' in found["data"]
    assert f"position is 0 on {others}; {2 * size} on rank 1" in found["position"]
    assert "do not take one share of the data each, but 0 of 1 on ranks 0, 1" in found["shares"]
    assert f'weights is {{"s0": 1.0}} on {others}; {{"s0": 2.0}} on rank 1' in found["steered"]
    assert found["workers"] is None


@sizes
@pytest.mark.parametrize("kind", ["list", "noisy", "iterable"])
def test_every_rank_is_warned_of_data_that_is_split_by_rank_already(jobs, size, kind):
    for found in jobs[size]:
        [told] = found["split"][kind]["told"]
        assert "[split-by-rank]" in told and 'another "n"' in told


@sizes
@pytest.mark.parametrize("kind", ["list", "noisy", "iterable", "once"])
def test_comparing_whole_data_warns_of_nothing_and_uses_up_no_sample(jobs, size, kind):
    for rank, found in enumerate(jobs[size]):
        assert found["whole"][kind] == {"told": [], "rows": list(range(rank, 24, size))}


@sizes
@pytest.mark.parametrize("suffix", [".pt", ""], ids=["torch.save", "distributed checkpoint"])
def test_a_checkpoint_of_two_ranks_goes_on_in_the_same_order(jobs, specs, size, suffix):
    first, second = reference(specs["padded"], 2)
    rests = {
        "0-middle": first[6:] + second,
        "0-last": second,
        "0-end": second,
        "1-middle": second[6:],
        "1-last": [],
        "1-end": [],
    }
    unbroken = [each["checkpoints"]["unbroken"] for each in jobs[2]]
    assert list(filter(None, interleaved(each["batches"] for each in unbroken))) == first + second
    for name, rest in rests.items():
        ranks = [each["checkpoints"][name + suffix] for each in jobs[size]]
        assert list(filter(None, interleaved(each["batches"] for each in ranks))) == rest, name
        assert size != 2 or ranks[0]["weights"] == unbroken[0]["weights"], name


@pytest.mark.parametrize("start", ["one file", "distributed"])
def test_lanes_saved_on_two_ranks_go_on_on_three_to_the_same_weights(jobs, specs, start):
    unbroken = [each["lanes"]["unbroken"] for each in jobs[2]]
    assert_resumed(specs["lanes"], unbroken, [each["lanes"][start] for each in jobs[3]], 12)


def test_lanes_are_gathered_in_a_subgroup_and_only_from_one_step(jobs, specs):
    with feedline.load(specs["lanes"]) as loader:
        loader.seek(10)
        for found in (each["lanes"] for each in jobs[4]):
            assert found["mesh"] == loader.state_dict()
            assert "the states differ in their position: 0 and 4" in found["apart"]


def test_ranks_that_follow_the_same_lane_must_agree_on_it(jobs):
    for found in jobs[4]:
        lines = found["lanes"]["diverged"].splitlines()[1:]
        assert [line.split()[5] for line in lines] == ["lane_0", "lane_2", "lane_4"]
        assert all("on rank 0; " in line and line.endswith("on rank 2") for line in lines)


def test_the_torchrun_command_gives_ranks_to_a_script_with_no_process_group(tmp_path):
    spec, script = bucketed(tmp_path), tmp_path / "train.py"
    script.write_text(
        "import json, feedline\nfrom support import helpers\n"
        f"loader = feedline.load({spec!r})\n"
        f"with open({str(tmp_path)!r} + f'/{{loader.rank}}.json', 'w') as out:\n"
        "    json.dump([helpers.plain(batch) for batch in loader], out)\n"
    )
    launcher.python("-m", "torch.distributed.run", *launcher.options(2, tmp_path), script)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    expected = run(spec)
    assert interleaved(ranks) == expected[: len(expected) // 2 * 2]


def killed(*options):
    output = launcher.python("-m", "support.distributed.kills", "--seed", 1, *options)
    return json.loads([line for line in output.splitlines() if line.startswith("{")][-1])


def test_a_job_that_is_killed_and_resized_delivers_what_an_unbroken_one_does():
    counts = killed("--kills", 8)
    assert counts["kills"] == 8 and counts["kills in train"] and counts["batches compared"] > 100


def test_so_does_one_that_streams_in_lanes_from_a_flaky_server():
    counts = killed("--kills", 4, "--streamed")
    assert counts["kills"] == 4 and counts["kills in train"] and counts["batches compared"] >= 80
    assert counts["faults of the server"] >= 5
