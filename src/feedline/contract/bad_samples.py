"""The one policy for bad samples: find them, say where they are, then stop or count them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from feedline.contract.sieving import take_kept
from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Mask
from feedline.errors import DataError
from feedline.plan.step import Step
from feedline.spec.model import RunnerOptions

Answer = TypeVar("Answer")


def where(stage: Stage, chunk: Chunk, at: int = 0) -> str:
    """Name the source, file and row of one of a chunk's references."""
    return str(stage.context.sources[chunk.source[at]].at(int(chunk.row[at])))


def blamed(stage: Stage, chunk: Chunk, error: DataError, at: int = 0) -> DataError:
    """Return an error as that of one of a chunk's references."""
    return error.at(where(stage, chunk, at), stage.context.sources[chunk.source[at]].name)


def check_allowed(error: DataError, count: int, runner: RunnerOptions) -> None:
    """Raise the error of the last of `count` bad samples, unless that many may be left out."""
    if runner.on_error == "raise":
        raise error from error.__cause__
    if count > runner.max_errors:
        limit = f"That is more bad samples than runner.max_errors ({runner.max_errors})."
        raise error.reworded(f"{error}\n  {limit}") from error.__cause__


def skip(error: DataError, seen: set[str], runner: RunnerOptions, outcome: str) -> None:
    """Count and log a bad sample once, however many rows or epochs it spoils; or raise."""
    if error.where not in seen:
        check_allowed(error, len(seen) + 1, runner)
        seen.add(error.where)
        logging.getLogger("feedline").warning("%s: %s", outcome, error)


def skip_or_raise(stage: Stage, item: Chunk, error: DataError) -> None:
    """Deal with a sample found bad while planning. If this returns, drop it as "bad"."""
    error = blamed(stage, item, error)
    # Other ranks may not meet it, and their plans must stay the same.
    if error.transient:
        raise error from error.__cause__
    skip(error, stage.context.skipped, stage.context.runner, "dropped")


def bisected(
    ask: Callable[[Chunk], Answer], chunk: Chunk, first: int = 0
) -> Iterator[tuple[int, Chunk, Answer | DataError]]:
    """Yield runs of items with their place and their answer, and each bad item with its error."""
    found: Answer | DataError
    try:
        found = ask(chunk)
    except DataError as error:
        found = error
    if isinstance(found, DataError) and len(chunk) > 1:
        half = len(chunk) // 2
        yield from bisected(ask, chunk[:half], first)
        yield from bisected(ask, chunk[half:], first + half)
    else:
        yield first, chunk, found


def sifted(stage: Stage, chunk: Chunk, ask: Callable[[Chunk], Array]) -> tuple[Array, Mask]:
    """Return `ask`'s answer for each item, and mark the bad items, whose answers are 0.

    Unless bad samples are skipped, it raises for the first. Drop them as "bad".
    """
    bad, answers = np.zeros(len(chunk), bool), []
    for at, item, found in bisected(ask, chunk) if len(chunk) else ():
        if isinstance(found, DataError):
            skip_or_raise(stage, item, found)
            bad[at] = True
        else:
            answers.append(found)
    if len(answers) == 1 and not bad.any():
        return answers[0], bad
    sound = np.concatenate(answers or [ask(Chunk.empty())])
    filled = np.zeros((len(chunk), *sound.shape[1:]), sound.dtype)
    filled[~bad] = sound
    return filled, bad


def plan_sound(
    stage: Stage, step: Step, count: int, faults: Callable[[Chunk], Mapping[int, DataError]]
) -> Chunk | None:
    """Pass on the input's items, apart from those that `faults` finds bad."""
    ahead = step.input.peek(count)
    if not len(ahead):
        return None
    bad = np.zeros(len(ahead), bool)
    for at, error in faults(ahead).items():
        skip_or_raise(stage, ahead[at : at + 1], error)
        bad[at] = True
    return take_kept(step, ahead, ~bad, bad, count, "bad")
