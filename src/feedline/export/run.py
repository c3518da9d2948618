"""An export from start to end: check, plan, have an engine write, and sign off."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from feedline.builder import Graph
from feedline.contract.bad_samples import check_allowed
from feedline.contract.file_source import FileSource
from feedline.contract.indexed import IndexedSource
from feedline.contract.writer import Part, Receipt, Settings
from feedline.data.fields import ANY
from feedline.errors import DataError, FeedlineError, SpecError
from feedline.export import manifest, streams
from feedline.export.engine import Engine
from feedline.export.folder import Folder, open_folder
from feedline.export.ledger import Done, Ledger
from feedline.export.parts import Cutter
from feedline.export.progress import progress
from feedline.export.worker import Worker, check_skipped, writer_for
from feedline.spec.source import mask
from feedline.storage.index.file import Unit
from feedline.storage.paths import UNFINISHED
from feedline.util.code import plugin_digest
from feedline.util.keys import digest
from feedline.util.words import printable_lines

_OUTSIDE = re.compile(r"^/|(^|/)\.\./")


@dataclass(frozen=True)
class Outcome:
    manifest: dict[str, Any]
    kept: int | None
    """How many parts an earlier run had written; None if it had left nothing to do."""


def export(
    graphs: Sequence[Graph], settings: Settings, to: str, engine: Engine, overwrite: bool = False
) -> Outcome:
    """Write one epoch of each graph, which must be open."""
    for graph in graphs:
        refuse_endless(graph)
    folder = open_folder(to)
    with folder.reporting():
        try:
            return _Export(graphs, settings, folder, overwrite).run(engine, to)
        except SpecError as error:
            raise graphs[0].located(error) from error.__cause__
        finally:
            for graph in graphs:
                graph.announce()


def refuse_endless(graph: Graph) -> None:
    if graph.output.stream.endless:
        message = "is endless, so it cannot be exported"
        help = "put a take stage after it, or give what repeats a max_passes or times"
        raise graph.located(graph.output.fault("endless-output", message, help))


class _Export:
    def __init__(
        self, graphs: Sequence[Graph], settings: Settings, folder: Folder, overwrite: bool
    ) -> None:
        self.graphs, self.settings, self.folder = graphs, settings, folder
        self.overwrite = overwrite
        self.form = writer_for(graphs, settings)
        code = filter(None, [plugin_digest(type(self.form))])
        self.key = digest([asdict(settings), *map(manifest.fingerprint, graphs), *code])
        size = settings.rows_per_file or self.form.rows_per_file
        self.cutters = {each.output.name: Cutter(each, size, self.form.groups) for each in graphs}
        self.by_file = {
            graph.output.name: graph
            for graph in graphs
            if graph.output.stream.streamed and not settings.rows_per_file
        }

    def run(self, engine: Engine, to: str) -> Outcome:
        folder, form = self.folder, self.form
        ledger = Ledger(folder, self.key)
        if ledger.manifest and ledger.complete and not self.overwrite:
            return Outcome(ledger.manifest, None)
        ledger.check(self.overwrite, form.names, self._reader_of)
        form.check(self.cutters)
        self._tell_of_lost_fields()
        sizes = self._sizes()
        with folder.claimed():
            # Another export may have come and gone while this one was planned.
            ledger = Ledger(folder, self.key)
            ledger.check(self.overwrite, form.names, self._reader_of)
            done = ledger.done(self.overwrite, form.carries)
            ledger.begin(done)
            kept = len(done)
            self._write(engine, done, sizes)
            found = self._finish(ledger, done, mask(to).rstrip("/"))
        folder.remove_folder(UNFINISHED)
        return Outcome(found, kept)

    def _reader_of(self, path: str) -> str | None:
        return self._readers.get(_real(path))

    @cached_property
    def _readers(self) -> dict[str, str]:
        """The source that reads each file."""
        stages = (each for graph in self.graphs for each in graph.stages)
        units = ((unit, str(each)) for each in stages for unit in _units(each))
        return {_real(file.path): source for unit, source in units for file in unit.files}

    def _parts(self) -> Iterator[Part]:
        for name, cutter in self.cutters.items():
            part = None
            for part in streams.file_parts(self.by_file[name]) if name in self.by_file else cutter:
                yield part
            if part is None:
                raise _no_rows(name)

    def _sizes(self) -> dict[tuple[str, int], int] | None:
        """Plan it all once where that is cheap, so that a fault in the plan costs no files."""
        if len(self.by_file) == len(self.graphs):
            return {
                (part.output, part.number): streams.rows_in(self.by_file[part.output], part)
                for part in self._parts()
            }
        every = (stage.stream for graph in self.graphs for stage in graph.stages)
        if any(stream.slow for stream in every):
            return None
        return {(part.output, part.number): len(part.rows) for part in self._parts()}

    def _write(self, engine: Engine, done: Done, sizes: dict[tuple[str, int], int] | None) -> None:
        graphs = {graph.output.name: graph for graph in self.graphs}
        skipped: dict[str, list[str]] = {name: [] for name in graphs}
        bad = Counter[str]()
        for receipt in done.values():
            skipped[receipt.output] += receipt.skipped
            self._count_bad(receipt, bad)
        left = [rows for key, rows in (sizes or {}).items() if key not in done]
        size = None if sizes is None else (len(left), sum(left))
        parts = (part for part in self._parts() if (part.output, part.number) not in done)
        total = None if self.by_file else size and size[1]
        worker = Worker(self.graphs, self.settings, self.folder, self.key)
        with (
            progress("Exporting", total, "rows") as advance,
            closing(engine.write(worker, parts, size, advance)) as written,
        ):
            for receipt, warnings in written:
                graphs[receipt.output].announce(warnings)
                done[receipt.output, receipt.number] = receipt
                skipped[receipt.output] += receipt.skipped
                check_skipped(graphs[receipt.output], skipped[receipt.output])
                self._count_bad(receipt, bad)
                for message in receipt.skipped:
                    print(f"left out: {printable_lines(message)}", file=sys.stderr)
        for name, graph in graphs.items():
            check_skipped(graph, skipped[name])
            if not any(each.rows for each in done.values() if each.output == name):
                if not skipped[name]:
                    raise _no_rows(name)
                raise DataError(f'every row of "{name}" is bad. The first: {skipped[name][0]}')

    def _count_bad(self, receipt: Receipt, bad: Counter[str]) -> None:
        """A stream's bad rows are met by the workers, each of which sees only some."""
        if graph := self.by_file.get(name := receipt.output):
            drops = streams.dropped_in([receipt]).items()
            bad[name] += len(receipt.skipped) + sum(n for (_, why), (n, _) in drops if why == "bad")
            if bad[name]:
                error = DataError(f'"{name}" has {bad[name]:,} bad rows so far.')
                check_allowed(error, bad[name], graph.context.runner)

    def _finish(self, ledger: Ledger, done: Done, prefix: str) -> dict[str, Any]:
        order = sorted(done, key=lambda key: (self.settings.outputs.index(key[0]), key[1]))
        receipts, files = [done[key] for key in order], []
        given: dict[str, bytes | str] = {**(self.form.finish(receipts, prefix) or {})}
        more = {name: it.encode() if isinstance(it, str) else it for name, it in given.items()}
        names = Counter([manifest.NAME, *more, *(f["name"] for r in receipts for f in r.files)])
        if wrong := [name for name in names if names[name] > 1 or _OUTSIDE.search(name)]:
            raise FeedlineError(
                f'the {self.settings.format} format cannot name a file "{wrong[0]}". Each needs '
                "a name of its own inside the folder: start it with `part.name`."
            )
        if more:
            ledger.claim(done, more)
        for name, data in more.items():
            self.folder.write(name, data)
            checksum = hashlib.sha256(data).hexdigest()
            files.append({"name": name, "bytes": len(data), "sha256": checksum})
        dropped = {name: cutter.dropped for name, cutter in self.cutters.items()}
        for name in self.by_file:
            dropped[name] = streams.dropped_in(each for each in receipts if each.output == name)
        found = manifest.compose(self.graphs, self.settings, self.key, receipts, dropped, files)
        self.folder.write(manifest.NAME, json.dumps(found, indent=1).encode() + b"\n")
        return found

    def _tell_of_lost_fields(self) -> None:
        for graph in self.graphs if self.form.keeps else ():
            if lost := sorted(graph.output.stream.fields.keys() - {ANY, *(self.form.keeps or ())}):
                print(
                    f"warning: the {self.settings.format} format has no room for these fields of "
                    f'"{graph.output.name}": {", ".join(lost)}',
                    file=sys.stderr,
                )


def _no_rows(name: str) -> DataError:
    return DataError(f'the output "{name}" has no rows, so there is nothing to export')


def _units(source: object) -> Sequence[Unit]:
    if isinstance(source, FileSource) and source.streamed:
        return source.listed
    return source.store.units if isinstance(source, IndexedSource) else ()


def _real(path: str) -> str:
    return path.partition("://")[2] or os.path.realpath(path)
