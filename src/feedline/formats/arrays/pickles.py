"""Parse a pickle into inert values. Nothing that it names is imported or called.

Python's own unpickler cannot be made to do this safely: it allocates whatever size a damaged file
states. Parsing here also leaves byte strings where they lie, to be read from the file in place.
"""

from __future__ import annotations

import codecs
import pickletools
import re
from dataclasses import dataclass
from typing import Any

from feedline.errors import DataError
from feedline.formats.arrays.tensors import Extent

MOST_STEPS = 10_000_000
"""Instructions in one pickle. A number or string takes one or two; an array, about twenty."""

_OPCODES = {ord(each.code): each for each in pickletools.opcodes}
_LINE = re.compile(rb"[^\n]*\n")
_QUOTED = re.compile(rb"""(['"])(.*)\1\n""")
_SIZED = {
    "SHORT_BINSTRING": 1,
    "BINSTRING": 4,
    "SHORT_BINBYTES": 1,
    "BINBYTES": 4,
    "BINBYTES8": 8,
    "BYTEARRAY8": 8,
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = re.compile(r"(BIN)?INT\d?|LONG\d?|(BIN)?FLOAT|(SHORT_)?(BIN)?UNICODE8?")
_LITERAL = frozenset(each.name for each in pickletools.opcodes if _LITERALS.fullmatch(each.name))


@dataclass(frozen=True, slots=True, eq=False)
class Bytes:
    data: memoryview | bytes
    start: int | None
    """Where they lie in the pickle's extent, if they do."""
    old: bool = False
    """Whether this is a `str` of Python 2, which may be text."""


@dataclass(frozen=True, slots=True)
class Name:
    """Stands for a class or function."""

    path: str


@dataclass(slots=True, eq=False)
class Call:
    """Stands for what a class or function would have returned."""

    path: str
    args: tuple[Any, ...]
    state: Any = None


STORED = "a persistent id"
"""The path of a `Call` that refers to something outside the pickle, such as a tensor's storage."""


def text_of(value: Any) -> str:
    if isinstance(value, Bytes):
        try:
            return str(value.data, "utf-8")
        except UnicodeDecodeError:
            # Python 2 wrote no encoding, and specs name such keys as Latin-1 spells them.
            return str(value.data, "latin-1")
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def parse(
    extent: Extent, start: int = 0, stored: list[Call] | None = None, most: int | None = None
) -> tuple[Any, int]:
    """Return the value of the pickle at `start`, and where it ends. Keys become text.

    Its persistent ids are added to `stored`. `most` replaces `MOST_STEPS`.
    """
    parser = _Parser(extent.memory.data, start, [] if stored is None else stored)
    most = most or MOST_STEPS
    if extent.size - start > most:
        from feedline.kernels.pickles import has_more_than

        most = 0 if has_more_than(most, extent.memory, start) else most
    try:
        for _ in range(most):
            if parser.step():
                return parser.stack.pop(), parser.at
    except (ValueError, TypeError, LookupError, OverflowError, DeprecationWarning) as error:
        cause = "it refers to what is not there" if isinstance(error, LookupError) else error
        raise DataError(
            f"{extent.file} is not a pickle, or is damaged, at byte {parser.at:,}: {cause!s:.200}"
        ) from None
    raise DataError(
        f"{extent.file} is a pickle of over {MOST_STEPS:,} instructions, which is the limit. "
        "Save long lists as NumPy arrays, or split the file."
    )


class _Parser:
    def __init__(self, data: memoryview, at: int, stored: list[Call]) -> None:
        self.data, self.at, self._stored = data, at, stored
        self.stack: list[Any] = []
        self._below: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def read(self, size: int) -> bytes:
        return bytes(self._take(size))

    def readline(self) -> bytes:
        line = _LINE.match(self.data, self.at)
        return self.read(line.end() - self.at if line else len(self.data) + 1)

    def _take(self, size: int) -> memoryview:
        if size > len(self.data) - self.at:
            raise ValueError("it is cut short")
        self.at += size
        return self.data[self.at - size : self.at]

    def step(self) -> bool:
        """Follow one instruction. Return whether it was the last."""
        if (opcode := _OPCODES.get(self._take(1)[0])) is None:
            raise ValueError("this byte is no instruction")
        name, stack = opcode.name, self.stack
        if name in _SIZED:
            data = self._take(int.from_bytes(self._take(_SIZED[name]), "little"))
            stack.append(Bytes(data, self.at - len(data), "STRING" in name))
        elif name == "STRING":
            if not (quoted := _QUOTED.fullmatch(self.readline())):
                raise ValueError("a string does not end in its quote. Were line ends changed?")
            stack.append(Bytes(codecs.escape_decode(quoted[2])[0], None, True))
        else:
            argument = opcode.arg and opcode.arg.reader(self)  # type: ignore[arg-type]
            if name in _LITERAL:
                stack.append(argument)
            elif name == "STOP":
                return True
            else:
                self._follow(name, argument)
        return False

    def _marked(self) -> list[Any]:
        found, self.stack = self.stack, self._below.pop()
        return found

    def _last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _follow(self, name: str, argument: Any) -> None:
        value: Any
        match name:
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
                return
            case "MARK":
                self._below.append(self.stack)
                self.stack = []
                return
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                return
            case "POP" | "POP_MARK":
                self.stack.pop() if name == "POP" and self.stack else self._marked()
                return
            case "GET" | "BINGET" | "LONG_BINGET":
                value = self._memo[argument]
            case "DUP":
                value = self.stack[-1]
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                value = _CONSTANTS[name]
            case "EMPTY_LIST" | "LIST":
                value = self._marked() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                value = _filled({}, self._marked() if name == "DICT" else [])
            case "EMPTY_SET" | "FROZENSET":
                value = Call("builtins.set", tuple(self._marked() if name == "FROZENSET" else ()))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                value = tuple(self._marked() if name == "TUPLE" else self._last(int(name[-1])))
            case "APPEND" | "APPENDS" | "ADDITEMS" | "SETITEM" | "SETITEMS":
                items = self._marked() if name[-1] == "S" else self._last(1 + ("SET" in name))
                value = _filled(self.stack.pop(), items)
            case "GLOBAL":
                value = Name(argument.replace(" ", ".")[:200])
            case "STACK_GLOBAL":
                value = Name(".".join(text_of(each)[:200] for each in self._last(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                value = _called(*self._last(2 + (name == "NEWOBJ_EX"))[:2])
            case "INST" | "OBJ":
                items = [Name(argument.replace(" ", "."))] if argument else []
                items += self._marked()
                value = _called(items[0], tuple(items[1:]))
            case "BUILD":
                value, state = self._last(2)
                if isinstance(value, Call):
                    value.state = state
            case "BINPERSID" | "PERSID":
                value = Call(STORED, (self.stack.pop() if argument is None else argument,))
                self._stored.append(value)
            case _:
                raise ValueError(f"{name} refers to something outside the file")
        self.stack.append(value)


def _called(function: Any, args: Any) -> Any:
    if not isinstance(args, tuple):
        raise TypeError("a call has no arguments")
    path = function.path if isinstance(function, Name | Call) else "something unknown"
    if path == "collections.defaultdict" or (path == "collections.OrderedDict" and not args):
        return {}
    return Call(path, args)


def _filled(target: Any, items: list[Any]) -> Any:
    if isinstance(target, dict):
        keys = [_key(key) for key in items[::2]]
        expected = len(target) + len(keys)
        target.update(zip(keys, items[1::2], strict=True))
        if len(target) < expected:
            raise ValueError("two keys of a dict are the same as text")
    elif isinstance(target, list):
        target.extend(items)
    elif not isinstance(target, Call):
        raise TypeError("items are added to what cannot hold any")
    return target


def _key(key: Any) -> Any:
    if isinstance(key, Call) and key.path == "_codecs.encode":
        key = key.args[0]
    if isinstance(key, str) or (isinstance(key, Bytes) and len(key.data) < 4096):
        return text_of(key)
    if key is None or (isinstance(key, int | float) and abs(key) < 2**128):
        return str(key)
    # Hashing a tuple that is nested deeply enough would overflow the stack.
    return key if isinstance(key, Call) else Call("a key that is not text", ())
