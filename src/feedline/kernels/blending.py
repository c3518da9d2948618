"""The blend's order: each turn goes to the input that is furthest behind its target."""

from __future__ import annotations

import numpy as np

from feedline.kernels.jit import Floats, Ints, inline, kernel

# Up to this many inputs, looking at all of them for each turn is fastest.
_FEW = 12


@inline
def _furthest(base: Floats, weights: Floats, taken: Floats, since: float, count: int) -> int:
    best, most = 0, base[0] + weights[0] * since - taken[0]
    for i in range(1, count):
        error = base[i] + weights[i] * since - taken[i]
        if error > most:
            best, most = i, error
    return best


@kernel("i8[::1](f8[::1], f8[::1], f8[::1], i8, i8, i8, i8)")
def even_turns(
    base: Floats, weights: Floats, taken: Floats, given: int, start: int, run: int, turns: int
) -> Ints:
    """Return the inputs of the next turns, each of which gives `run` units. Adds to `taken`.

    An input's target is its `base` plus its weight for each unit `given` since `start`.
    """
    inputs, out = len(weights), np.empty(turns, np.int64)
    if inputs <= _FEW:
        for turn in range(turns):
            best = _furthest(base, weights, taken, max(given + turn * run, 1) - start, inputs)
            out[turn] = best
            taken[best] += run
        return out

    # Only inputs that can reach a floor within a block of turns are looked at. A winner at or above
    # the floor has beaten all the others too, so the order is exactly that of the plain loop.
    block = 16 if inputs <= 256 else 48
    ids, reach = np.empty(inputs, np.int64), np.empty(inputs)
    near_base, near_weights, near_taken = np.empty(inputs), np.empty(inputs), np.empty(inputs)
    turn, floor = 0, -np.inf
    while turn < turns:
        stop = min(turn + block, turns)
        horizon = np.float64(max(given + (stop - 1) * run, 1) - start)
        for i in range(inputs):
            reach[i] = base[i] + weights[i] * horizon - taken[i]
        near = 0
        for i in range(inputs):
            if reach[i] >= floor:
                ids[near] = i
                near_base[near], near_weights[near], near_taken[near] = (
                    base[i],
                    weights[i],
                    taken[i],
                )
                near += 1
        lowest, first = np.inf, turn
        while turn < stop:
            since = np.float64(max(given + turn * run, 1) - start)
            at = _furthest(near_base, near_weights, near_taken, since, near)
            error = near_base[at] + near_weights[at] * since - near_taken[at]
            best = ids[at]
            if near and error >= floor:
                near_taken[at] += run
            else:
                best, stop = _furthest(base, weights, taken, since, inputs), 0
                error = base[best] + weights[best] * since - taken[best]
            out[turn] = best
            taken[best] += run
            lowest = min(lowest, error)
            turn += 1
        floor = lowest - run * (4.0 if turn - first > block // 2 else 16.0) / inputs
    return out


@kernel("UniTuple(i8, 2)(f8[:, ::1], f8[::1], f8[::1], i8[:, ::1], f8[::1], i8[::1], i8)")
def uneven_turns(
    targets: Floats, taken: Floats, clock: Floats, queues: Ints, amounts: Floats, out: Ints,
    turn: int,
) -> tuple[int, int]:  # fmt: skip
    """Fill `out` from `turn` on, where turns differ in size or weights change as they go.

    `targets` has lines of bases, weights and slopes; `clock` holds the units given, the start of
    these targets and their end. A line of `queues` bounds an input's next turns in `amounts`.
    Return the turns filled, and the input whose queue is empty though its turn has come, or -1.
    """
    base, weights, slopes = targets[0], targets[1], targets[2]
    given, start, end = clock[0], clock[1], clock[2]
    starved = -1
    while turn < len(out) and given < end:
        since = max(given, 1.0) - start
        best, most = 0, -np.inf
        for i in range(len(taken)):
            error = base[i] + (weights[i] + slopes[i] * since / 2) * since - taken[i]
            if error > most:
                best, most = i, error
        out[turn] = best
        if queues[best, 0] == queues[best, 1]:
            starved = best
            break
        amount = amounts[queues[best, 0]]
        queues[best, 0] += 1
        taken[best] += amount
        given += amount
        turn += 1
    clock[0] = given
    return turn, starved
