"""Turn the dicts that a file format's `samples` yields into the columns of an index."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np

from feedline.data import samples
from feedline.data.columns import Spans
from feedline.data.copies import snapshot
from feedline.data.fields import ANY, Field, Fields
from feedline.data.values import as_array
from feedline.errors import DataError, FeedlineError
from feedline.formats import compressed
from feedline.formats.streamed.cuts import Cut, Request, digest_of
from feedline.formats.streamed.unpacking import opened
from feedline.formats.tables.rows import Rows
from feedline.storage.files import File
from feedline.storage.index import values

Sample = Mapping[str, Any]
Parse = Callable[[IO[bytes]], Iterable[Sample | DataError]]

_MOST_ROWS = 4096
_TYPES = {"text": str, "bytes": bytes}


def read(file: File, parse: Parse, fields: Fields, own: Sequence[str]) -> Iterator[Rows]:
    """Yield a file's rows in runs. Files with one of the format's `own` extensions stay packed."""
    good: list[Sample] = []
    bad: list[tuple[int, str, str]] = []
    size = 0
    with compressed.seekable(file) if _is_packed(file, own) else file.open() as stream:
        for number, sample in enumerate(checked(parse, stream, fields, str(file))):
            if isinstance(sample, DataError):
                bad.append((len(good), f"row {number}", str(sample)))
                continue
            good.append(sample)
            size += sum(map(_size, sample.values()))
            if len(good) == _MOST_ROWS or size > compressed.CHUNK:
                yield Rows(len(good), columns_of(good, fields, str(file)), bad=bad)
                good, bad, size = [], [], 0
    yield Rows(len(good), columns_of(good, fields, str(file)), bad=bad)


def cuts(request: Request, parse: Parse, fields: Fields, own: Sequence[str]) -> Iterator[Cut]:
    """Yield a file's rows in blocks. A bookmark is a row's number; all before it is read again.

    A row's content is 1, plus the length of each text, byte string or list, the bytes of each
    array, and 64 for any other value.
    """
    file, first = request.file, request.bookmark or 0
    codec = compressed.codec_of(file.read(0, 16)) if _is_packed(file, own) else None
    with io.BufferedReader(opened(file, codec)) as stream:
        found = itertools.islice(checked(parse, stream, fields, str(file)), first, None)
        while True:
            good: list[Sample] = []
            bad: list[tuple[int, str, str]] = []
            size = 0
            while size < request.size and (sample := next(found, None)) is not None:
                size += 1
                if isinstance(sample, DataError):
                    bad.append((len(good), "", str(sample)))
                else:
                    good.append(sample)
                    size += sum(map(_size, sample.values()))
            if not size:
                return
            table, after = columns_of(good, fields, str(file)), first + len(good) + len(bad)
            kept = {n: it for n, it in table.items() if not request.fields or n in request.fields}
            digest = digest_of(piece for name in sorted(kept) for piece in _content(kept[name]))
            yield Cut(
                [Rows(len(good), kept, list(table), bad)], first, digest, after, file.window.reached
            )
            first = after


def _is_packed(file: File, own: Sequence[str]) -> bool:
    return file.name.lower().endswith(tuple(set(compressed.SUFFIXES) - set(own)))


def _content(column: Any) -> Iterator[Any]:
    if isinstance(column, Spans):
        yield from (np.ascontiguousarray(column.lengths), column.flat())
        return
    for value in column.values:
        yield value.encode(errors="surrogatepass") if isinstance(value, str) else value
        yield b"\0"


def checked(
    parse: Parse, stream: IO[bytes], fields: Fields, file: str
) -> Iterator[Sample | DataError]:
    """Yield each row with its declared types, or what is wrong with it."""
    count = 0
    try:
        for sample in parse(stream):
            if not isinstance(sample, DataError):
                # Copied, since a reader may fill its lists and arrays again for each row.
                row = snapshot(samples.checked(sample))
                if ANY not in fields and (extra := row.keys() - fields.keys()):
                    raise DataError(f'"{min(extra)}" was yielded, but is not listed in fields')
                sample = _typed(row, fields)
            yield sample
            count += 1
    except DataError as error:
        if str(error).startswith(file):
            raise
        raise DataError(f"{file}, row {count}: {error}") from error
    except FeedlineError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise DataError(f"{file}, row {count}: its reader raised {cause}") from error


def columns_of(rows: Sequence[Sample], fields: Fields, file: str) -> dict[str, Any]:
    """Return checked rows as columns that an index takes. A missing key is None."""
    found = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            column = values.encode(name, [row.get(name) for row in rows])
        except TypeError as error:
            raise DataError(f'{file}: cannot store "{name}", which holds {error}') from None
        if isinstance(column, Spans) and fields.get(name, Field()).kind == "array":
            column = replace(column.cast(fields[name].dtype), field=fields[name])
        found[name] = column
    return found


def _typed(row: dict[str, Any], fields: Fields) -> Sample | DataError:
    for name, field in fields.items():
        try:
            if name != ANY:
                row[name] = _as(field, row.get(name))
        except (TypeError, ValueError, OverflowError):
            return DataError(f'"{name}" must be {field}, but is {row.get(name)!r:.60}')
    return row


def _as(field: Field, value: Any) -> Any:
    if field.kind != "array":
        if not isinstance(value, _TYPES.get(field.kind, object)):
            raise TypeError
        return value
    given = as_array(value)
    if given.dtype.kind not in "biuf":
        raise TypeError
    array = given.astype("float32" if field.dtype == "bfloat16" else field.dtype, copy=False)
    fits = all(size in (None, got) for size, got in zip(field.shape, array.shape, strict=True))
    if not fits or not (array is given or array.dtype.kind == "f" or (array == given).all()):
        raise ValueError
    return array[()]


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes | list) else getattr(value, "nbytes", 64)
