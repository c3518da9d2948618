"""Hydra's grammar for the value of an override."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import create_functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import Glob, QuotedString, Sweep
from hydra.errors import HydraException
from hydra.grammar.gen import OverrideLexer, OverrideParser

from feedline.spec.adapter.interpolation import ANTLR, check_nesting
from feedline.spec.choices import quoted
from feedline.spec.tree import Fault, typed

_FUNCTIONS = create_functions()
_Lexer: Any = OverrideLexer
_Parser: Any = OverrideParser


class _Visitor(HydraOverrideVisitor):
    """Types values as in a file, and keeps keys as text."""

    def visitPrimitive(self, ctx: Any) -> Any:
        value, text = super().visitPrimitive(ctx), ctx.getText()
        return value if isinstance(value, QuotedString) or "\\" in text else typed(text.strip())

    def visitDictKey(self, ctx: Any) -> Any:
        return super().visitDictKey(ctx) if "\\" in ctx.getText() else ctx.getText().strip()

    def visitDictContainer(self, ctx: Any) -> Any:
        keys = [self.visitDictKey(pair.dictKey()) for pair in ctx.dictKeyValuePair()]
        for key in keys:
            if keys.count(key) > 1:
                raise Fault("duplicate-key", f'"{key}" is given twice', "remove one of them")
        return super().visitDictContainer(ctx)


def parse_value(text: str) -> Any:
    """The plain value of what follows an override's `=`."""
    return _plain(_parsed(text)._value)


def swept(override: str, options: Callable[[str], list[str]], most: int) -> list[str]:
    """The override for each value of a sweep. `options` lists a config group, for `glob`."""
    key, _, text = override.partition("=")
    try:
        parsed = _parsed(text)
    except Fault:
        return [override]  # Reported when the spec is read.
    if not parsed.is_sweep_override():
        return [override]
    if isinstance(parsed._value, Glob):
        values = [*map(quoted, parsed._value.filter(options(key.lstrip("+").partition("@")[0])))]
    elif parsed.is_discrete_sweep():
        values = list(islice(parsed.sweep_string_iterator(), most + 1))
    else:
        values = []
    if not values:
        help = "list them, as in a,b or range(0,4); glob(*) needs a config group with files"
        raise Fault("sweep-override", "this sweep has no values that can be listed", help)
    return [f"{key}={value}" for value in values]


def _parsed(text: str) -> Any:
    check_nesting(text)
    try:
        with ANTLR:
            lexer = _Lexer.OverrideLexer(_Lexer.InputStream(f"key={text}"))
            parser = _Parser.OverrideParser(_Lexer.CommonTokenStream(lexer))
            for recognizer in (lexer, parser):
                recognizer.removeErrorListeners()
                recognizer.addErrorListener(HydraErrorListener())
            tree = parser.override()
        return _Visitor(_FUNCTIONS).visit(tree)
    except (HydraException, ValueError):
        # Hydra's own message quotes the text, which may be a secret.
        help = (
            "close every bracket, and put quotes around text with { } [ ] ( ) , = ~ & or #, "
            "inside the shell's quotes: \"KEY='TEXT'\""
        )
        raise Fault("bad-override", "the value does not follow Hydra's grammar", help) from None


def _plain(value: Any) -> Any:
    if isinstance(value, Sweep | Glob):
        help = (
            "write a list as [a,b], and put quotes around text that has a comma. "
            "To sweep, pass --multirun to validate, or to your own @hydra.main program"
        )
        raise Fault("sweep-override", "this is a sweep, but a spec takes one value", help)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.text if isinstance(value, QuotedString) else value
