"""The overrides that lead to each run of a sweep, and to each choice in a tree."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from feedline.errors import SpecError
from feedline.spec.choices import Override, Unchosen, quoted
from feedline.spec.config_tree import ConfigTree, tree_of, walk
from feedline.spec.fragment import is_base, is_named, is_whole
from feedline.spec.launch import launch_folder
from feedline.spec.model import Spec
from feedline.spec.overrides import parse
from feedline.spec.source import Mark, Source
from feedline.spec.tree import Fault, split

MOST_RUNS = 10_000
_DEEPEST = 8

Choices = tuple[str, ...]


def sweeps(file: str, overrides: Sequence[str]) -> Iterator[tuple[Choices, Choices]]:
    """Yield the overrides of each run of a Hydra sweep, and those of them that were swept."""
    from feedline.spec.adapter.values import swept

    def options(group: str) -> list[str]:
        with suppress(Fault):
            return tree_of(file, launch_folder()).options(group)
        return []

    axes = []
    for text in overrides:
        try:
            axes.append([text] if text.startswith("hydra") else swept(text, options, MOST_RUNS))
            if math.prod(map(len, axes)) > MOST_RUNS:
                message = f"the sweep has over {MOST_RUNS:,} runs"
                raise Fault("too-large", message, "check a part of it")
        except Fault as fault:
            fault.at = Mark(Source(None, text))
            raise SpecError(fault.diagnostic()) from None
    for run in product(*axes):
        yield run, tuple(own for own, text in zip(run, overrides, strict=True) if own != text)


def all_choices(
    file: str, overrides: Sequence[str], key: str | None, tried: set[tuple[Path, str]]
) -> dict[Choices, bool]:
    """Return the defaults, each other choice of each group in turn, and each overlay.

    Each comes with whether it must be complete, which a file that others include need not be.
    A group that `overrides` name keeps its choice. `tried` holds the groups that other specs have
    gone through: an experiment that builds on one of them varies only the groups that it adds.
    """
    try:
        tree = tree_of(file, launch_folder())
    except Fault:
        return {(): True}
    search = _Search(tree, overrides)
    top, builds_on = tree.folders[0], "/" in tree.primary
    others = {group for folder, group in tried if folder == top}
    search.groups |= others if builds_on else set()
    search.follow([()])
    if not builds_on:
        tried.update((top, group) for group in search.groups)
        search.groups |= others
        overlays = list(search.overlays(key))
        search.groups.update(group for group, _ in overlays)
        search.follow([(f"+{group}={quoted(option)}",) for group, option in overlays])
    return dict.fromkeys(search.found, True) | dict.fromkeys(search.bases, False)


class _Search:
    def __init__(self, tree: ConfigTree, overrides: Sequence[str]) -> None:
        self.tree = tree
        self.given: list[Override] = []
        for text in overrides:
            with suppress(Fault):
                self.given += filter(tree.is_choice, [parse(text)])
        self.groups = {each.key for each in self.given}
        self.loaded: set[str] = set()
        self.found: list[Choices] = []
        self.bases: list[Choices] = []

    def follow(self, queue: list[Choices]) -> None:
        """Add these choices, and after each the choices of the groups that it brings in."""
        for start in queue:
            chosen, groups = self._composed(start)
            self.found.append(chosen)
            for group, current in groups.items():
                if group not in self.groups:
                    self.groups.add(group)
                    rest = [each for each in chosen if not each.startswith(f"{group}=")]
                    whole, bases = self._options(group)
                    queue += [(*rest, f"{group}={each}") for each in _others(whole, current)]
                    self.bases += [(*rest, f"{group}={quoted(e)}") for e in bases if e != current]

    def overlays(self, key: str | None) -> Iterator[tuple[str, str]]:
        """Yield the files of the groups that no defaults list has, if they bear on the spec."""
        listed = {group.partition("@")[0] for group in self.groups}
        homes = [(*(split(key) if key else ()), name) for name in Spec.model_fields]
        for top in self.tree.folders:
            for file in walk(top, _DEEPEST):
                group = file.parent.relative_to(top).as_posix()
                name, steps = f"{group}/{file.stem}", tuple(group.split("/"))
                if group in listed or steps[0] in (".", "hydra") or name in self.loaded:
                    continue
                with suppress(Fault):  # A broken file is tried, so that its fault is reported.
                    placed = any(steps[: len(home)] == home for home in homes)
                    if self.tree.package(name) is None and not placed:
                        continue
                if is_base(file):
                    self.bases.append((f"+{group}={quoted(file.stem)}",))
                elif not is_named(file) and not is_whole(file, key):
                    yield group, file.stem

    def _options(self, group: str) -> tuple[list[str], list[str]]:
        """Return the options that stand by themselves, and those that other files include."""
        folder = group.partition("@")[0]
        whole: list[str] = []
        bases: list[str] = []
        for each in (*self.tree.options(folder), *self._nested(folder)):
            if file := self.tree.find(f"{folder}/{each}"):
                (bases if is_base(file) else whole).append(each)
        return whole, bases

    def _nested(self, group: str) -> Iterator[str]:
        """Yield options such as `llama/7b`: files in subfolders that are like the group's own."""
        own = [self._keys(f"{group}/{each}") for each in self.tree.options(group)]
        for folder in (top / group for top in self.tree.folders):
            for file in walk(folder, _DEEPEST):
                option = file.relative_to(folder).with_suffix("").as_posix()
                if "/" in option and not is_named(file):
                    keys = self._keys(f"{group}/{option}")
                    if keys and (not own or any(keys & each for each in own)):
                        yield option

    def _keys(self, name: str) -> set[str]:
        """Return a file's keys, unless it has a header or a fault: then it is an overlay."""
        with suppress(Fault):
            if self.tree.package(name) is None:
                return set(self.tree.load(name).tree.value)
        return set()

    def _composed(self, chosen: Choices) -> tuple[Choices, dict[str, str | list[str] | None]]:
        """Give each group at `???` its first option. Return the choices of all groups too."""
        try:
            configs, groups = self.tree.configs([*self.given, *map(parse, chosen)], [])
        except Unchosen as fault:
            whole, _ = self._options(fault.group)
            first = [f"{fault.group}={quoted(each)}" for each in whole[:1]]
            return self._composed((*chosen, *first)) if {*first} - {*chosen} else (chosen, {})
        except Fault:
            return chosen, {}
        self.loaded.update(name for name, _ in configs)
        return chosen, groups


def _others(options: list[str], current: str | list[str] | None) -> list[str]:
    if isinstance(current, list):
        lists = ([*current, each] for each in options if each not in current)
        return [f"[{','.join(map(quoted, each))}]" for each in lists]
    return [quoted(each) for each in options if each != current]
