"""Stage types by name. Each is imported only when a spec names it."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

from feedline.contract.stage import Stage, StageConfig

S = TypeVar("S", bound=type[Stage])

_KINDS = ("sources", "mixers", "blenders", "permuters", "bucketizers", "transforms", "loaders")
_registered: dict[str, type[Stage]] = {}


def register(name: str) -> Callable[[S], S]:
    """Make a stage class available to specs as `type: NAME`."""

    def decorate(stage: S) -> S:
        if not (isinstance(stage, type) and issubclass(stage, Stage)):
            raise TypeError(f"{stage!r} must be a subclass of feedline.Stage to be registered")
        if not issubclass(stage.Config, StageConfig):
            raise TypeError(f"{stage.__name__}.Config must extend its base class's Config")
        owner = _registered[name].__module__ if name in _registered else _built_in().get(name)
        if owner not in (None, stage.__module__):
            raise ValueError(f'the stage type "{name}" is already taken, by {owner}')
        stage.type_name = name
        _registered[name] = stage
        return stage

    return decorate


def names() -> list[str]:
    """List every stage type, without importing any."""
    found = dict.fromkeys([*_built_in(), *_installed(), *_registered])
    return [name for name in found if not name.startswith("_")]


def lookup(name: str) -> type[Stage] | None:
    """Return the class of a stage type, or None. Whatever a broken plugin raises comes through."""
    if name not in _registered:
        if name in _built_in():
            importlib.import_module(_built_in()[name])
        elif name in _installed():
            loaded = _installed()[name].load()
            if name not in _registered:
                register(name)(loaded)
    return _registered.get(name)


@cache
def _built_in() -> dict[str, str]:
    """A built-in stage's file is named after it; files that start with _ are shared parts."""
    found = {}
    for kind in _KINDS:
        package = importlib.import_module(f"feedline.stages.{kind}")
        for module in pkgutil.iter_modules(package.__path__):
            if not module.name.startswith("_"):
                found[module.name] = f"{package.__name__}.{module.name}"
    return found


@cache
def _installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="feedline.stages")}
