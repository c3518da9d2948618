"""Write out the stages, mapping keys and list items that name a set of `each`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from feedline.errors import suggest
from feedline.spec.resolving import sound
from feedline.spec.source import Mark
from feedline.spec.tree import MAX_EXPANSION, Fault, Node, merge, too_large

SLOT = re.compile(r"<([\w-]+)((?:\.[\w-]+)*)>")
_PARTS = ("stages", "runner", "expect")
_SHAPE = "write each: {corpus: [web, code]}, or each: {corpus: {web: {weight: 1}, code: {...}}}"


class Member(NamedTuple):
    name: Node
    values: Node


Bound = Mapping[str, Member]


class Sets:
    """The resolved value of `each`."""

    def __init__(self, each: Node) -> None:
        if not isinstance(sound(each).value, dict | None):
            raise Fault("bad-each", '"each" is not a mapping of sets', _SHAPE, each.at, ("each",))
        self._members = {name: list(_members(name, node)) for name, node in each.items()}
        self._room = MAX_EXPANSION
        self._active: list[str] = []
        self.templates: dict[str, str] = {}
        """Each written-out stage's name as the spec has it."""

    def written_out(self, top: Node) -> Node:
        """Return the spec with no set left in it. A value that can't be written gets a `fault`."""
        parts = {key: self._fill(node, {}) for key, node in top.items() if key in _PARTS}
        stages = top.value.get("stages")
        for key, node in stages.items() if stages and isinstance(stages.value, dict) else ():
            for name, _ in self._keys(key, node, {}) if self._in(key, {}) else ():
                self.templates.setdefault(name, key)
        done = top.holding({**top.value, **parts})
        for _, failed in done.unresolved():
            self._explain(failed)
        return done

    def names(self, mapping: Node) -> list[str]:
        """Return the keys that a mapping will have."""
        return [name for key, node in mapping.items() for name, _ in self._keys(key, node, {})]

    def _in(self, text: str, bound: Bound) -> list[str]:
        names = (match[1] for match in SLOT.finditer(text))
        return list(dict.fromkeys(n for n in names if n in self._members and n not in bound))

    def _free(self, node: Node, bound: Bound) -> list[str]:
        """The sets in a list item that no key or item inside it goes through."""
        if not isinstance(node.value, dict):
            return self._in(node.value, bound) if isinstance(node.value, str) else []
        inner = ((self._in(key, bound), self._free(child, bound)) for key, child in node.items())
        return list(dict.fromkeys(name for own, free in inner for name in free if name not in own))

    def _choices(self, sets: list[str], node: Node, bound: Bound) -> Iterator[Bound]:
        members = [self._members[name] for name in sets]
        self._spend(math.prod(map(len, members)) * (node.size + 8) if sets else 0, node)
        return ({**bound, **dict(zip(sets, each, strict=True))} for each in product(*members))

    def _spend(self, size: int, node: Node) -> None:
        self._room -= size
        if self._room < 0:
            raise too_large("the sets of each", node.at)

    def _keys(self, key: str, node: Node, bound: Bound) -> Iterator[tuple[str, Bound]]:
        for inner in self._choices(self._in(key, bound), node, bound):
            yield self._joined(Node(key, node.key_at, final=True), inner).value, inner

    def _fill(self, node: Node, bound: Bound) -> Node:
        if isinstance(node.value, dict):
            return self._mapping(node, bound)
        if isinstance(node.value, list):
            return node.holding(
                [
                    self._fill(item, inner)
                    for item in node.value
                    for inner in self._choices(self._free(item, bound), item, bound)
                ]
            )
        if not isinstance(node.value, str) or "<" not in node.value or _interpolated(node):
            return node
        try:
            alone = SLOT.fullmatch(node.value)
            if alone and alone[1] in self._members:
                return self._value(alone, node.at, bound).under(node.key_at)
            return self._joined(node, bound)
        except Fault as fault:
            if fault.code != "bad-each":
                raise
            return _failed(node.under(node.key_at), fault)

    def _mapping(self, node: Node, bound: Bound) -> Node:
        if not any("<" in key for key in node.value):
            return node.holding({key: self._fill(child, bound) for key, child in node.items()})
        found = [
            (name, inner.keys() - bound.keys(), self._fill(child, inner))
            for key, child in node.items()
            for name, inner in self._keys(key, child, bound)
        ]
        # A key that names fewer sets is more exact. It goes over the other, and takes its place.
        done: dict[str, tuple[int, set[str], Node]] = {}
        for place, (name, sets, child) in sorted(enumerate(found), key=lambda f: -len(f[1][1])):
            if name in done:
                place, wider, under = done[name]
                if not sets < wider:
                    help = "rename a member, or give the two keys different fixed parts"
                    message = f'"{name}" is written out twice'
                    raise Fault("duplicate-key", message, help, child.key_at, on_key=True)
                child = merge(under, child, lambda old, path: old)
            done[name] = place, sets, child
        return node.holding({name: done[name][2] for name in sorted(done, key=done.__getitem__)})

    def _joined(self, node: Node, bound: Bound) -> Node:
        used: list[Node] = []

        def text(slot: re.Match[str]) -> str:
            if slot[1] not in self._members:
                return slot[0]
            used.append(part := self._value(slot, node.at, bound))
            if isinstance(part.value, dict | list | None):
                message = f"{slot[0]} is not text or a number, so it can't be part of a text"
                raise Fault("bad-each", message, "make it the whole value", node.at)
            return str(part.value)

        joined = Node(SLOT.sub(text, node.value), node.at, final=True).under(node.key_at)
        if not used:
            return node
        # As with interpolations, the first part decides where a path starts.
        first = SLOT.match(node.value)
        joined.parts = (used[0] if first and first[2] else node, node, *used)
        fault = next((each.fault for each in joined.parts if each.fault), None)
        return _failed(joined, fault) if fault else joined

    def _value(self, slot: re.Match[str], at: Mark | None, bound: Bound) -> Node:
        if slot[1] not in bound:
            message = f'{slot[0]} is used where no single member of "{slot[1]}" is meant'
            help = f"put <{slot[1]}> in the stage's name, or use it in a list or in a mapping's key"
            raise Fault("bad-each", message, help, at)
        member = bound[slot[1]]
        if not slot[2]:
            return Node(member.name.value, at, final=True)
        node, rest = member.values.nearest(tuple(slot[2][1:].split(".")))
        if rest and not node.fault:
            raise self._lacking(slot, member, node, at)
        if slot[0] in self._active:
            message = "values of each form a cycle: " + " -> ".join([*self._active, slot[0]])
            raise Fault("bad-each", message, "give one of them a value of its own", node.at)
        self._spend(node.size, node)
        self._active.append(slot[0])
        try:
            return self._fill(node, bound)
        finally:
            self._active.pop()

    def _lacking(self, slot: re.Match[str], member: Member, node: Node, at: Mark | None) -> Fault:
        path = tuple(slot[2][1:].split("."))
        help = suggest(path[-1], (str(key) for key, _ in node.items()), "Keys")
        if all(each.values.nearest(path)[1] for each in self._members[slot[1]]):
            known = {key for each in self._members[slot[1]] for key, _ in each.values.items()}
            help = suggest(path[0], known, "Keys")
            return Fault("bad-each", f'no member of "{slot[1]}" has "{slot[2][1:]}"', help, at)
        written = f", at {member.name.at.location()}" if member.name.at else ""
        message = f'the member "{member.name.value}" of "{slot[1]}" has no "{slot[2][1:]}"'
        return Fault("bad-each", message, f"give it one{written}. {help}", at)

    def _explain(self, failed: Node) -> None:
        """Say why an interpolation can't see what `each` writes."""
        fault = failed.fault
        if fault is None or fault.code not in ("unknown-reference", "bad-interpolation"):
            return
        inside = " ".join(re.findall(r"\$\{[^}]*", failed.value))
        named = re.findall(r"(?:stages\.|\.\.)([\w-]+)", inside)
        if sets := self._in(inside, {}):
            fault.message = f"<{sets[0]}> can't be used inside ${{...}}, which is resolved first"
            fault.help = f"give each member the value as a key, and write <{sets[0]}.KEY>"
        elif name := next((each for each in named if each in self.templates), None):
            fault.message = f'${{...}} can\'t name "{name}", which each writes out later'
            fault.help = "refer to the value itself, as ${each.SET.MEMBER.KEY} or ${vars.NAME}"


def _interpolated(node: Node) -> bool:
    """Whether a value failed for its own text, which an error may have to explain."""
    return node.fault is not None and node.fault.code != "unset-variable"


def _failed(node: Node, fault: Fault) -> Node:
    node.fault, node.pending = fault, True
    return node


def _members(name: str, node: Node) -> Iterator[Member]:
    if not re.fullmatch(r"[\w-]+", name):
        help = "use letters, digits, _ and -, with no angle brackets"
        raise Fault("bad-each", f'"{name}" can\'t be the name of a set', help, node.key_at)
    if not isinstance(sound(node).value, dict | list | None):
        message = f'the set "{name}" is neither a list nor a mapping'
        raise Fault("bad-each", message, _SHAPE, node.at, ("each", name))
    listed, seen = isinstance(node.value, list), set()
    for key, item in node.items():
        path = ("each", name, key)
        if sound(item).value is None:
            continue
        own = item if listed else Node(key, item.key_at, final=True)
        # Hydra prints such a key as `false`, and a dict's key has become text by now.
        quoted = own.at is not None and own.at.written()[:1] in ("'", '"')
        if str(own.value).lower() in ("true", "false") and not quoted:
            message = f'the set "{name}" has the boolean {str(own.value).lower()} as a member'
            help = "Hydra reads no, yes, on and off as booleans: put quotes around the name"
            raise Fault("bad-key", message, help, own.at, path, True)
        if isinstance(own.value, dict | list) or not (listed or isinstance(item.value, dict)):
            kind = "a name" if listed else "a mapping, or null to leave it out"
            message = f'a member of "{name}" must be {kind}'
            raise Fault("bad-each", message, _SHAPE, item.at, path)
        if own.value in seen:
            message = f'the set "{name}" has "{own.value}" twice'
            raise Fault("duplicate-key", message, "remove one of them", own.at, path)
        seen.add(own.value)
        yield Member(own, Node({}, item.at) if listed else item)
