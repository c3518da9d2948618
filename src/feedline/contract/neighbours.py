"""What a stage can know of the others in its output, even before the later ones are built."""

from __future__ import annotations

from collections.abc import Iterator

from feedline.contract.order import feeding
from feedline.contract.stage import Consumer, Stage


def later(stage: Stage) -> Iterator[Consumer]:
    """Yield the stages that this one feeds, from the next to the output."""
    name = stage.name
    while consumer := stage.context.consumers.get(name):
        yield consumer
        name = consumer.name


def makes_labels(stage: Stage) -> bool:
    """Whether a `collate` stage makes labels for items that pass through this one."""
    around: list[Stage | Consumer] = [*later(stage), *feeding(stage)]
    return any(
        each.type_name == "collate" and getattr(each.config, "labels", None) for each in around
    )
