"""Hydra's expansion of defaults lists, run on files that Feedline has read.

`hydra.compose` needs the global Hydra, and would read the files with OmegaConf's typing and no
positions. The algorithm beneath it needs only a repository, which is given here.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hydra import version
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.default_element import ConfigDefault, DefaultsTreeNode, GroupDefault, InputDefault
from hydra.core.override_parser import types
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from feedline.errors import suggest
from feedline.spec.choices import Entry, Override, Unchosen
from feedline.spec.source import Mark
from feedline.spec.tree import Fault, TooBig

_MAX_LOADS = 2000
_MAX_FAULTS = 20
_LOCK = threading.Lock()
_KINDS = {"": "CHANGE", "+": "ADD", "++": "FORCE_ADD", "~": "DEL"}


def expand(
    tree: Any, choices: list[Override], faults: list[Fault]
) -> tuple[list[tuple[str, str]], dict[str, Any]]:
    """Return each config's name and package, in merging order, and every group's choice.

    If files are missing or broken, the last such fault is raised and the rest join `faults`.
    """
    repository = _Repository(tree)
    fatal: list[Fault] = []
    while True:
        skipped = len(repository.skipped)
        try:
            found = _expand(repository, choices)
            break
        except Fault as fault:
            # A skipped file may have listed the group that now seems unused.
            if not (fatal and fault.code == "unused-group"):
                fatal.append(fault)
            if len(repository.skipped) == skipped or len(fatal) >= _MAX_FAULTS:
                break
    if fatal:
        faults += fatal[:-1]
        raise fatal[-1]
    configs = [(str(item.config_path), item.package or "") for item in found.defaults]
    with _LOCK, _version_kept():
        lists = dict(_lists(tree, found.defaults_tree, found.overrides.override_choices))
    return configs, {**found.overrides.known_choices, **lists}


def _lists(tree: Any, node: Any, overridden: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Hydra keeps no record of a group from which several files are chosen."""
    for entry in tree.entries(node.node.get_config_path()):
        if entry.is_group and not entry.override:
            default = _default(entry)
            default.update_parent(node.node.get_group_path(), node.node.get_final_package())
            key = default.get_override_key()
            if isinstance(options := overridden.get(key, entry.options), list):
                yield key, options
    for child in node.children or ():
        if isinstance(child, DefaultsTreeNode):
            yield from _lists(tree, child, overridden)


def _expand(repository: Any, choices: list[Override]) -> DefaultsList:
    repository.loads.clear()
    overrides = [_override(choice) for choice in choices]
    try:
        with _LOCK, _version_kept():
            return create_defaults_list(
                repository, repository.tree.primary, overrides, False, False
            )
    except RecursionError:
        raise repository.cycle() from None
    except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
        raise repository.explain(error, choices) from None


@contextlib.contextmanager
def _version_kept() -> Iterator[None]:
    """Hydra sets an unset version base the first time that it looks at it."""
    holder = version.VersionBase.instance()
    before = holder.version_base
    try:
        yield
    finally:
        if holder.version_base is getattr(version, "__compat_version__", None):
            holder.version_base = before


def _override(choice: Override) -> types.Override:
    group, at, package = choice.key.partition("@")
    options = choice.options()
    return types.Override(
        type=types.OverrideType[_KINDS["~" if options is None else choice.sign]],
        key_or_group=group,
        value_type=types.ValueType.ELEMENT,
        _value=options,
        package=package if at else None,
        input_line=choice.at.source.text,
    )


def _default(entry: Entry) -> InputDefault:
    if not entry.is_group:
        return ConfigDefault(path=entry.name, package=entry.package)
    return GroupDefault(
        group=entry.name,
        value=entry.options,
        package=entry.package,
        optional=entry.optional,
        override=entry.override,
    )


class _Repository:
    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.loads: Counter[str] = Counter()
        self.skipped: set[str] = set()
        """Missing or broken configs, read as empty in order to find the faults beyond them."""
        self.empty = OmegaConf.create()

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path in self.skipped:
            return ConfigResult("feedline", config_path, self.empty, {"package": None}, [])
        if not self.config_exists(config_path):
            return None
        try:
            defaults = [_default(entry) for entry in self.tree.entries(config_path)]
        except Fault:
            self.skipped.add(config_path)
            raise
        self.loads[config_path] += 1
        if self.loads.total() > _MAX_LOADS:
            message = "the defaults lists bring in too many files"
            help = "look for files that include each other, or one file many times"
            raise TooBig("too-large", message, help, self.written(config_path, []))
        if not any(default.is_self() for default in defaults):
            # Hydra's own default, without its warning.
            defaults.append(ConfigDefault(path="_self_"))
        header = {"package": self.tree.package(config_path)}
        return ConfigResult("feedline", config_path, self.empty, header, defaults)

    def config_exists(self, config_path: str) -> bool:
        return self.tree.find(config_path) is not None

    def group_exists(self, config_path: str) -> bool:
        return True  # Only the overrides of groups are handed to Hydra.

    def get_group_options(self, group_name: str, results_filter: Any = None) -> list[str]:
        return list(self.tree.options(group_name))

    def get_sources(self) -> list[Any]:
        return []

    def written(self, name: str, choices: list[Override], again: bool = False) -> Mark | None:
        """Where a config or a group was asked for, or with `again`, for the last time."""
        name = name.partition("@")[0].strip("/")
        asked: list[tuple[str, str | list[str] | None, Mark | None]]
        asked = [(c.key.partition("@")[0], c.options(), c.at) for c in reversed(choices)]
        entries = [(config, e) for config in self.loads for e in self.tree.entries(config)]
        entries = entries[::-1] if again else sorted(entries, key=lambda each: not each[1].override)
        for config, entry in entries:
            target = posixpath.join(posixpath.dirname(config), entry.name).lstrip("/")
            asked.append((target, entry.options, entry.at))
        for target, options, at in asked:
            names = options if isinstance(options, list) else [options]
            if name == target or name in [f"{target}/{option}" for option in names]:
                return at
        near = (at for target, _, at in asked if target == posixpath.dirname(name))
        return next(near, self.tree.defaults_at(self.tree.primary))

    def cycle(self) -> Fault:
        ring = [name for name, count in self.loads.items() if count > 8] or [self.tree.primary]
        message = "defaults lists include each other in a cycle: " + " -> ".join([*ring, ring[0]])
        help = "remove one of these entries"
        return Fault("defaults-cycle", message, help, self.written(ring[0], []))

    def explain(self, error: Exception, choices: list[Override]) -> Fault:
        text = " ".join(str(error).split())
        if isinstance(error, MissingConfigException):
            name = str(error.missing_cfg_file)
            self.skipped.add(name)
            group, option = posixpath.split(name)
            help = suggest(option, self.tree.options(group), "Options")
            if not self.tree.options(group):
                help = suggest(group, self.tree.groups(), "Groups")
                help += ". A name starts at this file's folder, or with / at the top of the tree"
            message = f'there is no config "{name}"'
            return Fault("missing-config", message, help, self.written(name, choices))
        if found := re.search(r"You must specify '(.*?)'", text):
            options = ", ".join(self.tree.options(found[1].partition("@")[0]))
            message = f'the group "{found[1]}" needs a choice'
            help = f"pass the override {found[1]}=OPTION. Options: {options}"
            at = self.written(found[1], [])
            return Unchosen("missing-choice", message, help, at, group=found[1])
        if found := re.search(r"Could not (?:override|delete) '([^'=]*)", text):
            message = f'no defaults list has the group "{found[1]}"'
            at = self.written(found[1], choices)
            if other := re.search(r"Did you mean to override (.*?)\?", text):
                help = f"did you mean {other[1]}?"
            elif "Could not delete" in text:
                help = "only a choice that is in a defaults list can be deleted"
            elif at is None or at.source.file is None:
                help = f"to add it, write +{found[1]}=OPTION"
            else:
                group, option = posixpath.split(self.tree.primary)
                help = 'list the spec that it changes first, as in "- /train"'
                help += f", or name that spec and pass +{group}={option}" if group else ""
            return Fault("unused-group", message, help, at)
        found = re.search(r"Multiple values for (\S+)\.|(\S+) appears more|In '?([^\s:']+)", text)
        name = found[found.lastindex or 0] if found else ""
        in_file = found and found[3]
        at = self.tree.defaults_at(name) if in_file else self.written(name, choices, again=True)
        at = choices[-1].at if choices and "force-add" in text else at
        help = 'each group is listed once; change its choice with GROUP=X or "- override GROUP: X"'
        return Fault("bad-defaults", text or "the defaults list is not valid", help, at)
