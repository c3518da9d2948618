"""The exact order of a blend alone, against a compiled loop over all inputs for each item."""

from functools import partial
from itertools import count

import numba
import numpy as np
from timing import in_turns, rate, row

from feedline.kernels.blending import even_turns

TARGETS = {8: 1, 128: 3, 1024: 10}
TURNS = 16_384


def weights(inputs):
    drawn = np.random.default_rng(inputs).random(inputs)
    return drawn / drawn.sum()


@numba.njit(nogil=True)
def plain_turns(shares, taken, given, turns):
    out = np.empty(turns, np.int64)
    for turn in range(turns):
        since = float(max(given + turn, 1))
        best, most = 0, shares[0] * since - taken[0]
        for at in range(1, len(shares)):
            error = shares[at] * since - taken[at]
            if error > most:
                best, most = at, error
        out[turn] = best
        taken[best] += 1
    return out


def order(inputs):
    shares, base, taken = weights(inputs), np.zeros(inputs), np.zeros(inputs)
    return (even_turns(base, shares, taken, given, 0, 1, TURNS) for given in count(0, TURNS))


def baseline(inputs):
    shares, taken = weights(inputs), np.zeros(inputs)
    return (plain_turns(shares, taken, given, TURNS) for given in count(0, TURNS))


def measure(settings):
    for inputs, least in TARGETS.items():
        loops, calls = (order(inputs), baseline(inputs)), settings.steps(32)
        same = all(np.array_equal(*map(next, loops)) for _ in range(calls))
        assert same, f"over {inputs} inputs, the order differs from that of the plain loop"
        turns = (partial(rate, each, len, settings.seconds(0.15)) for each in loops)
        found = in_turns(*turns, settings.pairs)
        checks = [(f"the first {calls * TURNS:,} items are in the same order", same)]
        yield row(f"blend {inputs}", "items/s", "plain loop", found, least=least, checks=checks)
