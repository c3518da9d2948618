from __future__ import annotations

import io
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import pydantic

from feedline.contract import Chunk, Count, Layout, Stream, Transform, register
from feedline.data.columns import Spans, Table, to_list
from feedline.data.fields import ANY, Field, Fields
from feedline.data.samples import generator
from feedline.errors import DataError
from feedline.formats.tables import blobs
from feedline.stages.transforms._referred import referred
from feedline.storage.files import File
from feedline.storage.paths import Finder

if TYPE_CHECKING:
    from feedline.formats.media.images import Recipe

Side = Annotated[Count, pydantic.Field(le=1 << 15)]
Sides = Side | Annotated[list[Side], pydantic.Field(min_length=2, max_length=2)] | None
Range = Annotated[
    list[Annotated[float, pydantic.Field(gt=0)]], pydantic.Field(min_length=2, max_length=2)
]

_VERSION = 1
_KINDS = {
    "image": "image images img jpg jpeg png webp gif bmp tif tiff ppm pgm avif",
    "audio": "audio wav flac mp3 ogg opus",
    "json": "json jsn cls",
    "text": "text txt transcript",
    "npy": "npy",
}
_OPTIONS = {
    "image": {
        *("resize", "center_crop", "random_resized_crop", "scale", "ratio", "flip"),
        *("channels", "max_pixels"),
    },
    "audio": {"sample_rate", "mono", "offset", "duration"},
}
# Made by a call, since Python keeps the option's name for itself.
_As: Any = pydantic.create_model(  # type: ignore[call-overload]
    "_As",
    __base__=Transform.Config,
    **{
        "as": (
            Literal["image", "audio", "json", "text", "npy"] | None,
            pydantic.Field(None, description="What it holds. Default: as its name says."),
        )
    },
)


@register("decode")
class Decode(Transform):
    """Decode a field as an image, audio, JSON, text or a NumPy array.

    Images are uint8, channels first and upright; audio is float32, time first. The field holds a
    file's bytes, which may be gzipped, its path, or Hugging Face's struct of the two.
    """

    class Config(_As):
        field: str = pydantic.Field(description="The field with the bytes, or a file's path.")
        to: str | None = pydantic.Field(None, description="The result's name. Default: the same.")
        base: str | None = pydantic.Field(
            None, description="Where paths in the field start. Default: beside the row's file."
        )
        resize: Sides = pydantic.Field(
            None, description="Images: the shorter side, or [height, width]."
        )
        center_crop: Sides = pydantic.Field(
            None, description="Images: the side, or [height, width], to keep after resizing."
        )
        random_resized_crop: Sides = pydantic.Field(
            None, description="Images: resize a random part to this side, or [height, width]."
        )
        scale: Range = pydantic.Field(
            [0.08, 1.0], description="The least and greatest share of the area in that part."
        )
        ratio: Range = pydantic.Field(
            [3 / 4, 4 / 3], description="The least and greatest width / height of that part."
        )
        flip: bool | Annotated[float, pydantic.Field(ge=0, le=1)] = pydantic.Field(
            False, description="Images: the chance of a left-right flip; true is 0.5."
        )
        channels: Literal[1, 3, 4] = pydantic.Field(3, description="Images: grey, RGB or RGBA.")
        max_pixels: Count = pydantic.Field(
            1 << 27, le=178_000_000, description="Images: a larger one is a bad sample."
        )
        sample_rate: Count | None = pydantic.Field(
            None,
            le=1_000_000,
            description="Audio: resample to this. Default: keep each file's rate, and give it in "
            "FIELD_sample_rate.",
        )
        mono: bool = pydantic.Field(True, description="Audio: average the channels.")
        offset: str | None = pydantic.Field(
            None, description="Audio: the field with the start in seconds. Default: offset, if any."
        )
        duration: str | None = pydantic.Field(
            None,
            description="Audio: the field with the length in seconds. Default: duration, for a "
            "sample with an offset.",
        )

        @property
        def kind(self) -> str | None:
            # The last word decides, as in seg.png and json.gz, unless it says nothing.
            words = reversed(re.split(r"[\W_]+", self.field.lower()))
            named = (kind for word in words for kind in _KINDS if word in _KINDS[kind].split())
            return getattr(self, "as") or next(named, None)

        @pydantic.model_validator(mode="after")
        def _check_kind(self) -> Self:
            if self.kind is None:
                raise ValueError(f'say what "{self.field}" holds with as: {", ".join(_KINDS)}')
            for kind, options in _OPTIONS.items():
                if kind != self.kind and (odd := options & self.model_fields_set):
                    raise ValueError(f"{min(odd)} is for as: {kind}, but this is {self.kind}")
            if self.random_resized_crop and (self.resize or self.center_crop):
                raise ValueError("random_resized_crop takes the place of resize and center_crop")
            if {"scale", "ratio"} & self.model_fields_set and not self.random_resized_crop:
                raise ValueError("scale and ratio need random_resized_crop")
            if not self.scale[0] <= self.scale[1] <= 1 or self.ratio[0] > self.ratio[1]:
                raise ValueError("scale and ratio are [least, greatest], and scale is at most 1")
            return self

    incidental = frozenset({"base"})
    examples = ({"field": "text", "as": "text", "to": "words"},)

    def reads(self) -> Collection[str] | None:
        config, known = self.config, self.inputs[0].stream.fields
        if config.kind != "audio":
            return [config.field]
        if ANY in known and not (config.offset and config.duration):
            return None
        offset = config.offset or ("offset" if "offset" in known else None)
        duration = config.duration or ("duration" if offset and "duration" in known else None)
        return [name for name in (config.field, offset, duration) if name]

    def removes(self) -> Collection[str]:
        return [self.config.field]

    def writes(self) -> Fields:
        config, field = self.config, Field()
        if config.kind == "text":
            field = Field("text")
        elif config.kind == "audio" and config.mono:
            field = Field("array", "float32", (None,))
        elif config.kind == "image" and (size := self._size):
            field = Field("array", "uint8", (config.channels, *size))
        if config.kind == "audio" and not config.sample_rate:
            return {self._to: field, f"{self._to}_sample_rate": Field("array", "int64")}
        return {self._to: field}

    @property
    def random(self) -> bool:
        return bool(self.config.random_resized_crop or 0 < self._flip < 1)

    def fingerprint(self) -> Any:
        return _VERSION

    def describe(self) -> Stream:
        config, field = self.config, self.need(self.config.field, "field")
        if field.kind == "array" and not (config.kind == "image" and len(field.shape) > 1):
            message = f'cannot decode "{config.field}", which is {field} already'
            raise self.fault("bad-field", message, "name a field of bytes or paths", "field")
        return super().describe()

    def open(self) -> None:
        folder = self.context.folder(("stages", self.name, "base"))
        self._base = self.config.base and Finder({}, None).absolute(self.config.base, folder)
        self._root = self.context.folder(("stages", self.name))
        if self.config.kind == "audio":
            try:
                import feedline.formats.media.audio  # noqa: F401
            except (ImportError, OSError) as error:
                message, help = f"cannot decode audio: {error}", 'pip install "feedline[audio]"'
                raise self.fault("missing-extra", message, help) from error

    def layout(self, layout: Layout) -> Layout:
        if self.config.mono:
            return layout
        return replace(layout, variable=(*layout.variable, self._to))

    def compute(self, table: Table, chunk: Chunk) -> Table:
        if self.config.field not in table:
            raise DataError(f'the sample has no field "{self.config.field}"')
        kind = self.config.kind
        if kind == "image":
            return self._images(table, chunk)
        if kind == "audio":
            return self._sounds(table, chunk)
        parsers: Any = {"text": blobs.text, "json": blobs.from_json, "npy": blobs.from_npy}
        return {self._to: list(self._each(table, chunk, lambda _, v: parsers[kind](_bytes(v))))}

    def _images(self, table: Table, chunk: Chunk) -> Table:
        from feedline.formats.media import images

        recipe, size = self._recipe(), self._size
        seeds = self.seeds(chunk) if recipe.random_crop or recipe.flip else []

        def decode(at: int, value: Any) -> Any:
            return images.decode(_bytes(value), recipe, generator(seeds[at]) if seeds else None)

        if size is None:
            return {self._to: [each.copy() for each in self._each(table, chunk, decode)]}
        out = np.empty((chunk.row_count, recipe.channels, *size), np.uint8)
        for at, pixels in enumerate(self._each(table, chunk, decode)):
            out[at] = pixels
        return {self._to: Spans.of(out)}

    def _sounds(self, table: Table, chunk: Chunk) -> Table:
        from feedline.formats.media import audio

        config, nothing = self.config, [None] * chunk.row_count
        for name in filter(None, (config.offset, config.duration)):
            if name not in table:
                raise DataError(f'the sample has no field "{name}"')
        starts = to_list(table.get(config.offset or "offset", nothing))
        lengths = to_list(table.get(config.duration or "duration", nothing))

        def decode(at: int, value: Any) -> Any:
            duration = lengths[at] if config.duration or starts[at] is not None else None
            options = _number(starts[at]), _number(duration), config.mono, config.sample_rate
            # By path, only the seconds that are wanted are read.
            if type(value) is File and not value.name.lower().endswith(".gz"):
                return audio.decode(value.path, *options)
            return audio.decode(io.BytesIO(_bytes(value)), *options)

        found = list(self._each(table, chunk, decode))
        made: Table = {self._to: [samples for samples, _ in found]}
        if not config.sample_rate:
            rates = np.array([rate for _, rate in found], np.int64)
            made[f"{self._to}_sample_rate"] = Spans.of(rates)
        return made

    def _each(self, table: Table, chunk: Chunk, decode: Callable[[int, Any], Any]) -> Iterator[Any]:
        """Yield what `decode` makes of each row's bytes or file."""
        name, kind = self.config.field, self.config.kind
        sources, rows = chunk.source.tolist(), chunk.row.tolist()
        for at, value in enumerate(to_list(table[name])):
            subject, is_path = f'"{name}"', kind not in ("text", "json")
            try:
                if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
                    value, is_path = value.get("bytes") or value.get("path"), True
                if isinstance(value, bytearray | memoryview):
                    value = bytes(value)
                if isinstance(value, str) and is_path:
                    source = self.context.sources[sources[at]]
                    value = referred(value, source, rows[at], self._base, self._root)
                    subject += f" ({value})"
                elif not isinstance(value, bytes | str) and (kind != "image" or value is None):
                    got = "null" if value is None else f"of type {type(value).__name__}"
                    raise DataError(f"it is {got}, and not bytes or a path")
                yield decode(at, value)
            except DataError as error:
                raise DataError(f"cannot decode {subject}: {error}") from error.__cause__

    def _recipe(self) -> Recipe:
        from feedline.formats.media.images import Recipe

        config = self.config
        return Recipe(
            channels=config.channels,
            max_pixels=config.max_pixels,
            resize=config.resize if isinstance(config.resize, int) else _pair(config.resize),
            center_crop=_pair(config.center_crop),
            random_crop=_pair(config.random_resized_crop),
            scale=tuple(config.scale),
            ratio=tuple(config.ratio),
            flip=self._flip,
        )

    @property
    def _to(self) -> str:
        return str(self.config.to or self.config.field)

    @property
    def _flip(self) -> float:
        return 0.5 if self.config.flip is True else float(self.config.flip)

    @property
    def _size(self) -> tuple[int, int] | None:
        """The height and width of every image, if the options settle them."""
        config = self.config
        exact = config.resize if isinstance(config.resize, list) else None
        return _pair(config.center_crop or config.random_resized_crop or exact)


def _pair(sides: Any) -> tuple[int, int] | None:
    return (sides, sides) if isinstance(sides, int) else sides and (sides[0], sides[1])


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _bytes(value: Any) -> Any:
    if isinstance(value, File):
        if value.size > blobs.MOST_BYTES:
            raise DataError(f"it is larger than {blobs.MOST_BYTES >> 20} MiB, the limit")
        value = value.read()
    return blobs.unpacked(value) if isinstance(value, bytes) else value
