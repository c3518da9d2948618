"""Arrow IPC files and streams in blocks, which run across record batches.

A bookmark is a batch's place, a row in that batch, and a row's number in the file. The place is an
offset in a stream that has no dictionaries, and otherwise the batch's number.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from feedline.formats import compressed
from feedline.formats.streamed import batches
from feedline.formats.streamed.cuts import Cut, Request
from feedline.formats.streamed.unpacking import opened, whole
from feedline.formats.tables import columnar


def cuts(request: Request) -> Iterator[Cut]:
    file = request.file
    place, skip, first = request.bookmark or (0, 0, 0)
    codec = compressed.codec_of(file.read(0, 16))
    with columnar.blamed(file, "Arrow"):
        with opened(file, codec) as stream:
            has_footer = stream.read(6) == b"ARROW1"
        with io.BytesIO(whole(file)) if codec and has_footer else opened(file, codec) as stream:
            reader = (pa.ipc.open_file if has_footer else pa.ipc.open_stream)(stream)
            names = reader.schema.names
            kept = columnar.kept_names(file, names, request.fields)
            found = _of_file(reader, place) if has_footer else _of_stream(reader, stream, place)
            chosen = _chosen(found, kept, skip)
            for rows, digest, (place, start), end in batches.blocks(chosen, request.size, names):
                after = [place, start + end, first + rows.count]
                yield Cut([rows], first, digest, after, file.window.reached)
                first += rows.count


def _chosen(
    found: Iterator[tuple[int, Any]], kept: list[str], skip: int
) -> Iterator[tuple[tuple[int, int], Any]]:
    for place, batch in found:
        batch = batch.select(kept)
        batch.validate(full=True)
        yield (place, skip), batch.slice(skip)
        skip = 0


def _of_file(reader: Any, first: int) -> Iterator[tuple[int, Any]]:
    return ((at, reader.get_batch(at)) for at in range(first, reader.num_record_batches))


def _of_stream(reader: Any, stream: Any, place: int) -> Iterator[tuple[int, Any]]:
    if any(_has_dictionary(field.type) for field in reader.schema):
        yield from itertools.islice(enumerate(reader), place, None)
        return
    place = stream.seek(max(place, stream.tell()))
    for batch in reader:
        yield place, batch
        place = stream.tell()


def _has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return bool(pa.types.is_dictionary(kind)) or any(map(_has_dictionary, inner))
