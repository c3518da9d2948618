"""The method that all workloads share: two loops take turns, and the median ratio counts."""

import statistics
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from time import perf_counter

PAIRS = 5


@dataclass(frozen=True)
class Settings:
    scale: float = 1.0
    """The amount of data and the length of a turn, as a share of the full ones."""
    pairs: int = PAIRS

    def seconds(self, full):
        return full * min(max(self.scale, 0.01), 1)

    def steps(self, full):
        return max(round(full * min(self.scale, 1)), 1)


def epochs(loader):
    """Batches without end, so that the turns between epochs are timed too."""
    while True:
        yield from loader


def rate(batches, count, seconds):
    """Return units a second, once what was fetched ahead has been used up."""
    for length in seconds / 4, seconds:
        start, units = perf_counter(), 0
        for batch in batches:
            units += count(batch)
            if (elapsed := perf_counter() - start) >= length:
                break
    return units / elapsed


def timed(call, *args):
    start = perf_counter()
    call(*args)
    return perf_counter() - start


def in_turns(ours, theirs, pairs):
    """Call two measurements in turns. Return the median of each, and of the pairs' ratios."""
    found = [(ours(), theirs()) for _ in range(pairs)]
    ratios = [a / b for a, b in found]
    return {
        "feedline": statistics.median(a for a, _ in found),
        "baseline": statistics.median(b for _, b in found),
        "ratio": statistics.median(ratios),
        "ratios": ratios,
    }


def fastest(loop, choices, count, seconds):
    """Try `loop(choice)` for each choice of a setting. Return the best, and all their rates."""
    rates = {}
    # The first gets another try, since it may have had to bring the files into the page cache.
    for choice in (*choices, next(iter(choices))):
        with closing(loop(choice)) as batches:
            next(batches)
            rates[choice] = max(rate(batches, count, seconds), rates.get(choice, 0))
    return max(rates, key=rates.get), rates


def row(name, unit, against, found, *, least=None, most=None, checks=(), **more):
    """One line of the results. The target is a bound on the ratio; `checks` are (text, met)."""
    met = None
    if least is not None or most is not None:
        met = found["ratio"] >= least if most is None else found["ratio"] <= most
    return {
        "name": name,
        "unit": unit,
        "against": against,
        **found,
        "least": least,
        "most": most,
        "met": met,
        "checks": [{"text": text, "met": bool(held)} for text, held in checks],
        **more,
    }


def form(batch, varying=False):
    """The keys, types and shapes of a batch."""
    return {
        key: (value.dtype, value.ndim if varying else tuple(value.shape))
        if hasattr(value, "dtype")
        else (type(value[0]), varying or len(value))
        for key, value in batch.items()
    }


def race(spec, baseline, count, settings, *, seconds=1.2, varying=False):
    """Time a spec against a baseline's endless batches, which must have the same form."""
    import feedline

    # First, so that the baseline's processes are forked before Feedline has threads.
    theirs = form(next(baseline), varying)
    with closing(baseline), feedline.load(spec) as loader:
        ours = epochs(loader)
        forms = form(next(ours), varying), theirs
        assert forms[0] == forms[1], f"Feedline gives {forms[0]}, but the baseline {forms[1]}"
        turns = [partial(rate, each, count, settings.seconds(seconds)) for each in (ours, baseline)]
        # Kernels load, and pages are mapped, in a turn that does not count.
        for each in ours, baseline:
            rate(each, count, settings.seconds(seconds / 2))
        return in_turns(*turns, settings.pairs)
