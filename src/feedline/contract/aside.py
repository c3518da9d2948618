"""A source that is only looked up in. No reference points to it, so it is in no mix or lane."""

from __future__ import annotations

from typing import Any, cast

from feedline.contract.source import Source
from feedline.contract.stage import Context


class _Aside:
    """The graph's context, in which one source is the only one."""

    lanes = 1

    def __init__(self, source: Source) -> None:
        self._context, self.sources = source.context, [source]

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_context"), name)


def set_aside(source: Source) -> Source:
    """Take the source that was built last out of the plan. The graph still opens and closes it."""
    source.context.sources.remove(source)
    source.context = cast(Context, _Aside(source))
    source.id, source.source_ids, source.planned = 0, [0], False
    return source
