from __future__ import annotations

import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from feedline.contract import register
from feedline.contract.hooks import Demands
from feedline.contract.indexed import remember
from feedline.data.columns import Column, Spans, Table, to_list
from feedline.data.fields import ANY, Field, Fields
from feedline.data.offsets import Array, Ints
from feedline.data.values import sizes_of
from feedline.errors import DataError
from feedline.formats.lists import kaldi_arks as arks
from feedline.formats.lists.kaldi_lists import write_table
from feedline.stages.sources._kaldi_folders import in_folder, of_files
from feedline.stages.sources._listed_paths import Anchor, ListSource, find_anchor
from feedline.storage.files import File
from feedline.storage.index.file import Unit, build_index
from feedline.storage.index.store import Store
from feedline.storage.index.writer import IndexWriter
from feedline.storage.urls import public
from feedline.util.keys import digest

_STEP = 1 << 16


@register("kaldi")
class Kaldi(Demands, ListSource):
    """A Kaldi data folder, or its list files, joined by utterance.

    `audio` is a path for a `decode` stage, which cuts it by `offset` and `duration` where there are
    `segments`. `feats` is the matrix from `feats.scp`. A pipe command is never run: reading that
    value is an error, and the other fields still work.

    Indexing holds the lists in memory, and reads each matrix's header unless `fields` leaves
    `feats` out. If `duration` is needed and no list has it, it is measured once from the audio
    headers, which needs `feedline[audio]`.
    """

    class Config(ListSource.Config):
        pass

    fields: Fields = {"key": Field("text"), ANY: Field()}

    _asked: Collection[str] = ()

    def demand(self, names: set[str]) -> set[str]:
        self._asked = names
        return names

    def hint(self, name: str) -> str:
        return ". Without utt2dur, name it in `fields` to have it measured." * (name == "duration")

    def units(self) -> list[Unit]:
        found = [each for pair in self.patterns() for each in self.matches(*pair)]
        folders = [in_folder(self.finder, path) for path, file in found if file is None]
        files = [file for _, file in found if file]
        if folders and files:
            raise DataError(
                f"path names both folders and files, such as {files[0]}. Name one kind."
            )
        return folders or of_files(files)

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        write_table(dict(zip(unit.tag, unit.files, strict=True)), self.config.encoding, out)

    def open(self) -> None:
        for at, index in enumerate(self._indexes):
            # An older index holds a segment with a channel as a bad row. Others stay valid.
            if index and index.bad_count and "channels" not in index.meta:
                scan = partial(self._scan, self._units[at])
                self._indexes[at] = build_index(digest([index.key, "channels"]), scan)
        super().open()
        store, wanted = self.store, self.config.fields or self.store.columns
        fields = {name: column.field for name, column in store.columns.items()}
        self._channels = np.array([index.meta.get("channels", False) for index in store.indexes])
        if any(self._channels):
            fields["channel"] = Field("array", "int64")
        for unit, index in zip(store.units, store.indexes, strict=True):
            has = {*index.parts[0]["columns"], *["channel"] * any(self._channels)}
            if lacking := (fields.keys() & set(wanted)) - has:
                raise DataError(
                    f'{unit} has no list that gives "{min(lacking)}", as the others do. Name the '
                    "fields that all have in `fields`."
                )
        self._anchors: dict[tuple[str, int], Anchor] = {}
        self._files: dict[str, File | None] = {}
        self._measured: dict[str, Store] = {}
        if any(index.meta.get("archived") for index in store.indexes):
            fields["audio"] = Field("bytes")
        if "feats" in fields and "feats" in wanted:
            found = self._measure("feats", self._ark_stamps, self._shapes)
            kinds = [index.meta["kind"] for index in found.indexes if "kind" in index.meta]
            fields["feats"] = Field()
            if kinds:
                dtype = "float64" if any(double for double, _ in kinds) else "float32"
                fields["feats"] = Field("array", dtype, (None, *kinds[0][1]))
        self.fields = fields
        if "audio" in fields and "duration" in {*wanted, *self._asked} - fields.keys():
            self._measure("duration", self._sound_key, self._seconds)
            fields["duration"] = Field("array", "float64")

    def signature(self) -> dict[str, Any]:
        measured = getattr(self, "_measured", {}).get("duration")
        # Durations that differ from the headers' give another order than those did.
        if measured and any(index.meta.get("corrected") for index in measured.indexes):
            return {**super().signature(), "durations": "counted, since some headers are wrong"}
        return super().signature()

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        return {name: self._read(rows, name) for name in (self.fields if names is None else names)}

    def row_sizes(self, rows: Ints, name: str) -> Array:
        if name not in self._measured:
            return sizes_of(self._read(rows, name), name)
        column = self._measured[name].columns[name].read(rows)
        assert isinstance(column, Spans)
        sizes = column.flat()
        # What could not be measured is tried again, which gives the cause.
        for at in np.flatnonzero(sizes < 0).tolist():
            row = rows[at : at + 1]
            sizes[at] = (
                sizes_of(self._matrices(row), name)[0] if name == "feats" else self._time(row)
            )
        return sizes

    def _read(self, rows: Ints, name: str) -> Column:
        if name == "audio":
            as_bytes = self.fields["audio"].kind == "bytes"
            return [self._sound(*entry, as_bytes) for entry in self._entries(rows, name)]
        if name == "feats":
            return self._matrices(rows)
        if name in self._measured:
            return Spans.of(self.row_sizes(rows, name))
        if name == "channel" and any(self._channels):
            channels, named = np.full(len(rows), -1), self._channels[self.files_of(rows)]
            channels[named] = to_list(self.store.columns[name].read(rows[named]))
            return Spans.of(channels)
        return self.store.columns[name].read(rows)

    def _entries(self, rows: Ints, name: str) -> Iterator[tuple[str, Anchor]]:
        entries, units = to_list(self.store.columns[name].read(rows)), self.files_of(rows).tolist()
        return zip(entries, map(partial(self._anchor, name), units), strict=True)

    def _anchor(self, name: str, at: int) -> Anchor:
        if (name, at) not in self._anchors:
            unit, entries = self.store.units[at], self.some_values(at, name)
            paths = [arks.place_of(e, name).path for e in entries if not arks.is_command(e)]
            self._anchors[name, at] = find_anchor(self, unit.files[unit.tag.index(name)], paths)
        return self._anchors[name, at]

    def _file(self, anchor: Anchor, path: str) -> File:
        if (file := self._files.get(anchor.path(path)) or anchor.file(path)) is None:
            raise DataError(
                f"{public(anchor.path(path))} is missing. Set `base` to the folder where the "
                "list's paths start, or leave the field out with `fields`."
            )
        return file

    def _sound(self, entry: str, anchor: Anchor, as_bytes: bool) -> str | bytes:
        place = arks.place_of(entry, "audio")
        if not as_bytes:
            return anchor.path(entry)
        if place.offset is not None:
            return arks.read_wave(self._file(anchor, place.path), place.offset)
        return self._file(anchor, entry).read()

    def _matrices(self, rows: Ints) -> Column:
        field, found = self.fields["feats"], []
        for entry, anchor in self._entries(rows, "feats"):
            place = arks.place_of(entry, "feats")
            matrix = arks.read_matrix(file := self._file(anchor, place.path), place)
            if len(matrix) and matrix.shape[1:] != field.shape[1:]:
                raise DataError(f"{file} holds features of shape {matrix.shape}, among {field}")
            found.append(matrix.reshape(len(matrix), *(size or 0 for size in field.shape[1:])))
        if not found or field.kind != "array":
            return found
        lengths = np.array([len(each) for each in found], np.int64)
        return Spans.of(np.concatenate(found, dtype=field.dtype), lengths)

    # Lengths that the lists do not give are read once, from headers, into a second index.

    def _measure(
        self, name: str, key: Callable[[int], Any], sizes: Callable[[Ints, IndexWriter], Array]
    ) -> Store:
        def scan(at: int, out: IndexWriter) -> None:
            low, high = self.store.unit_bounds[at : at + 2].tolist()
            for start in range(low, max(high, low + 1), _STEP):
                rows = np.arange(start, min(start + _STEP, high))
                out.add(len(rows), {name: sizes(rows, out)})

        indexes = [
            build_index(digest([name, index.key, key(at)]), partial(scan, at))
            for at, index in enumerate(self.store.indexes)
        ]
        self._measured[name] = Store(self.store.units, indexes)
        remember(self, name, self._measured[name])
        return self._measured[name]

    def _ark_stamps(self, at: int) -> list[Any]:
        anchor, listed = self._anchor("feats", at), self.store.indexes[at].meta["arks"]
        files: dict[str, File | None] = {}
        for path in listed:
            with suppress(DataError):
                files[anchor.path(path)] = None if arks.is_command(path) else anchor.file(path)
        # An archive for each utterance would otherwise keep an object for each.
        self._files.update(files if len(files) <= _STEP else {})
        return [file and [file.size, file.stamp] for file in files.values()]

    def _shapes(self, rows: Ints, out: IndexWriter) -> Array:
        frames = np.full(len(rows), -1)
        wanted: dict[File, list[tuple[int, arks.Place]]] = {}
        for at, (entry, anchor) in enumerate(self._entries(rows, "feats")):
            with suppress(DataError):
                place = arks.place_of(entry, "feats")
                wanted.setdefault(self._file(anchor, place.path), []).append((at, place))
        for file, places in wanted.items():
            starts = np.minimum([place.offset or 0 for _, place in places], file.size)
            sizes = np.minimum(file.size - starts, arks.HEAD)
            heads = np.split(file.ranges(starts, sizes), np.cumsum(sizes))
            for (at, place), head in zip(places, heads, strict=False):
                with suppress(DataError):
                    found = arks.read_header(file, place, head.tobytes())
                    frames[at] = found.shape[0]
                    if frames[at]:
                        out.meta.setdefault("kind", [False, found.shape[1:]])[0] |= found.is_double
        return frames

    def _sound_key(self, at: int) -> Any:
        """Durations that were taken from the headers of WAV or FLAC files stay in use."""
        folder, entries = self._anchor("audio", at).folder, self.some_values(at, "audio")
        plain = all(re.search(r"(?i)\.(wav|flac|ark:\d+)$", entry) for entry in entries)
        return folder if plain else [folder, "counted"]

    def _seconds(self, rows: Ints, out: IndexWriter) -> Array:
        seconds = np.full(len(rows), -1.0)
        for at in range(len(rows)):
            with suppress(DataError):
                seconds[at] = self._time(rows[at : at + 1], out.meta)
        return seconds

    def _time(self, row: Ints, meta: dict[str, Any] | None = None) -> float:
        try:
            from feedline.formats.media import audio
        except (ImportError, OSError):
            message = 'has no utt2dur, and needs the soundfile package to measure "duration"'
            raise self.fault("missing-extra", message, 'pip install "feedline[audio]"') from None
        ((entry, anchor),) = self._entries(row, "audio")
        sound = self._sound(entry, anchor, self.fields["audio"].kind == "bytes")
        opened = (
            self._file(anchor, entry).open()
            if isinstance(sound, str)
            else nullcontext(io.BytesIO(sound))
        )
        with opened as stream:
            try:
                seconds, claimed = audio.seconds(stream)
            except DataError as error:
                message = f'"audio" is damaged, or of a format that is not read: {error}'
                raise error.reworded(message) from error.__cause__
        if meta is not None and seconds != claimed:
            meta["corrected"] = True
        return seconds
