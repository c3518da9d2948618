"""Turn an expression's text into a tree that holds only the forms that are allowed."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.errors import suggest
from feedline.util.threads import new_lock

MOST_CHARACTERS = 20_000
MOST_DEPTH = 50

Span = tuple[int, int]

_FILE = "<expression>"
# The filters are the whole process's, and two threads could put back each other's.
_filters = new_lock()

_SIGNS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Pow: "**", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">",
    ast.GtE: ">=", ast.In: "in", ast.NotIn: "not in", ast.And: "and", ast.Or: "or",
}  # fmt: skip
# For each function: the least and the most arguments, and an example.
_FUNCTIONS = {
    "abs": (1, 1, "abs(offset)"),
    "field": (1, 1, "field('seg.png')"),
    "hash": (1, 2, "hash(id, salt='split')"),
    "len": (1, 1, "len(text)"),
    "matches": (2, 2, r"matches(url, r'\.edu/')"),
    "max": (2, MOST_CHARACTERS, "max(size[0], size[1])"),
    "min": (2, MOST_CHARACTERS, "min(size[0], size[1])"),
    "round": (1, 2, "round(score, 1)"),
}
_FORMS = (
    "use fields, literals, arithmetic, comparisons, and, or, not, in, is None, A if TEST else B, "
    f"and the functions {', '.join(_FUNCTIONS)}"
)
_HABITS = {
    r"&&|\|\||!(?!=)": "write and, or and not as words",
    r"(?<![=!<>])=(?!=)": "compare with ==",
    "[\u2018\u2019\u201c\u201d]": "use straight quotes",
}


class Mistake(Exception):
    """`message` follows the words at `span`."""

    def __init__(self, span: Span, message: str, help: str = "") -> None:
        super().__init__(message)
        self.span, self.message, self.help = span, message, help


class Path(NamedTuple):
    """A field, or a value inside it, or the length of either."""

    field: str
    steps: tuple[str | int, ...] = ()
    length: bool = False


class Node(NamedTuple):
    op: str
    span: Span
    args: tuple[Node, ...] = ()
    value: Any = None
    """A literal's value, a field's `Path`, a comparison's signs, or a fixed argument."""

    def walk(self) -> Iterator[Node]:
        yield self
        for each in self.args:
            yield from each.walk()


def parse(text: str, test: bool) -> Node:
    """With `test`, the result is whether the expression holds."""
    if len(text) > MOST_CHARACTERS:
        message = f"starts an expression of over {MOST_CHARACTERS:,} characters, which is the limit"
        raise Mistake((0, 20), message, "put a long list of values in a file, for exclude or join")
    parser = _Parser(text)
    node = parser.node(parser.tree(), 0)
    return _tested(node) if test else node


def _tested(node: Node) -> Node:
    if node.op in ("and", "or"):
        return node._replace(args=tuple(map(_tested, node.args)))
    if node.op == "literal" and not isinstance(node.value, bool):
        help = "to compare with several values, write lang in ['en', 'de']"
        raise Mistake(node.span, "is a fixed value, not a test", help)
    return Node("truth", node.span, (node,))


class _Parser:
    def __init__(self, text: str) -> None:
        line = re.sub(r"[\r\n]", " ", text)
        self._line = line.lstrip()
        self._indent = len(line) - len(self._line)
        self._bytes = self._line.encode("utf-8", "replace")

    def tree(self) -> ast.expr:
        whole = self._indent, self._indent + len(self._line.rstrip())
        try:
            with _filters, warnings.catch_warnings():
                # Python warns of the backslash in a pattern such as '\d', and keeps it.
                warnings.filterwarnings("ignore", module=_FILE)
                return ast.parse(self._line, _FILE, "eval").body
        except (SyntaxError, ValueError) as error:
            at = self._indent + (getattr(error, "offset", None) or len(self._line)) - 1
            at = max(min(at, whole[1] - 1), 0)
            bare = re.sub(r"""'[^']*'|"[^"]*\"""", "", self._line)
            help = next((help for sign, help in _HABITS.items() if re.search(sign, bare)), _FORMS)
            cause = str(getattr(error, "msg", error)).partition(". ")[0]
            raise Mistake((at, whole[1]), f"cannot be read: {cause}", help) from None
        except (RecursionError, MemoryError):
            raise self._too_deep(whole) from None

    def node(self, tree: ast.expr, depth: int) -> Node:
        span = self._span(tree)
        if depth > MOST_DEPTH:
            raise self._too_deep(span)

        def each(*trees: ast.expr) -> tuple[Node, ...]:
            return tuple(self.node(inner, depth + 1) for inner in trees)

        match tree:
            case ast.Constant(value) if isinstance(value, int | float | str | bytes | None):
                return Node("literal", span, value=value)
            case ast.Name(name):
                return Node("field", span, value=Path(name))
            case ast.Attribute(holder, key):
                return self._inside(span, each(holder)[0], Node("literal", span, value=key))
            case ast.Subscript(holder, key):
                return self._inside(span, *each(holder, key))
            case ast.UnaryOp(ast.Not(), operand):
                return Node("not", span, tuple(map(_tested, each(operand))))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                [inner], factor = each(operand), -1 if isinstance(sign, ast.USub) else 1
                if inner.op == "literal" and isinstance(inner.value, int | float):
                    return Node("literal", span, value=factor * inner.value)
                return Node("*", span, (Node("literal", span, value=factor), inner))
            case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
                return Node(_SIGNS[type(sign)], span, each(left, right))
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(ast.Invert()):
                raise Mistake(span, "works on bits", "write and, or and not as words")
            case ast.BoolOp(sign, values):
                return Node(_SIGNS[type(sign)], span, each(*values))
            case ast.IfExp(test, body, other):
                condition, *branches = each(test, body, other)
                return Node("if", span, (_tested(condition), *branches))
            case ast.Compare(left, [ast.Is() | ast.IsNot() as sign], [ast.Constant(None)]):
                found = Node("is None", span, each(left))
                return found if isinstance(sign, ast.Is) else Node("not", span, (found,))
            case ast.Compare(left, [ast.In() | ast.NotIn() as sign], [right]):
                if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                    return Node("in", span, _not_none(each(left, right)), _SIGNS[type(sign)])
                for item in (items := _not_none(each(*right.elts))):
                    _literal(item, object, "a number, or text in quotes")
                return Node("among", span, (*each(left), *items), _SIGNS[type(sign)])
            case ast.Compare(left, signs, others):
                if any(_SIGNS.get(type(sign), "in").endswith("in") for sign in signs):
                    help = "use == for values, and write `in` and `is None` as tests of their own"
                    raise Mistake(span, "is not a comparison that can be used", help)
                written = tuple(_SIGNS[type(sign)] for sign in signs)
                return Node("compare", span, _not_none(each(left, *others)), written)
            case ast.Call(ast.Name(name) as called, args, keywords):
                if name not in _FUNCTIONS:
                    help = suggest(name, _FUNCTIONS, "Functions")
                    raise Mistake(self._span(called), "is not a function", help)
                least, most, example = _FUNCTIONS[name]
                named = [(name, len(args), keyword.arg) for keyword in keywords]
                if named not in ([], [("hash", 1, "salt")]) or not least <= len(args) <= most:
                    raise Mistake(span, "has the wrong arguments", f"write it like {example}")
                return _called(name, span, each(*args, *(keyword.value for keyword in keywords)))
            case ast.Call():
                raise Mistake(span, "calls a method", "to search text, use `in` or matches")
        raise Mistake(span, "is not allowed in an expression", _FORMS)

    @staticmethod
    def _inside(span: Span, holder: Node, key: Node) -> Node:
        if holder.op != "field" or holder.value.length:
            raise Mistake(span, "looks inside something that is not a field")
        step = _literal(key, str | int, "a whole number, or a key in quotes")
        return Node("field", span, value=Path(holder.value.field, (*holder.value.steps, step)))

    def _span(self, tree: ast.expr) -> Span:
        # Python counts these in bytes.
        start, end = (
            len(self._bytes[:at].decode()) for at in (tree.col_offset, tree.end_col_offset)
        )
        return self._indent + start, self._indent + end

    @staticmethod
    def _too_deep(span: Span) -> Mistake:
        message = f"is nested over {MOST_DEPTH} deep, which is the limit"
        return Mistake(span, message, "compute a part of it in a derive stage")


def _called(name: str, span: Span, args: tuple[Node, ...]) -> Node:
    first, fixed = args[0], None
    if name == "field":
        return Node("field", span, value=Path(_literal(first, str, "a name in quotes")))
    if name == "len" and first.op == "field" and not first.value.length:
        return Node("field", span, value=first.value._replace(length=True))
    if name == "hash":
        fixed = _literal(args[1], str | int, "text in quotes") if args[1:] else ""
    elif name == "matches":
        if "\b" in (fixed := _literal(args[1], str, "a pattern in quotes")):
            raise Mistake(args[1].span, "holds a backspace", r"write the pattern as r'\bword'")
    elif name == "round" and args[1:]:
        fixed = _literal(args[1], int, "a whole number")
        if abs(fixed) > 15:
            raise Mistake(args[1].span, "is too many digits", "give from -15 to 15")
    return Node(name, span, args if fixed is None else (first,), fixed)


def _literal(node: Node, kind: Any, what: str) -> Any:
    if node.op != "literal" or not isinstance(node.value, kind):
        raise Mistake(node.span, f"must be {what}")
    return node.value


def _not_none(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    for node in nodes:
        if node.op == "literal" and node.value is None:
            raise Mistake(node.span, "is never equal to anything", "write `is None`")
    return nodes
