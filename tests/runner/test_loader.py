import gc
import json
import pickle
import shutil
import signal
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import pytest
import torch
from support.helpers import chain, corpus, origin, run, threads, through_json

import feedline
from feedline.data.columns import Spans


def rows(batches):
    return [[origin(row[0])[1] for row in batch["input_ids"]] for batch in batches]


@pytest.fixture
def spec(tmp_path):
    """Eleven shuffled batches of two."""
    return chain(corpus(tmp_path, 0, [2] * 22, shuffle=True), {"type": "batch", "size": 2})


def epoch(spec, number):
    loader = feedline.load(spec)
    loader.set_epoch(number)
    return rows(loader)


def test_each_iteration_starts_the_next_epoch(spec):
    loader = feedline.load(spec)
    iter(loader)
    assert rows(loader) == epoch(spec, 0) != epoch(spec, 1)
    assert rows(islice(loader, 3)) == epoch(spec, 1)[:3]
    iter(loader)
    assert loader.epoch == 1
    assert rows(loader) == epoch(spec, 2)


def test_an_endless_output_just_goes_on(tmp_path):
    loader = feedline.load(
        chain(corpus(tmp_path, 0, [1] * 3), {"type": "repeat"}, {"type": "batch", "size": 2})
    )
    first = rows(islice(loader, 2))
    loader.set_epoch(0)
    assert first + rows(islice(loader, 2)) == [[0, 1], [2, 0], [1, 2], [0, 1]]
    with pytest.raises(TypeError, match="endless"):
        len(loader)


def test_a_state_from_a_later_epoch_resumes_in_that_epoch(spec):
    loader, other = feedline.load(spec), feedline.load(spec)
    list(loader), list(loader), list(islice(loader, 4))
    other.load_state_dict(through_json(loader.state_dict()))
    other.set_epoch(2)
    assert len(other) == 11
    assert rows(other) == epoch(spec, 2)[4:]
    assert rows(other) == epoch(spec, 3)


def test_no_epoch_is_lost_or_repeated_at_its_end(spec):
    loader, other = feedline.load(spec), feedline.load(spec)
    for _ in loader:
        after_last_batch = loader.state_dict()
    other.load_state_dict(after_last_batch)
    assert other.state_dict() == after_last_batch
    assert rows(other) == []
    assert other.state_dict() == loader.state_dict()
    other.load_state_dict(loader.state_dict())
    assert rows(other) == epoch(spec, 1)


@pytest.mark.parametrize("size", [1, 3])
def test_seek_goes_to_a_step_in_either_direction(spec, size):
    loader = feedline.load(spec, rank=size - 1, world_size=size)
    expected = epoch(spec, 0)[size - 1 :: size]
    for step in (2, 0, len(expected), 1):
        loader.set_epoch(0)
        loader.seek(min(3, len(expected)))
        loader.seek(step)
        assert rows(loader) == expected[step:]
    with pytest.raises(ValueError, match="past the end"):
        loader.seek(len(expected) + 1)


@pytest.mark.parametrize("size", [2, 3, 4, 11])
@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
def test_ranks_share_one_sequence(spec, size, uneven):
    expected = epoch(spec, 0)
    ranks = [
        feedline.load(spec, [f"runner.uneven={uneven}"], rank=r, world_size=size)
        for r in range(size)
    ]
    lengths = [len(each) for each in ranks]
    given = [list(each) for each in ranks]
    assert lengths == [len(each) for each in given]
    assert uneven == "keep" or len(set(lengths)) == 1
    merged = [each[step] for step in range(max(lengths)) for each in given if step < len(each)]
    real = [each for each in merged if uneven != "pad" or not each["is_filler"].any()]
    assert all(each["is_filler"].all() for each in merged[len(real) :])
    assert rows(real) == expected[: 11 - 11 % size if uneven == "drop" else 11]
    assert ranks[0].stats()["dropped/samples"] == 22 - 2 * len(real)
    assert sum(each.stats()["samples"] for each in ranks) == 2 * len(real)


def test_an_epoch_of_no_steps_is_an_error_on_every_rank(spec):
    for rank in (0, 11):
        with pytest.raises(feedline.DataError, match=r"no steps.*11 batches, for 12 ranks"):
            list(feedline.load(spec, rank=rank, world_size=12))


def test_ranks_come_from_torchruns_variables(spec, monkeypatch):
    expected = epoch(spec, 0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="RANK is not set"):
        feedline.load(spec)
    monkeypatch.setenv("RANK", "1")
    assert rows(feedline.load(spec)) == expected[1::2]
    assert rows(feedline.load(spec, rank=0, world_size=1)) == expected
    with pytest.raises(ValueError, match="rank must be"):
        feedline.load(spec, rank=2, world_size=2)


def test_half_the_ranks_with_twice_the_size_see_the_same_updates(tmp_path):
    source = corpus(tmp_path, 0, [1] * 96, shuffle=True)

    def updates(size, world, state=None, accumulate=1):
        spec = chain(source, {"type": "batch", "size": size})
        ranks = [feedline.load(spec, rank=rank, world_size=world) for rank in range(world)]
        for each in ranks if state else ():
            each.load_state_dict(state, allow_changes=True)
        flat = [
            row for step in zip(*map(rows, ranks), strict=True) for batch in step for row in batch
        ]
        return np.reshape(flat, (-1, size * world * accumulate)).tolist()

    loader = feedline.load(chain(source, {"type": "batch", "size": 3}), rank=0, world_size=4)
    list(islice(loader, 3))
    state = loader.state_dict()
    assert updates(6, 2, state) == updates(3, 2, state, accumulate=2) == updates(3, 4)[3:]


def test_a_damaged_foreign_or_newer_state_leaves_the_loader_as_it_was(spec, tmp_path):
    loader = feedline.load(spec)
    loader.seek(3)
    good = loader.state_dict()
    foreign = chain(corpus(tmp_path, 1, [3] * 22, shuffle=True), spec["stages"]["s1"])
    for state, message in [
        ({**good, "stages": good["stages"][:-9]}, "damaged"),
        ({**good, "position": 4}, "damaged"),
        ({key: good[key] for key in list(good)[:3]}, "damaged"),
        ({**good, "version": 2}, "damaged"),
        ({**good, "version": 3}, "version 3.*Upgrade"),
        ({"epoch": 1}, "not a Feedline state"),
        (None, "not a Feedline state"),
        (feedline.load(foreign).state_dict(), "other data: it has as many rows"),
        (feedline.load(spec, ["seed=5"]).state_dict(), "seed was 5"),
    ]:
        with pytest.raises(feedline.StateError, match=message):
            loader.load_state_dict(state, allow_changes=True)
    assert rows(loader) == epoch(spec, 0)[3:]


def test_moved_files_and_runner_changes_are_fine(spec, tmp_path):
    loader = feedline.load(spec)
    list(islice(loader, 3))
    assert str(tmp_path) not in json.dumps(loader.state_dict())
    for end in ("bin", "idx"):
        shutil.copy(tmp_path / f"corpus0.{end}", tmp_path / f"moved.{end}")
    other = feedline.load(spec, [f"stages.s0.path={tmp_path}/moved", "runner.workers=0"])
    other.load_state_dict(loader.state_dict())
    assert rows(pickle.loads(pickle.dumps(other))) == rows(other) == epoch(spec, 0)[3:]


@feedline.register("_watched")
class Watched(feedline.Source):
    """Row n is the number n. It notes what is read, and fails at the row `fail`."""

    class Config(feedline.Source.Config):
        fail: int = -1

    reads = []

    def open(self):
        self.rows = 10_000

    def read_rows(self, rows, names):
        self.reads.extend(rows.tolist())
        if self.config.fail in rows:
            raise feedline.DataError("it is torn")
        return {"n": Spans.of(rows)}

    def where(self, row):
        return "numbers.txt", row


@pytest.fixture
def reads():
    Watched.reads.clear()
    return Watched.reads


def watched(runner=(), **options):
    return feedline.load(
        chain({"type": "_watched", **options}, {"type": "batch", "size": 2}, runner=dict(runner))
    )


@pytest.mark.parametrize("limit", [1, 3, 40])
def test_prefetch_is_bounded_and_the_state_counts_only_what_was_handed_out(reads, limit):
    loader = watched({"workers": 3, "prefetch": limit})
    for step, _ in enumerate(islice(loader, 100), 1):
        if step % 20 == 0:
            time.sleep(0.02)
        assert len(reads) <= 2 * (step + limit)
        assert loader.state_dict()["position"] == loader.stats()["batches"] == step


def test_seek_and_resume_read_no_skipped_sample(reads):
    loader, other = watched(), watched()
    loader.seek(4000)
    other.load_state_dict(loader.state_dict())
    assert next(iter(other))["n"].tolist() == [8000, 8001]
    assert min(reads) == 8000


@pytest.mark.parametrize("workers", [0, 3])
def test_an_error_on_a_thread_reaches_the_caller_in_its_place(workers):
    loader, seen = watched({"workers": workers}, fail=777), []
    with pytest.raises(feedline.DataError, match=r'stage "s0".*row 777 of numbers.txt: it is torn'):
        seen.extend(loader)
    assert len(seen) == loader.state_dict()["position"] == 388
    assert not threads()


def test_no_thread_outlives_a_break_a_close_or_a_dropped_loader():
    gc.collect()
    loader = watched({"workers": 3})
    for _ in loader:
        assert len(threads()) == 3
        break
    assert not threads()
    with loader:
        stale = iter(loader)
        next(stale)
    assert not threads()
    with pytest.raises(RuntimeError, match="stale"):
        next(stale)
    held = iter(watched({"workers": 3}))
    next(held)
    del held
    assert not threads()


@pytest.mark.parametrize("ending", ["interrupt", "exit", "hook"])
def test_the_process_ends_promptly_with_an_iterator_open(tmp_path, ending):
    spec = chain(corpus(tmp_path, 0, [900] * 50), {"type": "repeat"}, {"type": "batch", "size": 64})
    program = (
        f"import feedline\nheld = iter(feedline.load({spec!r}))\nnext(held)\nprint(flush=True)\n"
    )
    program += "for batch in held: pass" * (ending == "interrupt")
    # A hook keeps the program's variables alive until Python has begun to empty the modules.
    program += "import sys; sys.excepthook = lambda *error: None" * (ending == "hook")
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            child.stdout.readline()
            if ending == "interrupt":
                child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert child.returncode == (-signal.SIGINT if ending == "interrupt" else 0)
    assert b"Exception" not in errors


def test_a_batch_that_the_caller_holds_is_never_overwritten(tmp_path):
    spec = chain(corpus(tmp_path, 0, [999] * 300, shuffle=True), {"type": "batch", "size": 10})
    loader, held = feedline.load(spec), []
    for _ in range(8):
        held += [
            (each["input_ids"][3], each["input_ids"][3].clone())
            for each in islice(loader, 0, None, 13)
        ]
    assert all(torch.equal(*pair) for pair in held)


def test_stats_are_flat_numbers(spec):
    loader = feedline.load(spec)
    list(loader), list(islice(loader, 2))
    stats = loader.stats()
    assert all(type(value) in (int, float) for value in stats.values())
    assert (stats["batches"], stats["sources/s0/samples"], stats["sources/s0/tokens"]) == (
        13,
        26,
        52,
    )
    assert min(stats["wait_seconds"], stats["stages/s0/seconds"], stats["stages/s1/seconds"]) > 0


def test_one_file_holds_several_outputs_with_their_own_runner(tmp_path):
    source = corpus(tmp_path, 0, [1] * 10)
    stages = {"train": {**source, "slice": [0, 0.7]}, "validation": {**source, "slice": [0.7, 1]}}
    spec = {"stages": stages, "runner": {"outputs": {"validation": {"uneven": "pad"}}}}
    with pytest.raises(feedline.SpecError, match="several outputs: train, validation"):
        feedline.load(spec)
    assert len(run(spec, output="train", rank=1, world_size=2)) == 3
    given = run(spec, output="validation", rank=1, world_size=2)
    assert [each["is_filler"] for each in given] == [False, True]


@pytest.mark.parametrize("saved", [2, 5])
def test_len_stays_exact_when_seeking_after_a_resume_on_other_ranks(tmp_path, saved):
    spec = chain(corpus(tmp_path, 0, [1] * 12), {"type": "batch", "size": 1})
    loader, other = feedline.load(spec), feedline.load(spec, rank=0, world_size=3)
    loader.seek(saved)
    for step, expected in [(0, [0, 3, 6, 9]), (2, [8]), (3, [])]:
        other.load_state_dict(loader.state_dict())
        other.seek(step)
        assert len(other) == step + len(expected)
        assert rows(other) == [[each] for each in expected]


@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
def test_a_state_from_after_the_last_batch_keeps_the_epochs_length(spec, uneven):
    loader = feedline.load(spec, [f"runner.uneven={uneven}"], rank=0, world_size=3)
    steps = len(loader)
    list(islice(loader, steps))
    loader.load_state_dict(loader.state_dict())
    assert len(loader) == steps
    loader.seek(steps)
    assert rows(loader) == []


def test_seek_0_starts_an_edited_epoch_again(spec):
    loader, other = feedline.load(spec), feedline.load(spec, ["stages.s1.size=11"])
    loader.seek(4)
    other.load_state_dict(loader.state_dict(), allow_changes=True)
    with pytest.raises(ValueError, match="before the edit"):
        other.seek(1)
    other.seek(0)
    assert [len(each) for each in rows(other)] == [11, 11]


def test_drops_stay_counted_when_set_epoch_leaves_an_epoch_early(tmp_path):
    keep = {"type": "filter", "field": "input_ids", "min": 2}
    loader = feedline.load(chain(corpus(tmp_path, 0, [1, 1, 2, 2]), keep))
    for number in range(3):
        loader.set_epoch(number)
        next(iter(loader))
    assert loader.stats()["dropped/samples"] == 6
