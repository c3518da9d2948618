"""A tar shard in blocks of samples.

The content is the unpacked archive, with its headers, and a border is the padded end of a sample's
last member. A bookmark is an offset in it and a sample's number.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping

from feedline.errors import DataError
from feedline.formats.archives import webdataset
from feedline.formats.archives.tar import Archive, Damage
from feedline.formats.streamed.cuts import Cut, Request, digest_of
from feedline.formats.tables.rows import Rows

_MOST_KEYS = 4096


def cuts(request: Request, columns: Mapping[str, str]) -> Iterator[Cut]:
    file = request.file
    with file.open() as stream:
        archive = Archive(file, stream)
        try:
            yield from _Cutter(request, archive, columns).cuts()
        except Damage as error:
            where = f"byte {error.offset:,}{' once unpacked' * archive.compressed}"
            raise DataError(f"{file}, {where}: {error}. Copy or download it again.") from None


class _Cutter:
    def __init__(self, request: Request, archive: Archive, columns: Mapping[str, str]) -> None:
        self._request, self._archive, self._columns = request, archive, columns
        self._shard = webdataset.Shard(archive, list(columns.values()), self._keep, forward=True)
        self._offset, self._first = map(int, request.bookmark or (0, 0))
        self._data = io.BytesIO()
        self._seen: dict[str, tuple[str, ...]] = {}

    def cuts(self) -> Iterator[Cut]:
        shard = self._shard
        self._archive.skip_to(self._offset)
        for member in self._archive:
            if not (named := webdataset.key_and_field(member.name)):
                continue
            end = shard.end + -shard.end % 512
            border = shard.runs and shard.runs[-1].key != named[0]
            if border and end - self._offset >= self._request.size:
                yield self._cut(end, last=False)
            shard.add(member)
        if shard.runs:
            yield self._cut(shard.end, last=True)

    def _keep(self, pieces: Iterable[bytes]) -> int:
        start = self._data.tell()
        self._data.writelines(pieces)
        return start

    def _cut(self, end: int, last: bool) -> Cut:
        file, fields = self._request.file, self._request.fields
        samples, self._shard.runs = self._shard.runs, []
        data, self._data = self._data.getvalue(), io.BytesIO()
        self._check_together(samples)
        webdataset.check_columns(samples, list(self._columns.values()))
        good = [each for each in samples if not each.fault]
        faulty = [(at, each) for at, each in enumerate(samples) if each.fault]
        bad = [(at - n, "", f"sample {it.key}: {it.fault}") for n, (at, it) in enumerate(faulty)]
        table = webdataset.table_of(good, self._columns, 0) if good else {}
        kept = {name: each for name, each in table.items() if not fields or name in fields}
        keys = "\0".join(each.key for each in samples).encode(errors="surrogatepass")
        first, self._first, self._offset = self._first, self._first + len(samples), end
        return Cut(
            [Rows(len(good), kept, list(table), bad)],
            first,
            digest_of([keys, data]),
            None if last else [end, self._first],
            file.size if last else file.window.reached,
            data=data,
        )

    def _check_together(self, samples: list[webdataset.Sample]) -> None:
        """An index joins the scattered members of a key. A stream would give parts of samples."""
        for sample in samples:
            earlier = self._seen.get(sample.key)
            if earlier and sample.members and sample.members.keys().isdisjoint(earlier):
                raise DataError(
                    f"{self._request.file}: the members of sample {sample.key} are not next to "
                    "each other, so it cannot be streamed. Write the archive with tar --sort=name, "
                    "or read it without stream: true."
                )
            if earlier or len(self._seen) < _MOST_KEYS:
                self._seen[sample.key] = tuple(sample.members)
