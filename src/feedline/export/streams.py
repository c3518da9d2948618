"""Export streams with a part for each of their files, which a worker plans and reads by itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from feedline.builder import Graph
from feedline.contract.file_source import FileSource
from feedline.contract.order import StageOrder, new_epoch
from feedline.contract.stage import Stage
from feedline.contract.transform import Transform
from feedline.contract.writer import Part, Receipt, Writer
from feedline.data.chunk import Chunk
from feedline.plan.order import Drops, add_drops
from feedline.plan.planner import begin
from feedline.plan.reader import Reader
from feedline.plan.snapshots import Revision
from feedline.stages.mixers.concat import Concat
from feedline.stages.permuters.filter import Filter

# No file knows how many rows those before it have, so each has a range of numbers to itself.
_NUMBERS_IN_FILE = 10**10
_RUN_BYTES, _RUN_ROWS = 8 << 20, 1 << 16
_IN_ORDER = "pass --rows-per-file, which reads the streams in order, on this machine"


def check_by_file(graph: Graph, form: type[Writer]) -> None:
    """Refuse an output in which what a file gives depends on other files."""
    if form.carries or form.groups is not Writer.groups:
        message = f"cannot be written file by file in the {form.type_name} format"
        raise graph.located(graph.output.fault("needs-rows", message, _IN_ORDER))
    for stage in graph.stages:
        if why := _obstacle(stage):
            message = f"{why}, so the streams cannot be exported file by file"
            help = f"export each source's samples without it, and apply it to those; or {_IN_ORDER}"
            raise graph.located(stage.fault("needs-rows", message, help))


def _obstacle(stage: Stage) -> str | None:
    if not stage.inputs:
        if not (isinstance(stage, FileSource) and stage.streamed):
            return "has no stream: true"
        return "has a shuffle" if stage.config.shuffle else None
    if isinstance(stage, Concat):
        once = all(stage.passes(at) in (None, 1) for at in range(len(stage.inputs)))
        return None if once else "repeats its inputs"
    return None if isinstance(stage, Transform | Filter) else "works across files"


def file_parts(graph: Graph) -> Iterator[Part]:
    files = ((each.id, at) for each in _streams(graph) for at in range(len(each.listed)))
    for number, file in enumerate(files):
        yield Part(graph.output.name, number, "", number * _NUMBERS_IN_FILE, Chunk.empty(), file)


def rows_in(graph: Graph, part: Part) -> int:
    """Guess a part's rows from its file's size."""
    assert part.file
    source = _streams(graph)[part.file[0]]
    return int(source.listed[part.file[1]].files[0].size / max(source.row_bytes, 1))


class FileRuns:
    """Plans one file's rows, a few megabytes at a time."""

    def __init__(self, graph: Graph, part: Part) -> None:
        assert part.file
        self._part, self._graph = part, graph
        row_bytes = max(_streams(graph)[part.file[0]].row_bytes, 1)
        self._count = min(int(_RUN_BYTES / row_bytes) + 1, _RUN_ROWS)
        self.facts: dict[str, object] | None = None
        """What to add to the receipt, once all runs have been taken."""

    def __iter__(self) -> Iterator[Part]:
        graph, first = self._graph, self._part.first
        epoch = replace(new_epoch(graph.output, 0, graph.chunk), only=self._part.file)
        reader = Reader(begin(Revision.of(StageOrder(graph.top)), epoch))
        while len(rows := reader.read(self._count)):
            yield replace(self._part, first=first, rows=rows)
            first += len(rows)
        drops = sorted(reader.position.drops().items())
        self.facts = {"dropped": [[*key, *counts] for key, counts in drops]}


def dropped_in(receipts: Iterable[Receipt]) -> Drops:
    total: Drops = {}
    for receipt in receipts:
        for stage, reason, samples, tokens in receipt.facts["dropped"]:
            total = add_drops(total, {(stage, reason): (samples, tokens)})
    return total


def _streams(graph: Graph) -> list[FileSource]:
    return [each for each in graph.sources if isinstance(each, FileSource)]
