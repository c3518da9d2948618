from __future__ import annotations

import math
from collections.abc import Collection
from typing import Annotated, Any

import numpy as np
import pydantic

from feedline.contract import Chunk, Stream, register
from feedline.data.columns import Spans, Table, to_list
from feedline.data.fields import ANY, Field, Fields
from feedline.errors import DataError
from feedline.stages.transforms._decode_options import Side, kind_named, need_extra
from feedline.stages.transforms._referred import Referrer, is_encoded, streamed
from feedline.stages.transforms._segments import plain_number
from feedline.stages.transforms.cache import Cache

Shape = Annotated[list[Side], pydantic.Field(min_length=2, max_length=2)]

_VERSION = 1
_SIZE = dict.fromkeys(("width", "height"), Field("array", "int64"))
_DURATION = {"duration": Field("array", "float64")}
_FIELDS = {"image": _SIZE, "mask": _SIZE, "audio": _DURATION, "video": _DURATION | _SIZE}


@register("measure")
class Measure(Cache):
    """Add the `duration`, `width` and `height` of images, audio or video, for the plan to use.

    They come from headers where those can be trusted, are found once, and are stored as `cache`
    stores. A field that the input has already is kept as it is. Sizes are those of the upright
    picture, and `duration` is in seconds, from the sample's `offset` on.
    """

    class Config(Cache.Config):
        field: str = pydantic.Field(description="The field with the bytes, or a file's path.")
        base: str | None = pydantic.Field(
            None, description="Where paths in the field start. Default: beside the row's file."
        )
        shapes: list[Shape] = pydantic.Field(
            [],
            description="Each [height, width] that batches may have. Adds shape, the nearest in "
            "aspect and then in area, as text such as 16x32.",
        )

    incidental = frozenset({"base"})
    examples = ({"field": "image", "shapes": [[2, 4], [4, 2]]},)

    def describe(self) -> Stream:
        name, known = self.config.field, self.inputs[0].stream.fields
        field = self.need(name, "field")
        if field.kind == "array" and len(field.shape) < 2:
            message = f'cannot measure "{name}", which is {field}'
            raise self.fault("bad-field", message, "name a field of bytes or paths", "field")
        if self.config.shapes and "shape" in known:
            message = 'would add "shape", which its input has already'
            raise self.fault("field-clash", message, "rename that field first", "shapes")
        if self.config.shapes and self._kind == "audio":
            message = f'cannot give a shape to "{name}", which is audio'
            raise self.fault("bad-field", message, "leave shapes out", "shapes")
        return super().describe()

    def demand(self, names: set[str]) -> set[str]:
        return super().demand(names) | names & {ANY}

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        if names is None and ANY in self.stream.fields:
            return {**self.upstream.read(chunk, None), **super().read(chunk, self._held)}
        return super().read(chunk, names)

    def _fields(self) -> Fields:
        return {**self.inputs[0].stream.fields, **(self._held or self._added)}

    def _chosen(self) -> list[str]:
        return list(self._added)

    def _own_steps(self) -> list[Any]:
        return [["measure", _VERSION, self.config.field, self.config.shapes]]

    def _takes(self, name: str) -> bool:
        return name in self._added

    def _held_fields(self) -> dict[str, Field]:
        """Where the name told nothing, leave out what applies to none of the files."""

        def applies(name: str) -> bool:
            return any(stored.any(name) for stored in self._stored.values())

        fields = self._added.items()
        found = {n: field for n, field in fields if self._kind or n == "shape" or applies(n)}
        return found or self._added

    def _compute(self, rows: Chunk) -> Table:
        from feedline.formats.media import headers

        def facts(value: Any) -> headers.Facts:
            if not is_encoded(value):
                return headers.of_value(value, self._kind)
            with streamed(value, 1 << 15) as stream:
                return headers.read(stream, self._kind)

        name, known, referrer = self.config.field, self.inputs[0].stream.fields, Referrer(self)
        need_extra(self, self._kind or "")
        offset = ["offset"] * ("offset" in known and "duration" in self._added)
        table = self.upstream.read(rows, None if ANY in known else [name, *offset])
        if name not in table:
            raise DataError(f'the sample has no field "{name}"')
        source, subject = self.context.sources[rows.source[0]], f'{self}: cannot measure "{name}"'
        found = [
            referrer.use(value, (source, row), subject, facts)
            for value, row in zip(to_list(table[name]), rows.row.tolist(), strict=True)
        ]
        seconds, heights, widths = map(np.array, zip(*found, strict=True))
        if "offset" in table and "duration" in self._added:
            seconds = np.array(list(map(_from_offset, seconds, to_list(table["offset"]))))
        made: Table = {"height": Spans.of(heights), "width": Spans.of(widths)}
        made["duration"] = Spans.of(seconds)
        if self.config.shapes:
            made["shape"] = [_nearest(self.config.shapes, *each[1:]) for each in found]
        # Only now does a function's sample show which fields it has.
        return {name: table.get(name, made[name]) for name in self._added}

    @property
    def _kind(self) -> str | None:
        return kind if (kind := kind_named(self.config.field)) in _FIELDS else None

    @property
    def _added(self) -> dict[str, Field]:
        fields = _FIELDS[self._kind or "video"] | {"shape": Field("text")}
        known = {*self.inputs[0].stream.fields, *["shape"] * (not self.config.shapes)}
        return {name: field for name, field in fields.items() if name not in known}


def _from_offset(seconds: float, offset: Any) -> float:
    if (offset := plain_number(offset)) is None or not seconds:
        return seconds
    if not (isinstance(offset, int | float) and 0 <= offset < seconds):
        raise DataError(f"its offset, {offset!r:.50}, is not within its {seconds:g} seconds")
    return seconds - offset


def _nearest(shapes: list[list[int]], height: int, width: int) -> str:
    """Of shapes with the same aspect, the nearest in area wins."""
    if not height * width:
        raise DataError("it has no picture, and so no shape")

    def distance(shape: list[int]) -> tuple[float, float]:
        down, across = math.log(shape[0] / height), math.log(shape[1] / width)
        return round(abs(down - across), 9), abs(down + across)

    return "{}x{}".format(*min(shapes, key=distance))
