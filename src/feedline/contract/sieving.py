"""For a stage that keeps some items: look far enough that a run of dropped ones costs few calls."""

from __future__ import annotations

from collections.abc import Callable

from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.data.offsets import Mask
from feedline.plan.step import Step


def sieve(
    stage: Stage, step: Step, count: int, test: Callable[[Chunk], tuple[Mask, Mask]], reason: str
) -> Chunk | None:
    """Plan up to `count` items that pass. `test` marks those, and the ones that are bad."""
    missed = step.epoch.scratch.setdefault((step.name, "missed"), [0])
    reach = step.ahead if step.epoch.slow else 4096
    # Where looking runs code, only as far again as the run that was just dropped.
    reach = min(missed[0], reach) if stage.stream.computes else reach
    if not len(ahead := step.input.peek(max(count, reach and min(step.input.ready(), reach)))):
        step.input.finish()
        return None
    kept = take_kept(step, ahead, *test(ahead), count, reason)
    missed[0] = 0 if len(kept) else missed[0] + len(ahead)
    return kept


def take_kept(step: Step, ahead: Chunk, keep: Mask, bad: Mask, count: int, reason: str) -> Chunk:
    """Move on past up to `count` kept items, and count the others among them as dropped."""
    kept = keep.nonzero()[0][:count]
    used = step.input.skip(int(kept[-1]) + 1 if len(kept) else len(ahead))
    step.drop(reason, ahead.take((~(keep | bad))[:used].nonzero()[0]))
    step.drop("bad", ahead.take(bad[:used].nonzero()[0]), 0)
    return ahead if len(kept) == len(ahead) else ahead.take(kept)
