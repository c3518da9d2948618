"""OmegaConf's interpolation grammar, its registered resolvers, and its containers."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

from omegaconf import AnyNode, Container, DictConfig, ListConfig, OmegaConf, ValueNode
from omegaconf.basecontainer import BaseContainer
from omegaconf.grammar_parser import parse
from omegaconf.grammar_visitor import GrammarVisitor

from feedline.errors import KeyPath, suggest
from feedline.spec.launch import hydra_run
from feedline.spec.resolving import Context, whole
from feedline.spec.tree import MAX_DEPTH, Fault, Node, build, dotted, too_deep

ANTLR = threading.RLock()
"""ANTLR's parsers share tables that they fill as they go."""


class _Visitor(GrammarVisitor):
    """Hands OmegaConf plain values, and remembers the node that a whole text stands for."""

    alone: Node | None = None

    def visitInterpolation(self, ctx: Any) -> Any:
        node = super().visitInterpolation(ctx)
        if ctx.depth() == 3 and ctx.parentCtx.getChildCount() == 1:
            self.alone = node
            return node.plain()
        return whole(node)


class Interpolation:
    def __init__(self, root: Node, context: Context) -> None:
        self.root = root
        self.context = context
        self._parse = cache(_parse)

    def evaluate(
        self, text: str, refer: Callable[[str], Node], call: Any, *, element: bool = False
    ) -> Any:
        """The node that `text` stands for, if it is one interpolation; else its plain value."""
        visitor = _Visitor(
            lambda key, memo: refer(key),  # type: ignore[arg-type, return-value]
            lambda name, args, args_str: call(name, args, args_str),
            None,
        )
        try:
            value = visitor.visit(self._parse(text, element))
        except (Fault, RecursionError):
            raise
        except Exception:
            # OmegaConf's own message quotes the text, which may be a secret.
            help = r"write ${a.b} or ${resolver:argument}; for the characters themselves, \${"
            raise Fault("bad-interpolation", "this interpolation is not valid", help) from None
        return value if element else visitor.alone or value

    def call(self, name: str, args: tuple[Any, ...], texts: tuple[str, ...], path: KeyPath) -> Any:
        resolver: Any = OmegaConf._get_resolver(name)
        stand_in = hydra_run() is None if name == "hydra" else resolver is None
        if stand_in and len(args) <= 1 and (known := self._without_hydra(name, *map(str, args))):
            return known
        if resolver is None:
            help = suggest(name, BaseContainer._resolvers, "Resolvers")
            help += ". Register your own with OmegaConf before the spec is read"
            raise Fault("unknown-resolver", f'there is no resolver "{name}"', help)
        try:
            # Containers are slow to make, so only a resolver that asks for them gets the real ones.
            asks = inspect.getclosurevars(resolver).nonlocals
            root, parent, node = self._cache, None, None
            if any(asks.get(f"pass_{what}", True) for what in ("root", "parent", "node")):
                root = node = self._mirror
                for key in path:
                    parent, node = node, node._get_node(key)
            args = tuple(OmegaConf.create(a) if isinstance(a, dict | list) else a for a in args)
            value = resolver(root, parent, node, args, texts)
            if isinstance(value, ValueNode):
                value = value._dereference_node()._value()
            if isinstance(value, Container):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            return value
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            message = f'the resolver "{name}" failed with {reason}'
            raise Fault("resolver-failed", message, "check its arguments") from error

    def _without_hydra(self, name: str, argument: str = "") -> str | None:
        """Answer for the resolvers that a Hydra program registers, and that its configs use."""
        if name == "now":
            return self.context.now.strftime(argument)
        if name == "python_version":
            parts = {"major": 1, "": 2, "minor": 2, "micro": 3}.get(argument, 0)
            return ".".join(map(str, sys.version_info[:parts]))
        if name != "hydra":
            return None
        known = {f"runtime.choices.{group}": v for group, v in self.context.choices.items()}
        known["runtime.cwd"] = str(self.context.launch)
        if not (found := known.get(argument)) or isinstance(found, list):
            message = f"${{hydra:{argument}}} has no value outside a @hydra.main program"
            raise Fault("resolver-failed", message, suggest(argument, known, "Known here"))
        return str(found)

    @cached_property
    def _cache(self) -> Any:
        return OmegaConf.create() if self.context.host is None else self.context.host

    @cached_property
    def _mirror(self) -> Any:
        mirror = OmegaConf.create(self.root.plain(), flags={"allow_objects": True})
        OmegaConf.copy_cache(self._cache, mirror)
        return mirror


def _parse(text: str, element: bool) -> Any:
    check_nesting(text)
    with ANTLR:
        return parse(text, "singleElement", "VALUE_MODE") if element else parse(text)


def check_nesting(text: str) -> None:
    depth = 0
    for character in text:
        depth = max(depth + (character in "{[(") - (character in "}])"), 0)
        if depth > MAX_DEPTH // 2:
            raise too_deep(None)


def unpack(config: Any, context: Context, faults: list[Fault]) -> tuple[Node, KeyPath]:
    """Return the whole, unresolved tree that a `DictConfig` is part of, and its path in it."""
    chain = [config]
    while (parent := chain[0]._get_parent()) is not None:
        chain.insert(0, parent)
    context.host = chain[0]
    base = tuple(
        node._key() if isinstance(parent, ListConfig) else str(node._key())
        for parent, node in pairwise(chain)
    )

    def raw(node: Any, path: KeyPath) -> Any:
        # A copy keeps its parent, which still holds the original: the chain has the last word.
        on_chain = path == base[: len(path)]
        node = chain[len(path)] if on_chain else node
        value = node._value()
        if isinstance(node, DictConfig) and isinstance(value, dict):
            for key in value:
                if isinstance(key, bool) and path[: len(base)] == base:
                    message = f'"{dotted(path) or "the config"}" has the boolean {key} as a key'
                    help = "OmegaConf reads no, yes, on and off as booleans: put quotes around it"
                    faults.append(Fault("bad-key", message, help, None, (*path, str(key)), True))
            items = {str(getattr(key, "name", key)): child for key, child in value.items()}
            if on_chain and len(path) < len(base):
                items.setdefault(str(base[len(path)]), None)
            return {key: raw(child, (*path, key)) for key, child in items.items()}
        if isinstance(node, ListConfig) and isinstance(value, list):
            return [raw(child, (*path, index)) for index, child in enumerate(value)]
        if isinstance(node, ValueNode) and not isinstance(node, AnyNode) and "${" in str(value):
            context.casts[path] = node.validate_and_convert
        return value

    return build(raw(chain[0], ()), None), base
