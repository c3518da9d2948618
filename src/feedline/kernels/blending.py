"""The blend's order: each turn goes to the input that is furthest behind its target."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.kernels.jit import Floats, Ints, inline, kernel


@inline
def _better(error: Any, at: Any, other: Any, other_at: Any) -> Any:
    wins = other > error
    return (other if wins else error), (other_at if wins else at)


@inline
def _error(base: Floats, weights: Floats, taken: Floats, since: Any, at: int) -> Any:
    # Unsigned, or Numba checks each index for counting from the end.
    i = np.uint64(at)
    return base[i] + weights[i] * since - taken[i]


@inline
def _of_four(b: Floats, w: Floats, t: Floats, since: Any, i: int) -> Any:
    """Compare as a tree, since a chain of comparisons leaves the processor waiting."""
    one, at = _better(_error(b, w, t, since, i), i, _error(b, w, t, since, i + 1), i + 1)
    two, to = _better(_error(b, w, t, since, i + 2), i + 2, _error(b, w, t, since, i + 3), i + 3)
    return _better(one, at, two, to)


@inline
def _furthest(base: Floats, weights: Floats, taken: Floats, since: Any, count: int) -> Any:
    """Return the greatest error and its input, the first of equals. It reads in fours."""
    error, at = _of_four(base, weights, taken, since, 0)
    for i in range(4, count, 4):
        other, other_at = _of_four(base, weights, taken, since, i)
        error, at = _better(error, at, other, other_at)
    return error, at


@inline
def _padded(values: Floats, filler: float) -> Floats:
    out = np.full(len(values) + 8, filler)
    for i in range(len(values)):
        out[i] = values[i]
    return out


@kernel("i8[::1](f8[::1], f8[::1], f8[::1], i8, i8, i8, i8)", allocates=True)
def even_turns(
    bases: Floats, shares: Floats, counts: Floats, given: int, start: int, run: int, turns: int
) -> Ints:
    """Return the inputs of the next turns, each of which gives `run` units. Adds to `counts`.

    An input's target is its base plus its share of each unit `given` since `start`.
    """
    inputs, out = len(shares), np.empty(turns, np.int64)
    base, weights, taken = _padded(bases, -np.inf), _padded(shares, 0.0), _padded(counts, 0.0)
    turn = 0
    while inputs <= 8 and turn < turns:
        since = np.float64(max(given + turn * run, 1) - start)
        error, best = _of_four(base, weights, taken, since, 0)
        other, at = _of_four(base, weights, taken, since, 4)
        error, best = _better(error, best, other, at)
        out[turn] = best
        taken[np.uint64(best)] += run
        turn += 1

    # Only inputs that can reach a floor within a block of turns are looked at. A winner at or above
    # the floor has beaten all the others too, so the order is exactly that of the plain loop.
    block, floor = 8 if inputs <= 256 else 32, -np.inf
    ids, reach = np.zeros(inputs + 8, np.int64), np.empty(inputs)
    near_base, near_weights, near_taken = base.copy(), weights.copy(), taken.copy()
    while turn < turns:
        stop = min(turn + block, turns)
        horizon = np.float64(max(given + (stop - 1) * run, 1) - start)
        for i in range(inputs):
            reach[i] = base[i] + weights[i] * horizon - taken[i]
        near = 0
        for i in range(inputs):
            ids[np.uint64(near)] = i
            near += reach[i] >= floor
        for j in range(near):
            k = np.uint64(ids[j])
            near_base[j], near_weights[j], near_taken[j] = base[k], weights[k], taken[k]
        for j in range(near, near + 4):
            near_base[j] = -np.inf
        lowest, first = np.inf, turn
        while turn < stop:
            since = np.float64(max(given + turn * run, 1) - start)
            error, at = _furthest(near_base, near_weights, near_taken, since, near)
            best = ids[np.uint64(at)]
            if near and error >= floor:
                near_taken[np.uint64(at)] += run
            else:
                error, best = _furthest(base, weights, taken, since, inputs)
                stop = 0
            out[turn] = best
            taken[np.uint64(best)] += run
            lowest = min(lowest, error)
            turn += 1
        floor = lowest - run * (4.0 if turn - first > block // 2 else 12.0) / inputs
    for i in range(inputs):
        counts[i] = taken[i]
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
    given, start, end = clock[0], clock[1], clock[2]
    starved = -1
    while turn < len(out) and given < end:
        since = (given if given > 1 else 1.0) - start
        best, most = 0, -np.inf
        for i in range(len(taken)):
            error = targets[0, i] + (targets[1, i] + targets[2, i] * since / 2) * since - taken[i]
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
