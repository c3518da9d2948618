"""An expression in a stage's options: checked against its input, and computed on its samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from feedline.contract.nested import Pick, indexed
from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.data.columns import Spans, Table
from feedline.data.fields import Field, holds_ids
from feedline.data.offsets import Array
from feedline.data.values import as_named, keys_of
from feedline.errors import DataError, SpecError, suggest
from feedline.expressions import kinds, texts
from feedline.expressions.compute import DTYPES, computed
from feedline.expressions.syntax import Mistake, Node, Path, Span, parse
from feedline.util.words import printable

_LOOKED_AT = 1000
_WORDS = {"true": "True", "false": "False", "null": "None", "none": "None"}


class Expression:
    """Make one in `describe`, and call `open` when the stage opens.

    `option` is the key of its text. With `test`, its value is whether it holds.
    """

    def __init__(self, stage: Stage, text: str, *option: str, test: bool = False) -> None:
        self._stage, self._text, self._option = stage, text, option
        self._picks: dict[Path, Pick] = {}
        with self._located():
            self._tree = parse(text, test)
            self._paths = {node.value: node for node in self._tree.walk() if node.op == "field"}
            self.fields = {path.field: self._need(node) for path, node in self._paths.items()}
            """The fields that it names."""
            known = {
                p: kinds.of_path(node, self.fields[p.field]) for p, node in self._paths.items()
            }
            self.kind = kinds.checked(self._tree, known)
            for node in self._tree.walk():
                if node.op == "matches" and (fault := texts.pattern_fault(node.value)):
                    raise Mistake(node.span, f"has a bad pattern: {fault}", "patterns are RE2's")
        self._narrow = {
            path: dtype
            for path in self._paths
            if (dtype := self.fields[path.field].dtype) in ("float16", "float32")
            and not path.length
        }

    def open(self, index: bool = True) -> None:
        """With `index`, values inside fields are kept in the cache, for the plan to ask for."""
        for path in self._paths:
            if path.steps and not self.fields[path.field].computed_by:
                self._check_keys(path)
                if index:
                    self._picks[path] = indexed(self._stage, path, partial(self._pick, path))

    def like(self, earlier: Expression | None) -> Expression:
        """Keep what an expression of the same text has opened, since `describe` runs again."""
        if earlier and earlier._text == self._text:
            self._picks = earlier._picks
        return self

    @property
    def always_there(self) -> bool:
        """Whether the types alone tell that the value is never null."""
        return not self._may_be_null(self._tree)

    def values(self, chunk: Chunk, table: Table | None = None) -> Array:
        """Return a value for each sample: from `table`, or else from what the plan can look up."""
        count = len(chunk)
        try:
            columns = {path: self._column(path, chunk, table) for path in self._paths}
            parts = list(computed(self._tree, columns, self._narrow, count))
        except Mistake as error:
            raise DataError(f"{self._stage}: {self._quoted(error.span)} {error.message}") from None
        except OverflowError as error:
            raise DataError(f"{self._stage} cannot compute {self._text:.80}: {error}") from None
        plain = all(v.data.dtype != object and (v.there is None or v.there.all()) for _, v in parts)
        found = np.empty(count, DTYPES.get(self.kind, object) if plain else object)
        for rows, values in parts:
            if self.kind in kinds.NUMBERS and values.kind != self.kind:
                values = values._replace(data=values.data.astype(DTYPES[self.kind]))
            found[rows] = values.data if plain else values.objects()
        return found

    def _column(self, path: Path, chunk: Chunk, table: Table | None) -> Array:
        if table is None:
            return self._picks.get(path, partial(self._pick, path))(chunk)
        if (column := table.get(path.field)) is None:
            raise DataError(f'{self._stage}: the sample has no field "{path.field}"')
        if self._is_size(path) and isinstance(column, Spans):
            return column.lengths
        return self._followed(path, keys_of(column))

    def _pick(self, path: Path, chunk: Chunk) -> Array:
        if self._is_size(path):
            return self._stage.upstream.sizes(chunk, path.field)
        return self._followed(path, self._stage.upstream.values(chunk, path.field))

    def _is_size(self, path: Path) -> bool:
        field = self.fields[path.field]
        tokens = field.computed_by and holds_ids(path.field)
        return path.length and not path.steps and bool(field.shape or tokens)

    def _followed(self, path: Path, values: Array) -> Array:
        if path.steps or path.length:
            return texts.picked(values, path)
        return values if self.fields[path.field].kind in kinds.STRINGS else as_named(values)

    def _may_be_null(self, node: Node) -> bool:
        if node.op == "field":
            field = self.fields[node.value.field]
            steps = zip(node.value.steps, field.shape, strict=False)
            within = all(size and -size <= step < size for step, size in steps)
            return not (self._is_size(node.value) or (field.kind == "array" and within))
        if node.op in ("truth", "not", "is None", "compare", "among", "in", "matches"):
            return False
        divisor = node.args[1] if node.op in ("/", "//", "%") else None
        if divisor and not (divisor.op == "literal" and divisor.value):
            return True
        if node.op == "literal":
            return node.value is None
        return any(map(self._may_be_null, node.args[-1:] if node.op == "or" else node.args))

    def _check_keys(self, path: Path) -> None:
        """A misspelt key would be null in every row, and so pass for a strict test."""
        first = next(self._stage.upstream.candidates(), Chunk.empty())[:_LOOKED_AT]
        with suppress(DataError):
            values = self._stage.upstream.values(first, path.field)
            for at, step in enumerate(path.steps):
                holders = texts.picked(values, Path(path.field, path.steps[:at]))
                keys = {key for each in holders if isinstance(each, Mapping) for key in each}
                if keys and step not in keys:
                    message = (
                        f"asks for {self._quoted(self._paths[path].span)}, but none of the first "
                        f"{len(first):,} samples has the key {step!r}, so it is null there"
                    )
                    help = printable(suggest(step, map(str, keys), "Keys"))
                    self._stage.warn("absent-key", message, help, *self._option)
                    return

    def _need(self, node: Node) -> Field:
        name, steps = node.value.field, node.value.steps
        try:
            return self._stage.need(name, *self._option)
        except SpecError as error:
            [found] = error.diagnostics
            dotted = ".".join(map(str, [name, *steps]))
            if steps and dotted in self._stage.inputs[0].stream.fields:
                found = replace(found, help=f"for a name with a dot, write field({dotted!r})")
            elif name.lower() in _WORDS:
                found = replace(found, help=f"write {_WORDS[name.lower()]}")
            raise SpecError(replace(found, part=(self._text, *node.span))) from None

    @contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except Mistake as error:
            message = f"has a mistake: {self._quoted(error.span)} {error.message}"
            [found] = self._stage.fault(
                "bad-expression", message, error.help, *self._option
            ).diagnostics
            raise SpecError(replace(found, part=(self._text, *error.span))) from None

    def _quoted(self, span: Span) -> str:
        words = " ".join(self._text[slice(*span)].split())
        return f"`{printable(words[:60])}{'...' * (len(words) > 60)}`"
