"""For a stage that keeps some items: look far enough that a run of dropped ones costs few calls."""

from __future__ import annotations

from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.data.offsets import Ints, Mask
from feedline.plan.step import Step


def candidates_ahead(stage: Stage, step: Step, count: int) -> Chunk:
    """Peek at `count` items or more. Where that costs, only as many as were just dropped."""
    cheap = not stage.stream.costly and not stage.stream.unsized
    reach = 4096 if cheap else min(_missed(step)[0], step.epoch.chunk)
    return step.input.peek(max(count, reach and min(step.input.ready(), reach)))


def take_kept(step: Step, keep: Mask, count: int) -> tuple[Ints, int]:
    """Move on past up to `count` kept items. Return their places, and how many items that used."""
    kept, missed = keep.nonzero()[0][:count], _missed(step)
    used = step.input.skip(int(kept[-1]) + 1 if len(kept) else len(keep))
    missed[0] = 0 if len(kept) else missed[0] + used
    return kept, used


def _missed(step: Step) -> list[int]:
    found: list[int] = step.epoch.scratch.setdefault((step.name, "missed"), [0])
    return found
