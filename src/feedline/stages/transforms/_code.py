"""A digest of users' code, which changes when its meaning may have."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from feedline.core.keys import digest

_PLAIN = (bool, int, float, str, bytes, type(None), re.Pattern)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def code_digest(target: Any) -> str:
    """Cover a function or class, and the project's own functions and constants that it names.

    Comments and layout do not count, nor does the code of installed libraries that it calls.
    """
    return digest(_Walk(target).describe(target))


class _Walk:
    def __init__(self, target: Any) -> None:
        self._package = _package(target)
        self._seen: dict[int, Any] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr((value.pattern, value.flags) if isinstance(value, re.Pattern) else value)
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value
        if isinstance(value, list | tuple):
            return [self.describe(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(each) for each in value if isinstance(each, _PLAIN))
        if isinstance(value, dict):
            return [self.describe(each) for pair in list(value.items()) for each in pair]
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if inspect.ismethod(value):
            return self.describe([value.__func__, value.__self__])
        if not self._is_own(value):
            return _name(value)
        if inspect.isfunction(value):
            return [_source(value), self.describe(list(_used(value)))]
        if inspect.isclass(value):
            methods = [each for each in vars(value).values() if inspect.isfunction(each)]
            return [_source(value), self.describe([*methods, *value.__bases__])]
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return self.describe(wrapped)
        own = getattr(value, "__dict__", {})
        return self.describe([type(value), {k: v for k, v in own.items() if _is_constant(k, v)}])

    def _is_own(self, value: Any) -> bool:
        package = _package(value)
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        if package in ("builtins", "feedline") or inspect.ismodule(value):
            return False
        return package == self._package or bool(file and not file.startswith(_LIBRARIES))


def _used(function: Any) -> Iterator[Any]:
    """Yield a function's defaults, and what it takes from its closure and from modules."""
    yield function.__defaults__, function.__kwdefaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            if _is_constant(name, cell.cell_contents):
                yield cell.cell_contents
    names = list(dict.fromkeys(_names(function.__code__)))
    scopes: list[Mapping[str, Any]] = [function.__globals__]
    for scope in scopes:
        for name in names:
            if inspect.ismodule(found := scope.get(name)):
                file = getattr(found, "__file__", None)
                if file and not file.startswith(_LIBRARIES) and scope is scopes[0]:
                    scopes.append(vars(found))
            elif name in scope and not name.startswith("__") and _is_constant(name, found):
                yield found


def _is_constant(name: str, value: Any) -> bool:
    """Leave out what may be a counter or a memo, which would differ from run to run."""
    if callable(value) or isinstance(value, (str, bytes, tuple, frozenset, re.Pattern)):
        return True
    if isinstance(value, list | dict | set):
        return name.isupper() and not name.startswith("_")
    return isinstance(value, int | float)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)


def _package(value: Any) -> str:
    value = value.func if isinstance(value, functools.partial) else value
    return str(getattr(value, "__module__", None) or "builtins").partition(".")[0]


def _name(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _source(value: Any) -> Any:
    code = getattr(value, "__code__", value)
    try:
        text = textwrap.dedent(inspect.getsource(code))
    except (OSError, TypeError):
        return _compiled(code) if isinstance(code, CodeType) else _name(value)
    try:
        return ast.unparse(ast.parse(text))
    except SyntaxError:
        return text


def _compiled(code: CodeType) -> Any:
    """Describe code that has no file, such as a notebook's."""
    constants = [
        _compiled(each) if isinstance(each, CodeType) else repr(each)
        for each in code.co_consts
        if not isinstance(each, frozenset)
    ]
    return [code.co_code.hex(), code.co_names, constants]
