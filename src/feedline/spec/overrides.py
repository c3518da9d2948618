"""Parse overrides, and apply those that set values."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from feedline.errors import KeyPath, suggest
from feedline.spec.choices import Override
from feedline.spec.source import Mark, Source
from feedline.spec.tree import Fault, Node, Opener, build, dotted, merge, nest, split, typed

_SHAPE = re.compile(r"(~|\+\+|\+|)([\w$/@][\w$/@.\[\]-]*)(?:=(.*))?", re.DOTALL)
# Values that mean the same with or without Hydra's parser, which is slow to import.
_WORD = re.compile(r"[\w./*:@+-]*")


def parse(text: str) -> Override:
    at = Mark(Source(None, text))
    match = _SHAPE.fullmatch(text.strip())
    if not match or (match[3] is None and match[1] != "~") or "" in split(match[2].rstrip("@")):
        help = "write KEY=VALUE with no spaces around =, +KEY=VALUE to add, or ~KEY to delete"
        path = (re.split(r"[^\w.-]", text.lstrip("+~ "))[0],)
        raise Fault("bad-override", "this is not an override", help, at, path)
    sign, key, written = match.groups()
    try:
        if written is None or _WORD.fullmatch(written):
            return Override(sign, key, written, written and typed(written), at)
        from feedline.spec.adapter.values import parse_value

        return Override(sign, key, written, parse_value(written), at)
    except Fault as fault:
        fault.at, fault.path = at, split(key)
        raise


@dataclass
class Edit:
    """One override's change to a tree."""

    override: Override
    spec: KeyPath
    """Where the spec is in the tree."""
    opened: Opener
    written: Callable[[Node], list[str]]
    """The keys that a mapping has once `each` has written them out."""

    def apply(self, tree: Node, base: KeyPath) -> Node:
        """Return the changed tree. The override's key starts at `base`."""
        key = self.override.key
        if "/" in key or "@" in key:
            message = f'there is no config group "{key.partition("@")[0]}"'
            help = "a group is a folder of YAML files in the spec's tree; keys are joined by dots"
            raise self._fault("unknown-group", message, help, (*base, key))
        return self._descend(tree, (), (*base, *split(key)))

    def _descend(self, node: Node, path: KeyPath, keys: KeyPath) -> Node:
        node = self.opened(node, path)
        # A name may have dots of its own, as in the stage "web.v2".
        for used in range(1, len(keys) + 1):
            if (step := node.step(dotted(keys[:used]))) is not None:
                break
        else:
            return self._add(node, path, keys)
        children = node.value.copy()
        if keys[used:]:
            children[step] = self._descend(children[step], (*path, step), keys[used:])
        elif self.override.sign == "~":
            self._check_deleted(children.pop(step), (*path, step))
        else:
            children[step] = self._replace(children[step], (*path, step))
        return node.holding(children)

    def _new(self) -> Node:
        return build(self.override.value, self.override.at)

    def _check_deleted(self, node: Node, path: KeyPath) -> None:
        if self.override.value is not None and self.override.value != node.plain():
            message = f'"{dotted(path)}" has another value, so it is not deleted'
            raise self._fault("override-mismatch", message, f"write ~{self.override.key}", path)

    def _replace(self, old: Node, path: KeyPath) -> Node:
        sign, key, new = self.override.sign, self.override.key, self._new()
        if sign == "+" and not (isinstance(new.value, dict | list) or _unset(old)):
            help = f"drop the + to change it, or write ++{key}=... to add or change it"
            raise self._fault("override-exists", f'"{key}" already has a value', help, path)
        if not isinstance(new.value, dict):
            return new.replacing(old)
        self._check_merged(old, new, path)
        return merge(old, new, self.opened, path)

    def _add(self, node: Node, path: KeyPath, keys: KeyPath) -> Node:
        at, target = self.override.at, (*path, *keys)
        if self.override.sign == "~":
            help = suggest(keys[0], (str(key) for key, _ in node.items()), "Keys there")
            message = f'there is no "{self.override.key}" to delete'
            raise self._fault("unknown-override", message, help, target)
        new = nest(keys[1:], self._new(), at).under(at)
        if isinstance(node.value, list):
            count = len(node.value)
            if self.override.sign and keys[0] == str(count):
                return node.holding([*node.value, new])
            message = f'the list "{dotted(path)}" has no item "{keys[0]}"'
            help = f"its {count} items are counted from 0; add one with +{dotted(path)}.{count}=..."
            raise self._fault("unknown-override", message, help, target)
        self._check_new(node, path, str(keys[0]), new)
        if isinstance(node.value, dict):
            return node.holding({**node.value, str(keys[0]): new})
        return nest(keys[:1], new, at)

    def _check_merged(self, old: Node, new: Node, path: KeyPath) -> None:
        old = self.opened(old, path)
        for key, child in new.items() if isinstance(new.value, dict) else ():
            if isinstance(old.value, dict) and key in old.value:
                self._check_merged(old.value[key], child, (*path, key))
            else:
                self._check_new(old, path, key, child)

    def _check_new(self, parent: Node, path: KeyPath, key: str, new: Node) -> None:
        """Without a `+`, refuse a new name wherever a misspelt one would pass validation."""
        if self.override.sign:
            return
        full, inside = (*path, key), path[len(self.spec) :]
        if dotted(path[: len(self.spec)]) != dotted(self.spec):
            what = "key"
        elif inside == ("stages",):
            what = "stage"
        elif inside[:1] == ("vars",):
            what = "variable"
        elif inside[:1] == ("each",):
            what = ("set", "member", "key")[min(len(inside), 3) - 1]
        elif inside[-1:] == ("weights",) and isinstance(parent.value, dict):
            what = "weight"
        else:
            if not inside and key in ("stages", "vars", "each"):
                self._check_merged(Node({}, None), new, full)
            return
        names = [str(name) for name, _ in parent.items()]
        if what in ("stage", "weight") and key in (names := self.written(parent) or names):
            return
        help = suggest(key, names, f"{what.title()}s")
        help += f". To add it, write +{self.override.key}=..."
        raise self._fault("unknown-override", f'there is no {what} "{key}"', help, full)

    def _fault(self, code: str, message: str, help: str, path: KeyPath) -> Fault:
        return Fault(code, message, help, self.override.at, path, True)


def _unset(node: Node) -> bool:
    return node.value is None or (node.pending and node.value == "???")
