"""A config as a tree of nodes that remember where they were written.

Nodes never change once built, so aliases and interpolations share them, and an expansion is
measured before any of it is made.
"""

from __future__ import annotations

import enum
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from feedline.errors import Diagnostic, KeyPath
from feedline.spec.source import STORAGE_OPTIONS, Mark, mask

MAX_DEPTH = 64
MAX_EXPANSION = 1_000_000
MISSING = "???"
_UNSET = object()

_WORDS = {"true": True, "false": False, "null": None, "~": None}
_WORDS |= {spell(word): value for word, value in _WORDS.items() for spell in (str.title, str.upper)}
_DIGITS = r"[0-9](?:_?[0-9])*"
_WHOLE = r"(?:0|[1-9](?:_?[0-9])*)"
_INT = re.compile(rf"[-+]?{_WHOLE}")
_FLOAT = re.compile(rf"[-+]?(?:{_WHOLE}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")


def typed(text: str) -> Any:
    """The value of unquoted text. Whatever could be read in two ways stays text."""
    if text in _WORDS:
        return _WORDS[text]
    if text[:1] in "0123456789+-." and len(text) < 400:
        if _INT.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text) and math.isfinite(number := float(text)):
            return number
        if _NOT_FINITE.fullmatch(text):
            return float(text.replace(".", ""))
    return text


@dataclass(eq=False)
class Fault(Exception):
    """A finding whose line is rendered last, once every secret is known."""

    code: str
    message: str
    help: str = ""
    at: Mark | None = None
    path: KeyPath = ()
    on_key: bool = False
    severity: Literal["error", "warning"] = "error"

    def diagnostic(self) -> Diagnostic:
        location = self.at.location() if self.at else None
        message = mask(self.message) if "://" in self.message else self.message
        return Diagnostic(
            self.code, message, self.help, self.path, self.on_key, self.severity, location
        )


class TooBig(Fault):
    """Stops the reading, wherever it is found."""


def too_deep(at: Mark | None) -> TooBig:
    message = f"values are nested more than {MAX_DEPTH} deep"
    return TooBig("too-deep", message, "flatten them, and check that none contains itself", at)


def too_large(what: str, at: Mark | None) -> TooBig:
    message = f"{what} expand to more than {MAX_EXPANSION:,} values"
    return TooBig("too-large", message, f"look for {what} that repeat one another", at)


class Node:
    """A scalar, or a dict or list of nodes."""

    __slots__ = ("at", "fault", "height", "key_at", "parts", "pending", "replaced", "size", "value")

    def __init__(self, value: Any, at: Mark | None, *, final: bool = False) -> None:
        self.value = value
        self.at = at
        self.key_at: Mark | None = None
        self.fault: Fault | None = None
        self.replaced: Node | None = None
        self.parts: tuple[Node, ...] = ()
        """The pieces that an interpolated text was joined from."""
        self.pending = False
        """Whether something in here is not resolved."""
        self.size, self.height = 1, 0
        if isinstance(value, str):
            self.pending = not final and ("${" in value or value == MISSING)
            self.size += len(value) // 16 + 16 * self.pending
        elif isinstance(value, dict | list):
            for child in value.values() if isinstance(value, dict) else value:
                self.size += child.size
                self.pending |= child.pending
                self.height = max(self.height, child.height + 1)
            if self.height > MAX_DEPTH:
                raise too_deep(at)

    def under(self, key_at: Mark | None) -> Node:
        """The same value, under a key that was written at `key_at`."""
        new = Node.__new__(Node)
        for name in Node.__slots__:
            setattr(new, name, getattr(self, name))
        new.key_at = key_at
        return new

    def replacing(self, old: Node) -> Node:
        """The same value. If it proves to be a secret, then so was `old`."""
        new = self.under(self.key_at)
        new.replaced = old
        return new

    def holding(self, value: dict[str, Node] | list[Node]) -> Node:
        new = Node(value, self.at)
        new.key_at = self.key_at
        return new

    def items(self) -> Iterator[tuple[Any, Node]]:
        if isinstance(self.value, dict):
            return iter(self.value.items())
        return enumerate(self.value if isinstance(self.value, list) else ())

    def step(self, key: str | int) -> str | int | None:
        """The key or index of the child that `key` names, if there is one."""
        if isinstance(self.value, dict):
            return str(key) if str(key) in self.value else None
        if isinstance(self.value, list) and re.fullmatch(r"-?[0-9]{1,18}", str(key)):
            count = len(self.value)
            return int(key) % count if -count <= int(key) < count else None
        return None

    def nearest(self, path: KeyPath) -> tuple[Node, KeyPath]:
        """The deepest node on `path`, and the rest of the path."""
        node = self
        for depth, key in enumerate(path):
            if (step := node.step(key)) is None:
                return node, path[depth:]
            node = node.value[step]
        return node, ()

    def unresolved(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Node]]:
        """The texts in here that are not resolved. After resolving, each has a `fault`."""
        if self.pending and isinstance(self.value, str):
            yield path, self
        for key, child in self.items():
            if child.pending:
                yield from child.unresolved((*path, key))

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def hide(self) -> None:
        """Keep these values out of every line that is shown."""
        todo, seen = [self], set()
        while todo:
            if (node := todo.pop()) in seen:
                continue
            seen.add(node)
            if isinstance(node.value, dict | list):
                todo += [child for _, child in node.items()]
            elif node.at:
                node.at.hide()
            todo += node.parts
            todo += [node.replaced] if node.replaced else []

    def hide_storage_options(self) -> None:
        for key, child in self.items():
            if isinstance(key, str) and STORAGE_OPTIONS.fullmatch(key):
                child.hide()
            elif child.height:
                child.hide_storage_options()


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def split(key: str) -> tuple[str, ...]:
    """The steps of `a.b[0].c`."""
    return tuple(re.sub(r"\[([^\]]*)\]", r".\1", key).removeprefix(".").split("."))


def build(data: Any, at: Mark | None, *, final: bool = False) -> Node:
    """Make a tree of Python data, all of it written at `at`."""
    room = 2 * MAX_EXPANSION

    def visit(value: Any, depth: int, final: bool) -> Node:
        nonlocal room
        if depth > MAX_DEPTH:
            raise too_deep(at)
        if id(value) in seen:
            node = seen[id(value)][1]
            if (room := room - node.size) < 0:
                raise too_large("shared lists and dicts", at)
            return node
        if hasattr(value, "_get_root") and hasattr(value, "_is_interpolation"):
            # OmegaConf has resolved these, so what looks like an interpolation is only text.
            node = visit(_items_of(value, at), depth, True)
        elif isinstance(value, Mapping):
            items = {str(_scalar(k)): visit(v, depth + 1, final) for k, v in value.items()}
            node = Node(items, at)
            if len(node.value) < len(value):
                message = "two keys of a dict are the same once they are read as text"
                raise Fault("duplicate-key", message, 'keep one of a pair such as 1 and "1"', at)
        elif isinstance(value, list | tuple):
            node = Node([visit(item, depth + 1, final) for item in value], at)
        elif value is _UNSET:
            node = Node(MISSING, at)
        else:
            node = Node(_scalar(value), at, final=final)
        if node.height:
            seen[id(value)] = value, node
        node.key_at = at
        return node

    seen: dict[int, tuple[Any, Node]] = {}
    return visit(data, 0, final)


def _items_of(config: Any, at: Mark | None) -> dict[Any, Any] | list[Any]:
    """Resolve one level of an OmegaConf container. An override may still fill what is `???`."""
    keyed, items = isinstance(config, Mapping), {}
    for key in config if keyed else range(len(config)):
        if isinstance(key, bool):
            help = "OmegaConf reads no, yes, on and off as booleans: put quotes around it"
            raise Fault("bad-key", f"a DictConfig has the boolean {key} as a key", help, at)
        try:
            items[key] = config[key]
        except Exception as error:
            items[key], kind = _UNSET, type(error).__name__
            if kind != "MissingMandatoryValue":
                # OmegaConf's own message quotes the text, which may be a secret.
                message = f'OmegaConf cannot resolve "{getattr(error, "full_key", key)}": {kind}'
                raise Fault("bad-interpolation", message, "check what it refers to", at) from None
    return items if keyed else list(items.values())


def _scalar(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    return value


Opener = Callable[[Node, KeyPath], Node]
"""Turns an interpolation that stands for a mapping or list into one that can be edited."""


def merge(old: Node, new: Node, opened: Opener, path: KeyPath = ()) -> Node:
    """Merge as OmegaConf does: mappings key by key, while anything else replaces."""
    if isinstance(new.value, str) and new.value == MISSING:
        return old
    if not isinstance(new.value, dict):
        return new.replacing(old)
    old = opened(old, path)
    if not isinstance(old.value, dict):
        return new
    children = dict(old.value)
    for key, child in new.value.items():
        known = children.get(key)
        children[key] = child if known is None else merge(known, child, opened, (*path, key))
    return old.holding(children)


def nest(path: KeyPath, node: Node, at: Mark | None) -> Node:
    """Put `node` at `path` in new mappings."""
    for key in reversed(path):
        node = Node({str(key): node.under(at)}, at)
    return node.under(at) if path else node
