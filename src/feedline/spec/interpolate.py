"""Resolve `${...}` with OmegaConf's meaning, keeping track of where each value came from."""

from __future__ import annotations

import os
import re
from functools import cached_property
from typing import Any

from feedline.errors import KeyPath, suggest
from feedline.spec.resolving import Context, sound, whole
from feedline.spec.source import mask
from feedline.spec.tree import (
    MAX_EXPANSION,
    MISSING,
    Fault,
    Node,
    TooBig,
    build,
    dotted,
    split,
    too_large,
)

_MAX_CHAIN = 100
_KEY = r"\.*[\w-]+(?:\.[\w-]+)*"
_VARIABLE = r"[A-Z_][A-Z0-9_]*(?:, ?(?!(?i:null)\})[\w./:-]+)?"
# The common forms, which need no parser and so no import of OmegaConf.
_SIMPLE = re.compile(rf"\$\{{(?:({_KEY})|oc\.env:({_VARIABLE}))\}}")


class Resolver:
    """Resolves each value once, on demand. One that fails keeps its text and gains a `fault`."""

    def __init__(self, root: Node, context: Context) -> None:
        self.root = root
        self.context = context
        self.asked: set[KeyPath] = set()
        """The paths that interpolations have referred to."""
        self._done: dict[KeyPath, Node] = {}
        self._active: list[KeyPath] = []
        self._expansion = 0

    def select(self, keys: KeyPath) -> Node:
        """The resolved value at an absolute path, which may lead through interpolations."""
        node, resolved = self.root, False
        path: KeyPath = ()
        for key in keys:
            if not resolved and isinstance(node.value, str):
                node, resolved = self._resolve(node, path), True
            if (step := sound(node).step(key)) is None:
                where = f'"{dotted(path)}"' if path else "the top level"
                help = suggest(key, (str(name) for name, _ in node.items()), f"Keys of {where}")
                raise Fault("unknown-reference", f'there is no "{dotted(keys)}"', help)
            node, path = node.value[step], (*path, step)
        return node if resolved else self._resolve(node, path)

    def opened(self, node: Node, path: KeyPath) -> Node:
        """Turn an interpolated mapping or list into a real one, whose items can be replaced."""
        if not (node.pending and isinstance(node.value, str)):
            return node
        target = self._resolve(node, path)
        if not isinstance(target.value, dict | list):
            return node
        match = _SIMPLE.fullmatch(node.value)

        def item(key: str | int, child: Node) -> Node:
            # Still a reference, so that it follows later overrides of its target.
            if not (match and match[1] and re.fullmatch(r"[\w-]+", str(key))):
                return child
            deeper = "." * match[1].startswith(".")
            return Node(f"${{{deeper}{match[1]}.{key}}}", node.at).under(child.key_at)

        items = {key: item(key, child) for key, child in target.items()}
        return node.holding(items if isinstance(target.value, dict) else list(items.values()))

    def _resolve(self, node: Node, path: KeyPath) -> Node:
        if not node.pending or node.fault:
            return node
        if path in self._done:
            return self._done[path]
        if path in self._active:
            ring = [*self._active[self._active.index(path) :], path]
            message = "interpolations form a cycle: " + " -> ".join(map(dotted, ring))
            raise Fault("interpolation-cycle", message, "give one of them a value of its own")
        if len(self._active) > _MAX_CHAIN:
            message = f"interpolations are chained more than {_MAX_CHAIN} deep"
            raise TooBig("too-deep", message, "refer to the value directly", node.at)
        self._active.append(path)
        try:
            if isinstance(node.value, str):
                done = self._text(node, path)
            else:
                items = {key: self._resolve(child, (*path, key)) for key, child in node.items()}
                done = node.holding(items if isinstance(node.value, dict) else [*items.values()])
        finally:
            self._active.pop()
        self._done[path] = done
        return done

    def _text(self, node: Node, path: KeyPath) -> Node:
        try:
            return self._cast(self._evaluate(node, path), path).under(node.key_at)
        except Fault as fault:
            fault.at = fault.at or node.at
            if isinstance(fault, TooBig):
                raise
            failed = node.under(node.key_at)
            failed.fault = fault
            return failed

    def _cast(self, node: Node, path: KeyPath) -> Node:
        if path not in self.context.casts:
            return node
        try:
            return build(self.context.casts[path](node.plain()), node.at, final=True)
        except ValueError:
            message = f'the value does not fit the type declared for "{dotted(path)}"'
            raise Fault("bad-interpolation", message, "see the structured config") from None

    def _evaluate(self, node: Node, path: KeyPath) -> Node:
        if node.value == MISSING:
            help = f"write one here, or pass the override {dotted(path)}=VALUE"
            raise Fault("missing-value", f'"{dotted(path)}" needs a value (it is ???)', help)
        used: list[Node] = []

        def use(part: Node) -> Node:
            self._expansion += part.size
            if self._expansion > MAX_EXPANSION:
                raise too_large("interpolations", node.at)
            used.append(sound(part))
            return part

        def refer(key: str) -> Node:
            return use(self._refer(key, path))

        def call(name: str, args: tuple[Any, ...], texts: tuple[str, ...]) -> Node:
            return use(self._call(name, args, texts, node, path))

        pieces = _SIMPLE.split(node.value)
        if any("${" in text or text.endswith("\\") for text in pieces[::3]):
            result = self._adapter.evaluate(node.value, refer, call)
        else:
            for key, variable in zip(pieces[1::3], pieces[2::3], strict=True):
                if key:
                    refer(key)
                else:
                    args = tuple(re.split(", ?", variable))
                    call("oc.env", args, args)
            if len(used) == 1 and not pieces[0] and not pieces[-1]:
                return used[0]
            tails = zip(used, pieces[3::3], strict=True)
            result = pieces[0] + "".join(f"{whole(part)}{text}" for part, text in tails)
        return result if isinstance(result, Node) else _joined(result, node, used)

    def _refer(self, key: str, path: KeyPath) -> Node:
        up = len(key) - len(key.lstrip("."))
        if up > len(path):
            raise Fault("unknown-reference", f'"{key}" is above the top level', "remove a dot")
        self.asked.add(target := (*(path[: len(path) - up] if up else ()), *split(key[up:])))
        return self.select(target)

    def _call(
        self, name: str, args: tuple[Any, ...], texts: tuple[str, ...], node: Node, path: KeyPath
    ) -> Node:
        first = args[0] if args and isinstance(args[0], str) else None
        value: Any
        if name == "oc.env" and first and len(args) <= 2:
            if first not in os.environ and len(args) == 1:
                help = f"set it, or give a default: ${{oc.env:{first},DEFAULT}}"
                raise Fault("unset-variable", f"the environment variable {first} is not set", help)
            # A default is text, so it is kept as typed: 1.10 is not 1.1.
            default = texts[-1] if isinstance(args[-1], int | float) else args[-1]
            if default is not None and (not isinstance(default, str) or "${" in texts[-1]):
                default = str(args[-1])
            value = os.environ.get(first, default)
        elif name == "oc.select" and first and len(args) <= 2:
            try:
                found = self._refer(first, path)
                return found if len(args) == 1 else sound(found)
            except Fault as fault:
                absent = fault.code == "unknown-reference" and not fault.at
                if not absent and fault.code != "missing-value":
                    raise
                value = args[1] if len(args) == 2 else None
        elif name in ("oc.dict.keys", "oc.dict.values") and first and len(args) == 1:
            target = sound(self._refer(first, path))
            if not isinstance(target.value, dict):
                raise Fault("bad-interpolation", f"{name} needs a mapping", "name a mapping")
            if name == "oc.dict.values":
                return Node(list(target.value.values()), node.at)
            value = list(target.value)
        elif name == "oc.decode" and first and len(args) == 1:
            value = self._adapter.evaluate(
                first,
                lambda key: sound(self._refer(key, path)),
                lambda name, args, texts: sound(self._call(name, args, texts, node, path)),
                element=True,
            )
            if isinstance(value, Node):
                return value
        else:
            value = self._adapter.call(name, args, texts, path)
        return build(value, node.at, final=True)

    @cached_property
    def _adapter(self) -> Any:
        from feedline.spec.adapter.interpolation import Interpolation

        return Interpolation(self.root, self.context)


def _joined(text: str, node: Node, used: list[Node]) -> Node:
    joined = Node(text, node.at, final=True)
    # The first part is the one that the text starts with: it decides where a path starts.
    heads = (p for p in used if isinstance(p.value, str | int) and str(p.value))
    head = next((p for p in heads if text.startswith(str(p.value))), None)
    joined.parts = (head if head and node.value.startswith("${") else Node("", node.at), *used)
    if "://" in text and (shown := mask(text)) != text:
        for part in used:
            if str(part.value) not in shown:
                part.hide()
    return joined
