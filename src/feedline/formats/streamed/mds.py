"""An MDS shard in blocks. The content is its samples' bytes; a bookmark is a sample's number."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from feedline.errors import DataError
from feedline.formats.streamed.cuts import Cut, Request, digest_of
from feedline.formats.streamed.unpacking import opened
from feedline.formats.tables import mds


def cuts(request: Request, expected: int | None) -> Iterator[Cut]:
    file, first = request.file, request.bookmark or 0
    codec = mds.codec_of(file)
    with opened(file, codec) as stream:
        bounds, columns = mds.header(file, stream, None if codec else file.size, expected)
        count = len(bounds) - 1
        while first < count:
            start = int(bounds[first])
            last = min(int(np.searchsorted(bounds, start + request.size)), count)
            stream.seek(start)
            data = stream.read(size := int(bounds[last]) - start)
            # Reading past the end also makes a codec test its checksum.
            if len(data) != size or (last == count and stream.read(1)):
                raise DataError(
                    f"{file} is cut short or damaged: it should have {bounds[-1]:,} bytes. Copy "
                    "the dataset again."
                )
            part = mds.Part(data, bounds[first : last + 1] - start, 0)
            rows, after = part.rows(columns, request.fields, first), last if last < count else None
            reached = file.size * int(bounds[last]) // int(bounds[-1])
            yield Cut([rows], first, digest_of([data]), after, reached, data=data)
            first = last
