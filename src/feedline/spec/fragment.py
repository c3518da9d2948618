"""Tell a whole spec from the other YAML files in a folder."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from feedline.errors import Diagnostic, KeyPath, SpecError
from feedline.spec import yaml_file
from feedline.spec.choices import Entry
from feedline.spec.config_tree import LEVELS, ConfigTree, config_file, entries, tree_of, yaml_files
from feedline.spec.document import Document
from feedline.spec.each import SLOT
from feedline.spec.memo import remembered
from feedline.spec.read import locate
from feedline.spec.resolving import Context
from feedline.spec.tree import Fault, Node, dotted, nest, split


def is_fragment(path: str | os.PathLike[str]) -> bool:
    """Whether a YAML file is a config group's fragment, or has nothing to do with Feedline.

    A broken file that looks like a spec is not a fragment, so that validation reports it.
    """
    file = _absolute(path)
    named = list(_naming(file))
    try:
        if any(entry.is_group for entry in named) or (top := _composed(file)) is None:
            return True
    except Fault as fault:
        return fault.code != "missing-file" and not _looks_like_spec(file)
    names = difflib.get_close_matches("stages", list(top.value), n=1, cutoff=0.8)
    if not names:
        return True
    stages = top.value[names[0]].plain()
    if not isinstance(stages, dict | list):
        return names != ["stages"] or bool(named)
    # GitLab's CI files and DVC's pipelines have stages too.
    bodies = list(stages.values() if isinstance(stages, dict) else stages)
    if bodies and not any(isinstance(body, dict) and "type" in body for body in bodies):
        return bool(named) or isinstance(stages, list) or file.stem == "dvc" or names != ["stages"]
    return bool(named) and not (isinstance(stages, dict) and _complete(stages))


def is_part(path: str | os.PathLike[str]) -> bool:
    """Whether a YAML file is written to be composed into others."""
    file = _absolute(path)
    with contextlib.suppress(OSError):
        if re.search(rb"(?m)^\W*#\s*@package\b", file.read_bytes()):
            return True
    return file.is_file() and is_named(file)


def holds_key(path: str | os.PathLike[str], key: str) -> bool:
    """Whether a YAML file is a whole config that has this key, or is too broken to tell."""
    file = _absolute(path)
    try:
        if is_named(file) or (top := _composed(file)) is None:
            return False
    except Fault:
        return _looks_like_spec(file)
    tree = tree_of(file, file.parent)
    node, rest = top.nearest(split(key))
    if rest or not tree.file.package or _names_a_primary(tree):
        return not rest
    stages, rest = node.nearest(("stages",))
    return not rest and isinstance(stages.value, dict) and _complete(stages.plain())


def is_whole(path: Path, key: str | None) -> bool:
    return holds_key(path, key) if key else not is_fragment(path)


def is_base(file: Path) -> bool:
    """Whether another file includes this one by name, rather than as a group's choice."""
    return any(not entry.is_group for entry in _naming(file))


def is_named(file: Path) -> bool:
    """Whether a nearby defaults list names a file, or its group."""
    return any(_naming(file))


def spec_keys(path: Path) -> list[str]:
    """Return the keys under which a whole config has a spec: "" for its top."""
    file = _absolute(path)
    with contextlib.suppress(Fault):
        if not is_named(file) and (top := _composed(file)):
            return list(_holding_stages(top, ()))
    return []


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.normpath(Path(path).absolute()))


def _composed(file: Path) -> Node | None:
    """Return what a file and its defaults give, or None if it is an overlay."""
    tree = tree_of(file, file.parent)
    return None if _is_overlay(tree) else tree.compose([], Context(file.parent), [])


def _holding_stages(node: Node, path: KeyPath) -> Iterator[str]:
    for key, child in node.items() if isinstance(node.value, dict) else ():
        bodies = child.value.values() if key == "stages" and isinstance(child.value, dict) else ()
        if any(body.step("type") for body in bodies):
            yield dotted(path)
        else:
            yield from _holding_stages(child, (*path, key))


def read_fragment(path: Path) -> Document:
    """Read a file by itself. Values that other files would complete are `missing-value`."""
    try:
        file = yaml_file.load(path, str(path))
    except Fault as fault:
        raise SpecError(fault.diagnostic()) from None
    tree = file.tree
    if (file.package or "").startswith("stages"):
        tree = nest(split(file.package or ""), tree, tree.at)
    found = [fault.diagnostic() for fault in file.faults]
    found += [Diagnostic("missing-value", "", path=path) for path in _pending(tree, ())]
    # With no stages beside them, these keys may well belong to another program.
    kept = ("stages", "runner", "expect") if tree.step("stages") else ()
    data = {key: node.plain() for key, node in tree.items() if key in kept}

    return Document(data, path.parent, path.parent, partial(locate, tree), tuple(found))


def _pending(node: Node, path: KeyPath) -> Iterator[KeyPath]:
    if isinstance(node.value, str) and (node.pending or SLOT.search(node.value)):
        yield path
    for key, child in node.items():
        yield from _pending(child, (*path, key))


def _is_overlay(tree: ConfigTree) -> bool:
    """Whether a file with a header brings in no spec, and so is to be added to one."""
    if not tree.file.package:
        return False
    brought = [entry for _, entry in tree.reached() if _builds_on(entry)]
    if brought:
        try:
            tree.configs([], [])
        except Fault as fault:
            # It overrides a group of the spec, or includes an overlay that does.
            named = (tree.find(each.name.lstrip("/")) for each in brought if not each.is_group)
            return fault.code == "unused-group" and all(map(_only_changes, named))
    return not brought


def _only_changes(file: Path | None) -> bool:
    if file is None:
        return False
    tree = tree_of(file, file.parent)
    return _is_overlay(tree) and not [*_holding_stages(tree.file.tree, ())]


def _names_a_primary(tree: ConfigTree) -> bool:
    names = (entry.name for _, entry in tree.reached() if _builds_on(entry) and not entry.is_group)
    return any("/" not in name.lstrip("./") for name in names)


def _builds_on(entry: Entry) -> bool:
    return not entry.override and (entry.is_group or entry.name.startswith(("/", "../")))


def _looks_like_spec(file: Path) -> bool:
    try:
        text = file.read_bytes().replace(b"\0", b"")
    except OSError:
        return True
    start = rb"(?m)^\W{0,3}"
    typed_stages = re.search(start + rb"stages\W?:", text) and re.search(rb"\btype\W?:", text)
    return bool(typed_stages or re.search(start + rb"defaults:\s*(#.*\s*)?[-\[]", text))


def _naming(file: Path) -> Iterator[Entry]:
    """The entries of nearby defaults lists that name this file, or its folder as a group."""
    for folder in file.parents[:LEVELS]:
        named = _named_in(folder)
        found = (*named.get(file, ()), *named.get(file.parent, ()))
        yield from (entry for other, entry in found if other != file)


@remembered
def _named_in(folder: Path) -> dict[Path | None, list[tuple[Path, Entry]]]:
    """The entries of a folder's files, by the file or the group's folder that each names."""
    named: dict[Path | None, list[tuple[Path, Entry]]] = {}
    for other in yaml_files(folder):
        with contextlib.suppress(Fault, OSError):
            if other.is_file() and b"defaults" in other.read_bytes():
                for entry in entries(yaml_file.load(other, str(other)).tree):
                    target = folder / entry.name.lstrip("/")
                    key = target if entry.is_group else config_file(target)
                    named.setdefault(key, []).append((other, entry))
    return named


def _complete(stages: dict[str, Any]) -> bool:
    """Whether a base that other files include also stands alone."""
    for body in stages.values():
        if not isinstance(body, dict) or "type" not in body or "???" in body.values():
            return False
        for key in ("input", "inputs", "weights"):
            wired = body.get(key, [])
            names = wired if isinstance(wired, list | dict) else [wired]
            if any(str(name) not in stages and not re.search("[$<]", str(name)) for name in names):
                return False
    return bool(stages)
