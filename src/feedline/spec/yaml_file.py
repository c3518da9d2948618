"""Read one YAML file into nodes.

The tree is built from PyYAML's events, because its constructors guess types, drop duplicate keys
and positions, and recurse without a limit.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from feedline.errors import KeyPath, suggest
from feedline.spec.memo import remembered
from feedline.spec.source import LINE_BREAK, STORAGE_OPTIONS, Mark, Source
from feedline.spec.tree import MAX_DEPTH, MAX_EXPANSION, Fault, Node, too_deep, too_large, typed
from feedline.util.text import decoded, encoding_of

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_TAGS: dict[str, type] = {"int": int, "float": float, "bool": bool, "null": type(None)}
_STRICT_HEADER = re.compile(rb"\s*#\s*@package +\S+[ \t\r]*(\n|$)")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")


@dataclass
class YamlFile:
    tree: Node
    package: str | None
    """What the `# @package` header says."""
    faults: list[Fault]
    hidden_header: Mark | None = None
    """Where the header is, if Hydra, which is stricter, would pass over it or refuse it."""


@remembered
def load(path: Path, name: str) -> YamlFile:
    """Read a file that holds a mapping, or nothing. `name` is how messages call it."""
    return parse(_bytes(path, name), name)


def parse(raw: bytes, name: str) -> YamlFile:
    source = Source(name, _text(raw, name))
    if found := _UNPRINTABLE.search(source.text):
        message = f"the control character U+{ord(found[0]):04X} is not allowed in YAML"
        raise Fault("yaml-syntax", message, "delete it", _end_of(source, found.start()))
    parser = _Parser(source)
    try:
        tree = parser.document()
    except yaml.MarkedYAMLError as error:
        raise _syntax(error, source) from None
    source.parsed = True
    header = re.match(r"(?:[ \t]*(?:#.*|---)?\r?\n)*?[ \t]*#\s*@package[ \t]+(\S+)", source.text)
    if not header:
        return YamlFile(tree, None, parser.faults)
    hidden = None if _STRICT_HEADER.match(raw) else _end_of(source, header.start(1))
    return YamlFile(tree, header[1], parser.faults, hidden)


def _bytes(path: Path, name: str) -> bytes:
    at = Mark(Source(name, ""))
    try:
        return path.read_bytes()
    except FileNotFoundError:
        near = [p.name for p in path.parent.glob("*.y*ml")]
        help = suggest(path.name, near, "YAML files there") if near else f"looked for {path}"
        raise Fault("missing-file", "there is no such file", help, at) from None
    except (OSError, ValueError) as error:
        message = f"the file can't be read: {getattr(error, 'strerror', error)}"
        raise Fault("unreadable-file", message, "name a YAML file that you may read", at) from None


def _text(raw: bytes, name: str) -> str:
    try:
        return decoded(raw)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding_of(raw), "replace")
        at = _end_of(Source(name, decoded(raw, "replace")), len(before))
        message = "this is not UTF-8 or UTF-16 text"
        raise Fault("bad-encoding", message, "save the file as UTF-8", at) from None


def _end_of(source: Source, offset: int) -> Mark:
    lines = LINE_BREAK.split(source.text[:offset])
    line, column = len(lines) - 1, len(lines[-1])
    return Mark(source, line, column, line, column + 1)


def _syntax(error: yaml.MarkedYAMLError, source: Source) -> Fault:
    mark = error.problem_mark
    unclosed = error.context_mark and re.search("flow|quoted|simple key", error.context or "")
    if mark is None or (
        unclosed and ("simple key" in str(error.context) or mark.index >= len(source.text.rstrip()))
    ):
        mark = error.context_mark
    line, column = (mark.line, mark.column) if mark else (0, 0)
    text = source.lines[line] if line < len(source.lines) else ""
    at = Mark(source, line, column, line, column + 1)
    if "nesting" in str(error.problem):
        return too_deep(at)
    if re.match(r" *\t", text):
        return Fault("tab-indent", "YAML can't be indented with tabs", "use spaces", at)
    if text[max(column - 1, 0) : column + 1] == "${" or text[column:].startswith("${"):
        help = 'inside {...} or [...], put quotes around an interpolation: "${vars.x}"'
    elif "escape" in str(error.problem) or "hexdecimal" in str(error.problem):
        help = "a backslash is special in double quotes; use single quotes"
    elif spaced := [n for n, above in enumerate(source.lines[: line + 1]) if "\xa0" in above]:
        help = f"line {spaced[-1] + 1} has a no-break space; type a plain space in its place"
    elif text.startswith("```"):
        help = "delete the Markdown fence"
    elif unclosed and error.context_mark:
        start = error.context_mark.line + 1
        help = f"check the colon, commas, quotes and brackets of what starts on line {start}"
    else:
        help = 'check the indentation, and put quotes around text that has ": " or a leading symbol'
    message = "not valid YAML: " + ", ".join(filter(None, [error.context, error.problem]))
    return Fault("yaml-syntax", message, help, at)


@dataclass
class _Parser:
    source: Source
    faults: list[Fault] = field(default_factory=list)
    anchors: dict[str, Node] = field(default_factory=dict)
    expansion: int = 0

    def document(self) -> Node:
        self.next = _Loader(self.source.text).get_event
        self.next()
        tree = Node({}, Mark(self.source))
        while isinstance(start := self.next(), yaml.DocumentStartEvent):
            node = self.node(self.next(), ())
            self.next()
            if node.value is None:
                continue
            if tree.value:
                message = "a second YAML document starts here"
                help = "keep one spec in a file; one spec can have several outputs"
                raise Fault("several-documents", message, help, self.mark(start))
            if not isinstance(node.value, dict):
                message = "the top level must be a mapping of keys to values"
                raise Fault("not-a-mapping", message, 'a spec starts with "stages:"', node.at)
            tree = node
        return tree

    def mark(self, event: Any, last: Any = None) -> Mark:
        start, end = event.start_mark, (last or event).end_mark
        return Mark(self.source, start.line, start.column, end.line, end.column)

    def node(self, event: Any, path: KeyPath) -> Node:
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self.alias(event)
        if kind is yaml.ScalarEvent:
            node = Node(self.scalar(event, path), self.mark(event))
        elif len(path) >= MAX_DEPTH:
            raise too_deep(self.mark(event))
        else:
            if event.tag not in (None, "!", _STANDARD + "map", _STANDARD + "seq"):
                self.bad_tag(event, path)
            self.anchors.pop(event.anchor, None)
            node = (self.mapping if kind is yaml.MappingStartEvent else self.sequence)(event, path)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def alias(self, event: Any) -> Node:
        if event.anchor not in self.anchors:
            message = "this alias has no finished anchor above it"
            help = "define it first with &NAME, or put quotes around text that starts with *"
            raise Fault("unknown-anchor", message, help, self.mark(event))
        node = self.anchors[event.anchor]
        self.expansion += node.size
        if self.expansion > MAX_EXPANSION:
            raise too_large("aliases", self.mark(event))
        return node.under(None)

    def scalar(self, event: Any, path: KeyPath) -> Any:
        text = event.value
        if event.tag is None:
            return text if event.style else typed(text or "null")
        name = event.tag.removeprefix(_STANDARD)
        value = typed(text or "null")
        if name == "float" and type(value) is int:
            return float(text)
        if type(value) is _TAGS.get(name):
            return value
        if name not in ("str", "!"):
            self.bad_tag(event, path)
        return text

    def bad_tag(self, event: Any, path: KeyPath) -> None:
        message = f"the tag {event.tag.replace(_STANDARD, '!!')} can't be used on this value"
        help = "a spec is plain data: remove the tag, or put quotes around text that starts with !"
        self.faults.append(Fault("unsupported-tag", message, help, self.mark(event), path))

    def sequence(self, start: Any, path: KeyPath) -> Node:
        items: list[Node] = []
        while type(event := self.next()) is not yaml.SequenceEndEvent:
            items.append(self.node(event, (*path, len(items))))
        return Node(items, self.mark(start, event))

    def mapping(self, start: Any, path: KeyPath) -> Node:
        children: dict[str, Node] = {}
        written: dict[str, Mark] = {}
        while type(event := self.next()) is not yaml.MappingEndEvent:
            at = self.mark(event)
            key = self.key(event, at)
            merging = key == "<<" and not getattr(event, "style", None)
            child = self.node(self.next(), path if merging else (*path, key))
            if STORAGE_OPTIONS.fullmatch(key):
                child.hide()
            if merging:
                for name, inherited in self.merged(child, at, path):
                    children.setdefault(name, inherited)
                if "<<" not in written:
                    written[key] = at
                    continue
            if key in written:
                if any(STORAGE_OPTIONS.fullmatch(str(step)) for step in path):
                    child.hide()
                message = (
                    f'"{key}" is given twice, on lines {written[key].line + 1} and {at.line + 1}'
                )
                help = "write <<: [*a, *b]" if merging else "remove or rename one of them"
                self.faults.append(Fault("duplicate-key", message, help, at, (*path, key), True))
                continue
            written[key] = child.key_at = at
            children[key] = child
        return Node(children, self.mark(start, event))

    def key(self, event: Any, at: Mark) -> str:
        if type(event) is yaml.ScalarEvent:
            if event.anchor:
                self.anchors[event.anchor] = Node(event.value, at)
            if event.tag not in (None, _STANDARD + "str", _STANDARD + "merge"):
                self.bad_tag(event, (event.value,))
            return str(event.value)
        if type(event) is yaml.AliasEvent and isinstance(text := self.alias(event).value, str):
            return text
        raise Fault("bad-key", "a key must be text", "put quotes around it", at)

    def merged(self, node: Node, at: Mark, path: KeyPath) -> list[tuple[str, Node]]:
        bases = node.value if isinstance(node.value, list) else [node]
        if all(isinstance(base.value, dict) for base in bases):
            return [item for base in bases for item in base.items()]
        message = "<< takes a mapping, or a list of mappings"
        self.faults.append(
            Fault("bad-merge", message, "write <<: *ANCHOR", at, (*path, "<<"), True)
        )
        return []
