"""Stage types and export formats by name. Each is imported only when it is named."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Generic, TypeVar

from feedline.contract.stage import Stage, StageConfig
from feedline.contract.writer import Writer
from feedline.errors import Diagnostic, KeyPath
from feedline.util import imports

T = TypeVar("T", Stage, Writer)
C = TypeVar("C", bound=type[Stage] | type[Writer])

_KINDS = ("sources", "mixers", "blenders", "permuters", "bucketizers", "transforms", "loaders")
# The names of the first release. Never add to these: a plugin may have had any other name first.
_TAKEN_TYPES = """
arrays arrow batch blend bucketize cache collate concat csv decode filter group_batch image_folder
jsonl kaldi map mds megatron pack parquet pickle_batches python random_mix rename repeat
round_robin shuffle stratify take tensor_shards text to_device tokenize tokens webdataset
"""
_TAKEN_FORMATS = "megatron paddle parquet tensor_shards webdataset"


class Registry(Generic[T]):
    def __init__(self, noun: str, group: str, packages: Sequence[str], taken: str) -> None:
        self._noun, self._group, self._packages = noun, group, packages
        self._taken = taken.split()
        self._own: dict[str, type[T]] = {}
        self._plugins: dict[str, dict[str, type[T]]] = {}
        """By name, then by module: each spec's folder may have its own module of one name."""

    def add(self, name: str, found: type[T]) -> None:
        module = found.__module__
        if module == self.built_in.get(name):
            self._own[name] = found
        else:
            owners = [self.built_in[name]] if name in self._taken else self._plugins.get(name, ())
            for owner in map(imports.written, owners):
                if owner != imports.written(module):
                    raise ValueError(f'the {self._noun} "{name}" is already taken, by {owner}')
            self._plugins.setdefault(name, {})[module] = found
        found.type_name = name

    def names(self) -> list[str]:
        """List every name, without importing any."""
        found = dict.fromkeys([*self.built_in, *self._installed, *self._plugins])
        return [name for name in found if not name.startswith("_")]

    def lookup(self, name: str, folders: Sequence[Path] = ()) -> type[T] | None:
        """Return the class for a spec with these folders. What a plugin raises comes through."""
        if name in self._installed and name not in (*self._plugins, *self._taken):
            loaded = self._installed[name].load()
            if name not in self._plugins:
                register(name)(loaded)
        if plugins := self._plugins.get(name):
            *others, last = plugins
            meant = imports.located(imports.written(last), folders) if others else last
            return plugins.get(meant, plugins[last])
        if name in self.built_in:
            importlib.import_module(self.built_in[name])
        return self._own.get(name)

    def shadowing(self, found: type[T], at: KeyPath) -> list[Diagnostic]:
        """Warn if a plugin is used in place of a newer built-in of its name."""
        name, module = found.type_name, imports.written(found.__module__)
        if self.built_in.get(name, module) == module:
            return []
        message = f'the {self._noun} "{name}" comes from the plugin {module}, not from Feedline'
        help = f'Feedline now has its own "{name}". To use that, give the plugin\'s another name'
        return [Diagnostic("shadowed-type", message, help, at, severity="warning")]

    @cached_property
    def built_in(self) -> dict[str, str]:
        """A built-in's file is named after it; files that start with _ are shared parts."""
        return {
            module.name: f"{package}.{module.name}"
            for package in self._packages
            for module in pkgutil.iter_modules(importlib.import_module(package).__path__)
            if not module.name.startswith("_")
        }

    @cached_property
    def _installed(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=self._group)}


stages: Registry[Stage] = Registry(
    "stage type", "feedline.stages", [f"feedline.stages.{kind}" for kind in _KINDS], _TAKEN_TYPES
)
writers: Registry[Writer] = Registry(
    "export format", "feedline.writers", ["feedline.export.writers"], _TAKEN_FORMATS
)
names, lookup = stages.names, stages.lookup


def register(name: str) -> Callable[[C], C]:
    """Make a stage available to specs as `type: NAME`, or a writer as `export --format NAME`."""

    def decorate(stage: C) -> C:
        if isinstance(stage, type) and issubclass(stage, Writer):
            if isinstance(stage.keeps, str):
                raise TypeError(f"{stage.__name__}.keeps must be a tuple: ({stage.keeps!r},)")
            if not stage.rows_per_file >= 1:
                raise ValueError(f"{stage.__name__}.rows_per_file must be at least 1")
            writers.add(name, stage)
        elif not (isinstance(stage, type) and issubclass(stage, Stage)):
            bases = "feedline.Stage or feedline.Writer"
            raise TypeError(f"{stage!r} must be a subclass of {bases} to be registered")
        elif not issubclass(stage.Config, StageConfig):
            raise TypeError(f"{stage.__name__}.Config must extend its base class's Config")
        else:
            stages.add(name, stage)
        return stage

    return decorate
