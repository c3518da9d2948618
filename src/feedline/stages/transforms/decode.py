from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from feedline.contract import Chunk, Layout, Stage, Stream, Transform, register
from feedline.contract.hooks import CorrectedOrder
from feedline.contract.stalls import followed
from feedline.data.columns import CODES, Column, Spans, Table, to_list
from feedline.data.fields import Field, Fields, find
from feedline.data.samples import generator
from feedline.errors import DataError
from feedline.formats.media.framing import CutShort
from feedline.formats.media.geometry import Recipe, Size
from feedline.formats.media.stacking import Stack, Unscaled
from feedline.formats.tables import blobs
from feedline.stages.transforms._decode_options import PICTURES, DecodeConfig, need_extra
from feedline.stages.transforms._media_rows import Row, is_several, rows_of
from feedline.stages.transforms._referred import Referrer, content, encoded, is_null, streamed
from feedline.stages.transforms._segments import (
    segment_fields,
    segments,
    sounds_wanted,
    warn_of_lost_fields,
)

_VERSION = 1
_TIMED = ("audio", "video")
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "text": blobs.text,
    "json": blobs.from_json,
    "npy": blobs.from_npy,
}


_Work = tuple[Row, Recipe, np.random.Generator | None]


@register("decode")
class Decode(CorrectedOrder, Transform):
    """Decode a field as an image, a mask, audio, video, JSON, text or a NumPy array.

    Images are uint8, channels first and upright; masks are int64; audio is float32, time first;
    a video is a row of such images. The field holds a file's bytes, which may be gzipped, its
    path, Hugging Face's struct of the two, or a list of any of those.
    """

    class Config(DecodeConfig):
        pass

    incidental = frozenset({"base"})
    examples = (
        {"field": "text", "as": "text", "to": "words"},
        {"field": "image", "as": "mask", "random_resized_crop": 2},
    )

    _corrected: str | None = None
    """The first sample that the first release gave at another length, or refused, or let by."""

    def reads(self) -> Collection[str] | None:
        config = self.config
        beside = [*config.masks, *["shape"] * bool(config.fit)]
        timing = segment_fields(self) if config.kind in _TIMED else []
        return None if timing is None else [*self._names, *beside, *timing]

    def removes(self) -> Collection[str]:
        return self._names

    def writes(self) -> Fields:
        config, field = self.config, Field()
        kind, size, channels = config.kind, config.size, config.recipe().channels
        if kind == "text":
            field = Field("text")
        elif kind == "audio" and config.mono:
            field = Field("array", "float32", (None,))
        elif kind == "image" and size:
            field = Field("array", "uint8", (channels, *size))
        elif kind == "mask" and size:
            field = Field("array", "int64", (channels, *size) if channels > 1 else size)
        elif kind == "video" and size:
            field = Field("array", "uint8", (config.frames, channels, *size))
        made = {config.result: field}
        if kind == "video":
            made[f"{config.result}_length"] = Field("array", "int64")
        made |= dict.fromkeys(config.masks, Field("array", "int64", size) if size else Field())
        if kind == "audio" and not config.sample_rate:
            made[f"{config.result}_sample_rate"] = Field("array", "int64")
        # Or a batch would be a tensor whenever it happened to hold no null.
        return dict.fromkeys(made, Field("object")) if config.optional else made

    @property
    def random(self) -> bool:
        config = self.config
        return bool(config.random_resized_crop or 0 < config.chance < 1 or config.clip == "random")

    def fingerprint(self) -> Any:
        return _VERSION

    def corrections(self) -> Mapping[int, str]:
        fault = "it read only a part of some recordings, and began some segments wrongly"
        return {1: fault} if self._kind == "audio" else {}

    def touched(self, held: Sequence[Chunk], asked: Collection[str]) -> str | None:
        for chunk in (each.lowered("samples") for each in held):
            for at in np.flatnonzero(np.isin(chunk.source, self.source_ids)).tolist():
                with suppress(DataError):
                    self.results(chunk[at : at + 1])
        return self._corrected

    def describe(self) -> Stream:
        config = self.config
        named = [(name, ("field",)) for name in self._names]
        for name, option in (*named, *((n, ("masks", at)) for at, n in enumerate(config.masks))):
            field = self.need(name, *option)
            pixels = config.kind in ("image", "mask") and len(field.shape) > 1
            if field.kind == "array" and not pixels:
                message = f'cannot decode "{name}", which is {field} already'
                raise self.fault("bad-field", message, "name a field of bytes or paths", *option)
        if config.fit and not find(self.inputs[0].stream.fields, "shape"):
            message, help = 'needs the field "shape"', "put a measure stage with shapes before it"
            raise self.fault("unknown-field", message, help, "fit")
        if other := self._drawn_apart():
            image, mask = (self, other) if config.kind == "image" else (other, self)
            message = f'makes other random draws than "{other.name}", so masks miss their images'
            help = f'put masks: [{mask.config.names[0]}] on "{image.name}", in place of the other'
            self.warn("unpaired-mask", message, help)
        return super().describe()

    def open(self) -> None:
        self._referrer = Referrer(self)
        need_extra(self, self._kind)
        if self._kind in _TIMED:
            warn_of_lost_fields(self)

    def layout(self, layout: Layout) -> Layout:
        config = self.config
        if not config.mono:
            return replace(layout, variable=(*layout.variable, config.result))
        pictures = [config.result, *config.masks] if config.kind in PICTURES else []
        return replace(layout, pictures=(*layout.pictures, *pictures))

    def compute(self, table: Table, chunk: Chunk) -> Table:
        config, kind = self.config, self._kind
        if kind in _PARSERS:
            return {config.result: self._parsed(table, chunk)}
        rows = rows_of(table, chunk, self._names, self.context.sources)
        if kind == "audio":
            return self._sounds(table, rows)
        recipe, count = config.recipe(), len(rows)
        recipes = [recipe] * count
        if config.fit:
            recipes = [replace(recipe, center_crop=_shape(s)) for s in to_list(table["shape"])]
        rngs = map(generator, self.seeds(chunk)) if self.random or recipe.flip else [None] * count
        work = list(zip(rows, recipes, rngs, strict=True))
        if kind == "image":
            return self._images(table, chunk, work)
        return self._videos(table, work) if kind == "video" else self._masks(work)

    def _parsed(self, table: Table, chunk: Chunk) -> Column:
        parse, values = _PARSERS[self._kind], to_list(table.get(self._names[0], []))
        # Such values are small, so looking each one over would cost more than parsing it.
        if set(map(type, values)) == {bytes}:
            with suppress(DataError):
                return [parse(blobs.unpacked(value)) for value in values]
        rows = rows_of(table, chunk, self._names, self.context.sources)
        found = [self._each(row, lambda value: parse(encoded(value))) for row in rows]
        return list(map(_delivered, found)) if self._kind == "npy" else found

    def _masks(self, work: list[_Work]) -> Table:
        from feedline.formats.media import masks

        def decode(recipe: Recipe, rng: Any, value: Any) -> Any:
            return masks.decode(content(value), recipe, rng)

        found = (
            self._each(row, partial(decode, recipe, rng)) for row, recipe, rng in followed(work)
        )
        return {self.config.result: self._column(self.config.result, found, len(work))}

    def _videos(self, table: Table, work: list[_Work]) -> Table:
        from feedline.formats.media import video

        config, lengths = self.config, []
        clips = (
            video.Clip(config.frames, config.fps, config.clip == "random", part)
            for part in segments(self, table, len(work))
        )

        def decode(clip: video.Clip, recipe: Recipe, rng: Any, value: Any) -> video.Video:
            with streamed(value, 1 << 20) as stream:
                return video.decode(stream, clip, recipe, rng)

        def frames() -> Iterator[Any]:
            for (row, recipe, rng), clip in zip(followed(work), clips, strict=True):
                found = self._each(row, partial(decode, clip, recipe, rng))
                lengths.append(_part(found, 1))
                yield _part(found, 0)

        made = {config.result: self._column(config.result, frames(), len(work))}
        name = f"{config.result}_length"
        return made | {name: self._column(name, iter(lengths), len(work))}

    def _images(self, table: Table, chunk: Chunk, rows: list[_Work]) -> Table:
        from feedline.formats.media import images, masks

        def decode(row: Row, recipe: Recipe, rng: Any, value: Any) -> images.Picture:
            picture = images.decode(content(value), recipe, rng)
            if picture.lost:
                message = (
                    f"keeps almost nothing of {row}, whose values are {picture.lost}, in 8 bits"
                )
                self.warn("lost-depth", message, "set as: mask to get the stored integers")
            # Or all of a list's images would be alive at their full size.
            if isinstance(row.value, list | tuple):
                return picture._replace(pixels=_delivered(picture.pixels))
            return picture

        def beside(row: Row, recipe: Recipe, picture: Any) -> Any:
            if type(picture) is type(row.value) is list and len(row.value) == len(picture):
                pairs = zip(row.parts(), picture, strict=True)
                return [beside(part, recipe, each) for part, each in pairs]
            if is_null(row.value) or isinstance(picture, images.Picture):
                return self._each(row, lambda value: masks.beside(content(value), recipe, picture))
            raise DataError(f'"{row.name}" must hold a mask for each image, and no more')

        labels = {
            name: rows_of(table, chunk, [name], self.context.sources) for name in self.config.masks
        }
        found: dict[str, list[Any]] = {name: [] for name in labels}

        def pixels() -> Iterator[Any]:
            for at, (row, recipe, rng) in enumerate(followed(rows)):
                picture = self._each(row, partial(decode, row, recipe, rng))
                for name, own in labels.items():
                    found[name].append(beside(own[at], recipe, picture))
                yield _part(picture, 0)

        made = {self.config.result: self._column(self.config.result, pixels(), len(rows))}
        return made | {name: self._column(name, iter(found[name]), len(rows)) for name in found}

    def _sounds(self, table: Table, rows: list[Row]) -> Table:
        from feedline.formats.media import audio

        def decode(row: Row, wanted: audio.Wanted, value: Any) -> audio.Sound:
            if isinstance(value, dict) and "array" in value:
                sound = audio.from_array(value, wanted)
            else:
                with streamed(value) as stream:
                    try:
                        sound = audio.decode(stream, wanted)
                    except CutShort:
                        # Of the formats that are checked, only WAV was from the start.
                        stream.seek(0)
                        if stream.read(4) != b"RIFF":
                            self._corrected = self._corrected or str(row)
                        raise
            if not sound.plain:
                self._corrected = self._corrected or str(row)
            if sound.unfinished:
                message = f"read {row}, an Ogg file with no end mark, which may be cut short"
                self.warn("unfinished-audio", message, "copy it again; if it is whole, remux it")
            return sound

        config = self.config
        parts = sounds_wanted(self, table, [row.origin[0] for row in rows])
        wanted = zip(followed(rows), parts, strict=True)
        found = [self._each(row, partial(decode, row, part)) for row, part in wanted]
        made: Table = {config.result: [_delivered(_part(each, 0)) for each in found]}
        if not config.sample_rate:
            name, rates = f"{config.result}_sample_rate", (_part(each, 1) for each in found)
            made[name] = self._column(name, rates, len(rows))
        return made

    def _each(self, row: Row, decode: Callable[[Any], Any]) -> Any:
        """Return what `decode` makes of a value's content or file; of a list, a list."""
        if is_several(row.value, self._kind):
            return [self._each(part, decode) for part in row.parts()]
        if row.filler or (self.config.optional and is_null(row.value)):
            return None
        subject, paths = f'cannot decode "{row.name}"', self._kind not in ("text", "json")
        return self._referrer.use(row.value, row.origin, subject, decode, paths)

    def _column(self, name: str, values: Iterator[Any], count: int) -> Column:
        """Copy arrays as they come, so that no more than a few whole images are alive at a time."""
        field, at = self._written[name], 0
        if field.kind != "array":
            return [_delivered(each, copy=True) for each in values]
        stack = Stack(np.empty((count, *(size or 0 for size in field.shape)), field.dtype))
        for at, value in enumerate(values):
            if isinstance(value, list):
                rest = (_delivered(each, copy=True) for each in chain([value], values))
                return [*stack.filled()[:at], *rest]
            stack.put(at, value)
        return Spans.of(stack.filled())

    def _drawn_apart(self) -> Stage | None:
        """Return the stage that crops or flips this one's images, or masks, by its own draws."""
        stage: Stage = self
        while self.random and len(stage.inputs) == 1:
            stage = stage.inputs[0]
            drawn = isinstance(stage, Decode) and stage.random
            if drawn and {stage.config.kind, self.config.kind} == {"image", "mask"}:
                return stage
        return None

    @cached_property
    def _kind(self) -> str:
        return str(self.config.kind)

    @property
    def _names(self) -> list[str]:
        """The fields to decode. Of a list, those that no sample has are passed over."""
        names: list[str] = self.config.names
        return [name for name in names if find(self.inputs[0].stream.fields, name)] or names[:1]


def _shape(value: Any) -> Size:
    if not (found := re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,4})", str(value))):
        raise DataError(f'its "shape" must be a height and width such as 16x32, not {value!r:.50}')
    return int(found[1]), int(found[2])


def _part(found: Any, at: int) -> Any:
    if isinstance(found, list):
        return [_part(each, at) for each in found]
    return found and found[at]


def _delivered(value: Any, copy: bool = False, inner: bool = False) -> Any:
    """Batching makes tensors of a column's arrays, but does not look inside a row's own list."""
    if isinstance(value, list):
        return [_delivered(each, copy, True) for each in value]
    if isinstance(value, Unscaled):
        value, copy = value.array(), False
    if not isinstance(value, np.ndarray):
        return value
    value = value.copy() if copy else value
    if inner and value.dtype.name in CODES:
        import torch

        return torch.from_numpy(value)
    return value
