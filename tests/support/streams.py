"""Files to stream, which know their own blocks, and random graphs in lanes."""

import gzip
import json
import math
from fractions import Fraction
from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.parquet as pq
from support.graphs import RandomGraph
from support.helpers import numbered


class File:
    """Documents as JSON lines, plain or gzipped, or as Parquet with one block in a row group."""

    def __init__(self, path, documents, block_bytes=1 << 20, group=4):
        self.documents, self.block_bytes, self.group = documents, block_bytes, group
        self.lines = [json.dumps({"input_ids": each}).encode() + b"\n" for each in documents]
        self.kind = path.suffix
        if self.kind == ".parquet":
            table = pa.table({"input_ids": pa.array(documents, pa.list_(pa.int64()))})
            pq.write_table(table, path, row_group_size=group)
            groups = pq.read_metadata(path).to_dict()["row_groups"]
            self.groups = [sum(c["total_compressed_size"] for c in g["columns"]) for g in groups]
        else:
            data = b"".join(self.lines)
            path.write_bytes(gzip.compress(data, mtime=0) if self.kind == ".gz" else data)
        self.size = path.stat().st_size

    def blocks(self, start, mine, stretch):
        """Return the blocks of the lane for whose bytes `mine` holds. The file is at `start`."""
        rows = range(len(self.documents))
        if self.kind == ".jsonl":
            starts = [0, *accumulate(map(len, self.lines))]
            found = self._cut([row for row in rows if mine(start + starts[row])])
            return [[self.documents[row] for row in block] for block in found]
        sections = [(0, self.size, 0, self._cut(rows))]
        if self.kind == ".parquet":
            ends = [end * self.size // max(sum(self.groups), 1) for end in accumulate(self.groups)]
            groups = [rows[at : at + self.group] for at in rows[:: self.group]]
            spans = zip(pairwise([0, *ends]), groups, strict=False)
            sections = [(low, high, group[0], [group]) for (low, high), group in spans]
        found = []
        for low, high, first, blocks in sections:
            parts = max(math.ceil((high - low) / stretch), 1)
            middles = [low + Fraction(2 * j + 1, 2 * parts) * (high - low) for j in range(parts)]
            if own := [j for j in range(parts) if mine(start + middles[j])]:
                found += [
                    [self.documents[row] for row in block if (row - first) % parts in own]
                    for block in blocks
                ]
        return found

    def _cut(self, rows):
        blocks, size = [], self.block_bytes
        for row in rows:
            if size >= self.block_bytes:
                blocks.append([])
                size = 0
            blocks[-1].append(row)
            size += len(self.lines[row])
        return blocks


def stream(folder, name, files, kind=".jsonl", block_bytes=60, group=4, **options):
    """Write a file for each list of documents. Return the stage, and the files."""
    (folder := folder / name).mkdir()
    written = [
        File(folder / f"{at:03}{kind}", each, block_bytes, group) for at, each in enumerate(files)
    ]
    stage = (
        {"type": "parquet"} if kind == ".parquet" else {"type": "jsonl", "block_bytes": block_bytes}
    )
    return {**stage, "path": str(folder), "stream": True, **options}, written


def cut(documents, sizes):
    return [documents[low:high] for low, high in pairwise([0, *accumulate(sizes)])]


class LanedGraph(RandomGraph):
    """Endless inputs, streamed or indexed, then lanes, then an end."""

    def __init__(self, folder, seed):
        self.lanes = None
        super().__init__(folder, seed)

    def make(self, level, depth):
        if self.lanes:
            return super().make(level, depth)
        self.lanes = self.random.choice([1, 2, 3, 4, 6])
        laned = self._add(type="lanes", input=super().make("batches", 2), count=self.lanes)
        return self._add(type="take", input=laned, count=self.random.randint(24, 36))

    def _source(self):
        pick = self.random.choice
        if pick([True, False, False]):
            return self._add(type="repeat", input=super()._source())
        # Files of very unequal sizes, empty ones, and fewer files or rows than lanes.
        sizes = [pick([0, 1, 2, 5, 40]) for _ in range(pick([0, 1, 3, 8]))] + [pick([3, 25, 60])]
        lengths = [pick([2, 3, 5, 8]) for _ in range(sum(sizes))]
        number = len(self.documents) + 1
        stage, files = stream(
            *(self.folder, f"stream{number}", cut(numbered(number, lengths), sizes)),
            *(pick([".jsonl", ".jsonl.gz", ".parquet"]), pick([1, 150, 900]), pick([2, 7, 999])),
            shuffle=pick([False, {"blocks": 1}, {"blocks": 3}]),
        )
        self.documents[name := self._add(**stage)] = files
        return self._add(type="repeat", input=name)

    def _add(self, **options):
        if options.get("window") == "all":
            options["window"] = 5
        if options["type"] == "concat":
            options["type"] = "round_robin"
        if "run_length" in options:
            options.pop("max_passes", None)
            options["run_length"] = 1
        if options["type"] == "take" and self.stages[options["input"]]["type"] != "lanes":
            options = {"type": "shuffle", "input": options["input"], "window": 3}
        options.pop("times", None)
        return super()._add(**options)
