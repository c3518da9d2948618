"""`OUTPUT-00000.tar`, with a member `KEY.FIELD` for each value of each row."""

from __future__ import annotations

import io
import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feedline.contract import register
from feedline.contract.writer import Part, Unfit, Writer
from feedline.data.columns import Table, to_list
from feedline.data.offsets import Ints
from feedline.data.values import as_array, as_builtin
from feedline.formats.archives.webdataset import KEY

_RENUMBER = f"Leave {KEY} out, with `fields` on the source, and the samples are numbered instead."
# It would leave the folder where it is unpacked, or readers would skip it or cut it short.
_BAD_KEY = re.compile(r"^$|^/|/$|(^|/)\.\./|\.[^/]*$|^__[^/]*__/|^[A-Za-z]:/|[\\\0]")

# A header with no owner and no time, whose name, size and checksum are still to come.
_BLANK = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_MODE, _TIME, _REST = _BLANK[100:124], _BLANK[136:148], _BLANK[156:]
_SUM = sum(_MODE + _TIME + b" " * 8 + _REST)


@register("webdataset")
class WebDataset(Writer):
    rows_per_file = 10_000
    names = r".*\.tar"
    most_rows = 1024

    def encode(self, table: Table, numbers: Ints) -> tuple[list[str], bytes]:
        keys = [f"{number:09d}" for number in numbers.tolist()]
        if KEY in table:
            keys = [_checked(key) for key in to_list(table[KEY])]
        columns = {name: to_list(column) for name, column in table.items() if name != KEY}
        _check_fields(list(columns))
        blocks: list[bytes] = []
        for at, key in enumerate(keys):
            before = len(blocks)
            for name, values in columns.items():
                if (value := values[at]) is not None:
                    data = value if type(value) is bytes else _content(name, value)
                    blocks += _header(f"{key}.{name}", len(data)), data, bytes(-len(data) % 512)
            if len(blocks) == before:
                raise Unfit("the sample has no values, and a tar cannot hold an empty sample")
        return keys, b"".join(blocks)

    def write(self, part: Part, pieces: Iterator[tuple[list[str], bytes]], folder: Path) -> None:
        name, last = f"{part.name}.tar", None
        with (folder / name).open("wb") as out:
            for keys, data in pieces:
                for key in keys:
                    if key == last:
                        raise Unfit(
                            f'two samples in a row of {name} have the key "{key}", so readers '
                            f"would take them for one. {_RENUMBER}"
                        )
                    last = key
                out.write(data)
            out.write(bytes(1024 + -(out.tell() + 1024) % tarfile.RECORDSIZE))


def _checked(key: Any) -> str:
    if not isinstance(key, str | int) or _BAD_KEY.search(str(key)):
        raise Unfit(
            f"{key!r} cannot be a key in a tar. A key is a relative path with no `..`, and no dot "
            f"in its last part. {_RENUMBER}"
        )
    return str(key)


def _check_fields(names: list[str]) -> None:
    lowered = [name.lower() for name in names]
    for name in names:
        if not name or re.search(r"[/\\\0]", name):
            raise Unfit(f"the field {name!r} cannot be a file's extension. Add a rename stage.")
        if lowered.count(name.lower()) > 1:
            raise Unfit(
                f'the field "{name}" differs from another only in case, which readers of tars '
                "ignore. Add a rename stage."
            )


def _content(name: str, value: Any) -> bytes:
    try:
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, str):
            return value.encode()
        if getattr(value, "ndim", 0):
            np.save(out := io.BytesIO(), as_array(value), allow_pickle=False)
            return out.getvalue()
        if type(value) is int:
            return b"%d" % value
        return json.dumps(value, ensure_ascii=False, default=_listed).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise Unfit(
            f'field "{name}" cannot be written to a tar: {error}. Turn it into text, bytes or '
            "numbers with a map stage, or leave it out."
        ) from None


def _listed(value: Any) -> Any:
    # As a Python value, a time in nanoseconds would be a bare count.
    if isinstance(value, np.datetime64) and type(value.item()) is int:
        return str(value)
    if hasattr(value, "tolist") and not isinstance(
        value, np.timedelta64 | np.longdouble | np.clongdouble
    ):
        return as_builtin(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"JSON has no form for {type(value).__name__}")


def _header(name: str, size: int) -> bytes:
    """Return the bytes that `tarfile` would, many times faster where the name is plain."""
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    start, length = name.encode().ljust(100, b"\0"), b"%011o\0" % size
    # The low half of an Adler checksum is one more than the sum of the bytes.
    total = _SUM + (zlib.adler32(start + length) & 0xFFFF) - 1
    return b"".join((start, _MODE, length, _TIME, b"%06o\0 " % total, _REST))
