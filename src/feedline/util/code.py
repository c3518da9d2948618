"""A digest of users' code, which changes when its meaning may have.

It is taken from source text and not from live objects, so counters and memos do not move it.
"""

from __future__ import annotations

import ast
import importlib.util
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from feedline.util import imports
from feedline.util.keys import digest

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MOST_NAMES = 2000

Bindings = dict[str, list[ast.stmt]]
# As first seen, since a file that is edited after its import is not the code that runs.
_parsed: weakref.WeakKeyDictionary[ModuleType, tuple[Any, Bindings]] = weakref.WeakKeyDictionary()


def code_digest(target: str, value: Any, folder: Path | None = None) -> str:
    """Cover the definition of `module:name`, and of what that uses from the same project.

    Comments and layout do not count, nor does the code of other installed packages. `folder` is
    where the spec's paths start, if the target comes from a spec.
    """
    home, _, name = target.partition(":")
    home = imports.located(home, [folder]) if folder else home
    pending, trees = [(home, name.partition(".")[0])], []
    seen = set(pending)
    for module, name in pending:
        for statement in _bindings(module).get(name, ()):
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                trees.append(_tree(statement))
            for found in _needed(module, name, statement):
                if found not in seen and len(seen) < _MOST_NAMES and _is_own(found[0], home):
                    seen.add(found)
                    pending.append(found)
    code = getattr(value, "__code__", None)
    return digest(trees or (_compiled(code) if code else target))


def plugin_digest(*kinds: type) -> str:
    """Cover these classes and their bases, apart from Feedline's own; "" if that leaves none."""
    found = []
    for kind in (base for each in kinds for base in each.__mro__):
        if (module := kind.__module__).partition(".")[0] not in ("feedline", "builtins"):
            if kind.__qualname__.partition(".")[0] in _bindings(module):
                found.append(code_digest(f"{module}:{kind.__qualname__}", None))
            else:
                methods = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
                found.append(digest([_compiled(each.__code__) for each in methods]))
    return digest(found) if found else ""


def _tree(node: Any) -> Any:
    """Describe syntax alike on every Python, which `ast.dump` and `ast.unparse` do not.

    Later versions add fields that older code leaves empty, and some put empty text in f-strings.
    """
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return {"": "JoinedStr", "values": [part for part in _tree(node.values) if part != "''"]}
    if isinstance(node, ast.AST):
        fields = {
            name: _tree(each) for name, each in ast.iter_fields(node) if each not in (None, [])
        }
        return {"": type(node).__name__, **fields}
    return [_tree(each) for each in node] if isinstance(node, list) else node


def _bindings(name: str) -> Bindings:
    """Return the statements at the top of a module that make or change each name."""
    if (module := sys.modules.get(name)) is None:
        return {}
    spec = getattr(module, "__spec__", None)
    if module not in _parsed or _parsed[module][0] is not spec:
        found: Bindings = {}
        with suppress(AttributeError, ImportError, SyntaxError, ValueError):
            for statement in ast.parse(module.__loader__.get_source(name) or "").body:  # type: ignore[union-attr]
                for bound in set(_bound(statement)):
                    found.setdefault(bound, []).append(statement)
        _parsed[module] = spec, found
    return _parsed[module][1]


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _SCOPES):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        if isinstance(node.ctx, ast.Store):
            yield _dotted(node)[0]
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        if isinstance(node.value.func, ast.Attribute):
            yield _dotted(node.value.func)[0]
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _needed(module: str, name: str, statement: ast.stmt) -> Iterator[tuple[str, str]]:
    """Yield the module and name of each definition that a statement's `name` may depend on."""
    nodes = list(ast.walk(statement))
    local: set[str] = set()
    if isinstance(statement, _SCOPES):
        local = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        local -= {each for node in nodes if isinstance(node, ast.Global) for each in node.names}
        # A default or a decorator is worked out before the parameters exist.
        outer = [*statement.decorator_list, *filter(None, [getattr(statement, "args", None)])]
        local -= {n.id for each in outer for n in ast.walk(each) if isinstance(n, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id not in local:
            yield module, node.id
        elif isinstance(node, ast.ImportFrom) and not isinstance(statement, _SCOPES):
            with suppress(ImportError):
                path, package = (
                    "." * node.level + (node.module or ""),
                    sys.modules[module].__package__,
                )
                origin = imports.seen_from(module, importlib.util.resolve_name(path, package))
                yield from ((origin, a.name) for a in node.names if (a.asname or a.name) == name)
        elif isinstance(node, ast.Attribute):
            found: Any = sys.modules[module]
            for part in _dotted(node)[:-1]:
                found = vars(found).get(part) if isinstance(found, ModuleType) else None
            if isinstance(found, ModuleType):
                yield found.__name__, node.attr


def _dotted(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return [*_dotted(node.value), getattr(node, "attr", "")]
    return [node.id if isinstance(node, ast.Name) else ""]


def _is_own(module: str, home: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None)
    if package == "feedline" or not file:
        return False
    return package == home.partition(".")[0] or not file.startswith(_LIBRARIES)


def _compiled(code: CodeType) -> Any:
    """Describe a function that has no file, such as a notebook's."""
    constants = [
        _compiled(each) if isinstance(each, CodeType) else _constant(each)
        for each in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _constant(value: Any) -> Any:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
