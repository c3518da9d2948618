"""From `load_state_dict` on a new loader to its first batch: late in a run, against early."""

import json
import statistics
from functools import partial
from itertools import islice
from time import perf_counter

import ragged
import tokens
import torch
from timing import in_turns, row

import feedline

EARLY, LATE = 10, 100_000
# The cost depends on where in a window a step falls, so the steps span one of ragged's.
NEARBY, APART = 7, 17


def saved(spec, first, count):
    """Return states from `first` on, as text, each with the batch that follows it."""
    with feedline.load(spec) as loader:
        # The last stretch is really run, so that the states are those of a run and not of a seek.
        loader.seek(start := max(first - 2000, 0))
        batches, found = iter(loader), []
        for skipped in [first - start] + [APART - 1] * (count - 1):
            for _ in islice(batches, skipped):
                pass
            found.append((json.dumps(loader.state_dict()), next(batches)["input_ids"].clone()))
        return found


def seconds_to_resume(spec, states):
    times = []
    for text, expected in states:
        with feedline.load(spec) as loader:
            start = perf_counter()
            loader.load_state_dict(json.loads(text))
            batch = next(batches := iter(loader))
            times.append(perf_counter() - start)
            batches.close()
        assert torch.equal(batch["input_ids"], expected), "a resumed run gives another batch"
    return statistics.median(times)


def measure(settings):
    for workload in tokens, ragged:
        spec, nearby = workload.spec(settings.scale), settings.steps(NEARBY)
        late, early = (saved(spec, step, nearby) for step in (settings.steps(LATE), EARLY))
        turns = (partial(seconds_to_resume, spec, states) for states in (late, early))
        found = in_turns(*turns, settings.pairs)
        size = max(len(text.encode()) for text, _ in late + early)
        checks = [(f"the state has {size:,} bytes, of at most 8,000", size < 8000)]
        name, against = f"resume {workload.__name__}", f"from step {EARLY}"
        yield row(name, "s", against, found, most=1.5, checks=checks, state_bytes=size)
