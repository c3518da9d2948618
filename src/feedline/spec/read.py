"""Turn a path, a dict or a `DictConfig`, with overrides, into a `Document`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from feedline.errors import KeyPath, Location, SpecError
from feedline.spec import yaml_file
from feedline.spec.choices import Override
from feedline.spec.config_tree import tree_of
from feedline.spec.document import Document
from feedline.spec.each import Sets
from feedline.spec.interpolate import Resolver
from feedline.spec.launch import launch_folder
from feedline.spec.near_misses import near_misses
from feedline.spec.overrides import Edit, parse
from feedline.spec.resolving import Context, sound
from feedline.spec.tree import Fault, Node, TooBig, build, dotted, split, too_deep

SpecLike = str | os.PathLike[str] | Mapping[Any, Any]
_SHARED = ("vars", "each")
_PLACES = {"path", "storage_options"}


class Piped(str):
    """The name of a composed config that is no file, with its content."""

    content = b""


def read(
    spec: SpecLike, overrides: Sequence[str] = (), *, key: str | None = None, offline: bool = False
) -> Document:
    """Compose, override and resolve a spec, without validating it.

    `key` picks a spec inside a larger config; overrides still start at the top of that config.
    With `offline`, an unset environment variable that only says where data lies is a warning.

    Faults that leave the rest readable are in the document's `diagnostics`. A value that can't be
    resolved keeps its text, and has a diagnostic with its path. Other faults raise `SpecError`.
    """
    if isinstance(overrides, str) or not all(isinstance(text, str) for text in overrides):
        raise TypeError('overrides must be a list of strings, such as ["seed=1"]')
    if not isinstance(spec, str | os.PathLike | Mapping):
        raise TypeError(f"a spec is a path, a dict or a DictConfig, not {type(spec).__name__}")
    faults: list[Fault] = []
    try:
        return _read(spec, overrides, split(key) if key else (), offline, faults)
    except Fault as fault:
        faults.append(fault)
    except RecursionError:
        faults.append(too_deep(None))
    raise SpecError(*(fault.diagnostic() for fault in faults))


def _read(
    spec: SpecLike, texts: Sequence[str], key: KeyPath, offline: bool, faults: list[Fault]
) -> Document:
    context = Context(launch_folder())
    overrides = _parse(texts, faults)
    base: KeyPath = ()
    folder = context.launch
    if isinstance(spec, Piped):
        file = yaml_file.parse(spec.content, str(spec))
        tree = file.tree
        faults += file.faults
    elif not isinstance(spec, Mapping):
        files = tree_of(spec, context.launch)
        choices = [override for override in overrides if files.is_choice(override)]
        overrides = [override for override in overrides if override not in choices]
        tree, folder = files.compose(choices, context, faults), files.path.parent
        # A spec under a key is part of a program's config, which Hydra composes.
        faults += files.misread(choices) if key else ()
    elif isinstance(spec, getattr(sys.modules.get("omegaconf"), "DictConfig", ())):
        from feedline.spec.adapter.interpolation import unpack

        unpacked: list[Fault] = []
        tree, base = unpack(spec, context, unpacked)
        faults[:] = [replace(fault, path=(*base, *fault.path)) for fault in faults] + unpacked
    else:
        tree = build(spec, None)

    where = (*base, *key)
    tree.hide_storage_options()
    if isinstance(tree.value, dict):
        tree = tree.holding({name: node for name, node in tree.items() if name != "hydra"})
    for override in overrides:
        try:
            resolver = Resolver(tree, context)
            edit = Edit(override, where, resolver.opened, partial(_written, resolver, where))
            tree = edit.apply(tree, base)
        except TooBig:
            raise
        except Fault as fault:
            faults.append(fault)

    top = _pick(resolver := Resolver(tree, context), where, key)
    templates: dict[str, str] = {}
    if "each" in top.value:
        # A boolean key is reported below, with its place in the set.
        faults[:] = [
            each
            for each in faults
            if _inside(each, where).path[:1] != ("each",)
            or each.code != "bad-key"
            or len(each.path) != len(where) + 3
        ]
        sets = Sets(top.value["each"])
        top, templates = sets.written_out(top), sets.templates
    top.hide_storage_options()
    found = [_inside(fault, where) for fault in faults] + _unresolved(top, offline)
    found += near_misses(tree, where, resolver.asked)
    data = {name: node.plain() for name, node in top.items() if name != "each"}
    if "defaults" in data:
        del data["defaults"]
        message = "a defaults list works only at the top of a file"
        help = "pass the file's path, or compose the config with Hydra first"
        at = top.value["defaults"].key_at
        found.append(Fault("bad-defaults", message, help, at, ("defaults",), True))
    diagnostics = tuple(fault.diagnostic() for fault in found)
    located, from_override = partial(locate, top), partial(_from_override, top)
    return Document(data, folder, context.launch, located, diagnostics, from_override, templates)


def _written(resolver: Resolver, where: KeyPath, mapping: Node) -> list[str]:
    try:
        return Sets(resolver.select((*where, "each"))).names(mapping)
    except Fault:
        return []


def _parse(texts: Sequence[str], faults: list[Fault]) -> list[Override]:
    overrides = []
    for text in texts:
        try:
            overrides.append(parse(text))
        except Fault as fault:
            faults.append(fault)
    # Hydra's own settings mean nothing here, but come along when a command line is passed on.
    return [override for override in overrides if not override.key.startswith(("hydra.", "hydra/"))]


def _pick(resolver: Resolver, where: KeyPath, key: KeyPath) -> Node:
    try:
        top = resolver.select(where)
    except Fault as fault:
        if fault.code == "unknown-reference" and fault.at is None:
            fault.code, fault.at = "missing-key", resolver.root.nearest(where)[0].at
        raise
    if not isinstance(sound(top).value, dict):
        message = f'"{dotted(key or where)}" is not a mapping, so it can\'t be a spec'
        raise Fault("not-a-mapping", message, 'name the key that holds "stages"', top.at)
    if not top.value and top.at:
        raise Fault("empty-spec", "the spec is empty", 'a spec starts with "stages:"', top.at)
    return top


def _inside(fault: Fault, where: KeyPath) -> Fault:
    inside = len(fault.path) > len(where) and dotted(fault.path[: len(where)]) == dotted(where)
    return replace(fault, path=fault.path[len(where) :]) if inside else fault


def _unresolved(top: Node, offline: bool) -> list[Fault]:
    """A fault for each value that failed. One in `vars` or `each` is reported where it is used."""
    failed = [(path, node.fault) for path, node in top.unresolved() if node.fault]
    reported = {fault for path, fault in failed if path[0] not in _SHARED}
    found = []
    for path, fault in failed:
        if path[0] in _SHARED and fault in reported:
            continue
        reported.add(fault)
        places = path[0] in ("root", *_SHARED) or not _PLACES.isdisjoint(path[2:])
        lenient = offline and places and fault.code == "unset-variable"
        found.append(replace(fault, path=path, severity="warning" if lenient else "error"))
    return found


def locate(top: Node, path: KeyPath, on_key: bool) -> Location | None:
    node, rest = top.nearest(path)
    at = (node.key_at or node.at) if on_key or rest else node.at
    return at.location() if at else None


def _from_override(top: Node, path: KeyPath) -> bool:
    node, rest = top.nearest(path)
    if rest and isinstance(node.value, dict | list):
        return False
    while node.parts:
        node = node.parts[0]
    return node.at is not None and node.at.source.file is None
