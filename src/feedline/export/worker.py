"""Write one part, in whichever process it was sent to."""

from __future__ import annotations

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from feedline.batching.filler import with_filler
from feedline.builder import Graph
from feedline.builder.portable import portable, rebuilt
from feedline.contract import registry
from feedline.contract.bad_samples import blamed, check_allowed, where
from feedline.contract.writer import Part, Receipt, Settings, Unfit, Writer
from feedline.data.chunk import Chunk
from feedline.data.columns import CARRIERS, Spans, Table, unpacked
from feedline.data.fields import ANY
from feedline.errors import DataError, FeedlineError, Warnings
from feedline.export import ledger, manifest
from feedline.export.folder import Folder
from feedline.export.streams import FileRuns
from feedline.runner.tally import by_branch
from feedline.util.code import plugin_digest

Written = tuple[Receipt, Warnings]
"""With all that the stages have warned of in the process that wrote the part."""

_PROBE = 16
_PIECE_BYTES = 1 << 21


@dataclass(frozen=True)
class Means:
    """What an engine gives a part to work with."""

    pool: Executor
    ahead: int
    """How many pieces of the part may be in hand at once."""
    advance: Callable[[int], None] = lambda rows: None
    """Told of the rows that are done. It may raise, to stop the work."""


class Worker:
    """Sent to another process, it opens the data again there, once."""

    def __init__(
        self, graphs: Sequence[Graph], settings: Settings, folder: Folder, fingerprint: str
    ) -> None:
        self._graphs = {graph.output.name: graph for graph in graphs}
        self._recipes = {
            name: (portable(graph), _known_by(graph, settings))
            for name, graph in self._graphs.items()
        }
        self._settings, self._folder, self._fingerprint = settings, folder, fingerprint

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_graphs": {}}

    def __call__(self, part: Part, means: Means) -> Written:
        folder, receipt = self._folder, Receipt(part.output, part.number)
        with folder.reporting():
            graph = self._graph(part.output)
            form = writer_for([graph], self._settings)
            with folder.scratch() as scratch:
                runs = FileRuns(graph, part) if part.file else None
                pieces = (
                    piece
                    for run in runs or [part]
                    for piece in _Pieces(graph, form, run).all(means, receipt)
                )
                receipt.facts, receipt.carried = _facts(form, form.write(part, pieces, scratch))
                _check_closed(form, scratch)
                made = sorted(path for path in scratch.rglob("*") if path.is_file())
                drawn = receipt.rows + len(receipt.skipped)
                unread = runs.facts is None if runs else drawn < len(part.rows)
                if unread or (receipt.rows and not made):
                    raise FeedlineError(
                        f"the {form.type_name} format did not write all of {part.name}. Its "
                        "`write` must go through all pieces, and put its files in `folder`."
                    )
                receipt.facts |= (runs and runs.facts) or {}
                made = made if receipt.rows else []
                receipt.files = [_described(path, scratch) for path in made]
                ledger.note_receipt(folder, self._fingerprint, receipt)
                for path, file in zip(made, receipt.files, strict=True):
                    folder.publish(path, file["name"])
        return receipt, dict(graph.context.warnings)

    def _graph(self, output: str) -> Graph:
        if output not in self._graphs:
            if ledger.under_way(self._folder) != self._fingerprint:
                raise DataError(
                    f"a worker does not see this export in {self._folder}. Every node must reach "
                    "that folder at the same path: use a shared file system, or S3."
                )
            recipe, expected = self._recipes[output]
            graph = rebuilt(*recipe)
            graph.open()
            if _known_by(graph, self._settings) != expected:
                raise DataError(
                    f'a worker finds other data or code for "{output}" than the export began '
                    "with. Every node must see the same files, and they must not change."
                )
            self._graphs[output] = graph
        return self._graphs[output]


@dataclass
class _Piece:
    encoded: list[Any] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    size: int = 0
    """About how many bytes were read."""


class _Pieces:
    """Reads and encodes a part a few megabytes at a time, on many threads."""

    def __init__(self, graph: Graph, form: Writer, part: Part) -> None:
        self._graph, self._form, self._part = graph, form, part
        fields = graph.output.stream.fields
        whole = form.keeps is None or ANY in fields
        self._names = None if whole else [name for name in form.keeps or () if name in fields]

    def all(self, means: Means, receipt: Receipt) -> Iterator[Any]:
        for count, piece in self._in_order(means):
            receipt.rows += count - len(piece.skipped)
            receipt.skipped += piece.skipped
            check_skipped(self._graph, receipt.skipped)
            yield from piece.encoded
            means.advance(count)

    def _in_order(self, means: Means) -> Iterator[tuple[int, _Piece]]:
        total = len(self._part.rows)
        # The size of the pieces can show in a file, so it follows from the rows alone.
        first = self._piece(0, probed := min(total, _PROBE))
        yield probed, first
        most = min(self._form.most_rows, max(total // 32, 4 * _PROBE))
        step = min(max(_PIECE_BYTES * probed // max(first.size, 1), 1), most)
        pending: deque[tuple[int, Future[_Piece]]] = deque()
        try:
            for start in range(probed, total, step):
                stop = min(start + step, total)
                pending.append((stop - start, means.pool.submit(self._piece, start, stop)))
                while pending and (len(pending) >= means.ahead or stop == total):
                    count, future = pending.popleft()
                    yield count, future.result()
        finally:
            for _, future in pending:
                future.cancel()

    def _piece(self, start: int, stop: int) -> _Piece:
        """Encode some rows. If that fails, halve them until the row at fault stands alone."""
        rows = self._part.rows[start:stop]
        try:
            table = self._graph.output.read(rows, self._names)
            table = {name: unpacked(column) for name, column in table.items()}
            encoded = self._form.encode(table, np.arange(start, stop) + self._part.first)
            return _Piece([encoded], size=_size(table))
        except DataError as error:
            if len(rows) == 1:
                return _Piece(skipped=[self._blame(rows, error)])
            middle = (start + stop) // 2
            one, other = self._piece(start, middle), self._piece(middle, stop)
            if not (one.skipped or other.skipped):
                raise DataError(
                    f"in the rows from {where(self._graph.output, rows)}: {error}"
                ) from None
        check_skipped(self._graph, one.skipped + other.skipped)
        return _Piece(
            one.encoded + other.encoded, one.skipped + other.skipped, one.size + other.size
        )

    def _blame(self, row: Chunk, error: DataError) -> str:
        graph = self._graph
        found = blamed(graph.output, row, error)
        if len(row.refs) > 1:
            errors = with_filler(graph.output, next(by_branch(graph, row))[0], row).errors
            found = (
                errors[0] if errors else found.reworded(f"in the packed row that starts at {found}")
            )
        if isinstance(error, Unfit):
            raise found from found.__cause__
        check_allowed(found, 0, graph.context.runner)
        return str(found)


def writer_for(graphs: Sequence[Graph], settings: Settings) -> Writer:
    found = registry.writers.lookup(settings.format, graphs[0].blueprint.plugin_folders)
    if found is None:
        raise FeedlineError(
            f'a worker does not know the format "{settings.format}". Name its module in the '
            "spec's plugins, or install its package on every node."
        )
    return found(settings, {graph.output.name: graph.output for graph in graphs})


def _known_by(graph: Graph, settings: Settings) -> tuple[str, str]:
    return manifest.fingerprint(graph), plugin_digest(type(writer_for([graph], settings)))


def check_skipped(graph: Graph, skipped: Sequence[str]) -> None:
    if len(skipped) > (limit := graph.context.runner.max_errors):
        check_allowed(DataError(skipped[limit]), len(skipped), graph.context.runner)


def _facts(form: Writer, returned: Any) -> tuple[dict[str, Any], Any]:
    """Return what `write` told, as a resume would read it back, and what it carries."""
    try:
        facts = {**(returned or {})}
        carried = facts.pop("carried", None)
        return json.loads(json.dumps(facts, default=lambda each: each.tolist())), carried
    except (TypeError, AttributeError):
        raise FeedlineError(
            f"the {form.type_name} format's `write` returned {returned!r:.80}. It must return "
            "None, or a dict of JSON values."
        ) from None


def _check_closed(form: Writer, folder: Path) -> None:
    """An open file may lack its end, and would be published with the checksum of the rest."""
    folder = folder.resolve()
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if (path := link.readlink()).is_relative_to(folder) and path.is_file():
                raise FeedlineError(
                    f"the {form.type_name} format's `write` left {path.name} open. Close every "
                    "file before it returns."
                )


def _size(table: Table) -> int:
    size = 0
    for column in table.values():
        if isinstance(column, Spans):
            # At least as int64, since making token ids takes far more memory than holding them.
            width = max(CARRIERS[column.field.dtype].itemsize, 8 * column.field.is_ragged)
            size += int(column.lengths.sum()) * column.inner * width
        else:
            size += sum(
                len(each) if isinstance(each, str | bytes | list) else getattr(each, "nbytes", 64)
                for each in column
            )
    return size


def _described(path: Path, folder: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        checksum = hashlib.file_digest(stream, "sha256").hexdigest()
    name = path.relative_to(folder).as_posix()
    return {"name": name, "bytes": path.stat().st_size, "sha256": checksum}
