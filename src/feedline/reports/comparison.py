"""Compare a plan with an earlier one."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic

from feedline.errors import FeedlineError
from feedline.reports import tables
from feedline.reports.figures import FORMAT, VERSION, Figures

Change = dict[str, Any]

_HOW = "Write one with: feedline plan SPEC --format json > FILE"
_SHOW: dict[str, Callable[[Any], str]] = {
    "padding": tables.percent,
    "share": tables.percent,
    "passes": tables.times,
    "runs_out": tables.step,
    "output": str,
    "share_of": str,
}


class _Amount(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(defer_build=True)

    samples: int
    tokens: int | None


class _Source(_Amount):
    share: pydantic.FiniteFloat
    passes: pydantic.FiniteFloat | None
    runs_out: int | None


class _Compared(_Amount):
    """The figures that are compared."""

    output: str
    world_size: int
    epoch: int
    first_step: int
    steps: int
    batches: int
    padding: pydantic.FiniteFloat | None
    dropped: _Amount
    share_of: str
    sources: dict[str, _Source]


def read_plan(path: Path) -> Figures:
    try:
        old = json.loads(path.read_bytes())
    except OSError as error:
        raise FeedlineError(f"cannot read {path}: {error.strerror}. {_HOW}") from None
    except (ValueError, RecursionError) as error:
        raise FeedlineError(f"{path} is not JSON: {error}. {_HOW}") from None
    if not isinstance(old, dict) or old.get("format") != FORMAT:
        raise FeedlineError(f"{path} is not a plan. {_HOW}")
    if old.get("version") != VERSION:
        raise FeedlineError(
            f"{path} is a plan of version {old.get('version')}, but this Feedline reads version "
            f"{VERSION}. {_HOW}"
        )
    try:
        return _Compared.model_validate(old).model_dump()
    except pydantic.ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise FeedlineError(f'{path} is damaged: "{where}" is missing or wrong. {_HOW}') from None


def changes(old: Figures, new: Figures) -> list[Change]:
    """List the figures that differ. A source on one side only is None on the other."""
    return _changes([], old, _Compared.model_validate(new).model_dump())


def _changes(path: list[str], old: Any, new: Any) -> list[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = {**new, **old}
        return [each for key in keys for each in _changes([*path, key], old.get(key), new.get(key))]
    return [] if old == new else [{"path": path, "old": old, "new": new}]


def rows(found: list[Change]) -> tables.Rows:
    return [["figure", "old", "new", "change"], *(_row(**each) for each in found)]


def _row(path: list[str], old: Any, new: Any) -> list[str]:
    name = ".".join(path)
    if isinstance(old or new, dict):
        sides = [f"share {tables.percent(each['share'])}" if each else "-" for each in (old, new)]
        return [name, *sides, "removed" if old else "added"]
    show, change = _SHOW.get(path[-1], tables.count), ""
    if isinstance(old, int | float) and isinstance(new, int | float):
        amount: Callable[[Any], str] = tables.count if show is tables.step else show
        change = "+-"[new < old] + amount(abs(new - old))
    return [name, show(old), show(new), change]
