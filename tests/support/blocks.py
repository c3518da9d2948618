"""Read a source's blocks directly, and compare them with its index."""

import json
from pathlib import Path

import numpy as np
from support.helpers import plain
from support.tables import SKIP, stage

from feedline.contract.registry import lookup
from feedline.contract.stage import Context
from feedline.data.columns import Spans, to_list
from feedline.spec.model import RunnerOptions


def make(kind, path, runner=None, **options):
    cls, given = lookup(kind) if isinstance(kind, str) else kind, stage(kind, path, **options)
    del given["type"]
    context = Context(0, RunnerOptions(**(runner or {})), lambda key: Path.cwd())
    return cls("data", cls.Config(**given), [], context)


def values(table):
    """Return rows in a form in which 1, 1.0 and True differ, and so do arrays and lists."""
    columns = {
        name: [
            (isinstance(column, Spans) and not column.field.plain, repr(plain(each)))
            for each in to_list(column)
        ]
        for name, column in sorted(table.items())
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def good_rows(block):
    return np.array([row for row in range(block.count) if row not in block.bad], np.int64)


def summary(block):
    found = values(block.read(good_rows(block), None))
    return block.first, block.count, block.digest, block.next, block.bad, found


class Streamed:
    def __init__(self, kind, path, block_bytes=1 << 20, runner=None, **options):
        self.source = make(kind, path, runner, stream=True, block_bytes=block_bytes, **options)
        self.units = self.source.units()
        self.fields = self.source.stream_fields(self.units)

    def sections(self):
        return [(unit, each) for unit in self.units for each in self.source.sections(unit)]

    def blocks(self):
        return [block for each in self.sections() for block in self.source.blocks_of(*each)]

    def column(self, name):
        tables = [block.read(good_rows(block), [name]) for block in self.blocks()]
        return [plain(value) for table in tables for value in to_list(table[name])]

    def bad(self):
        return {b.first + row: cause for b in self.blocks() for row, cause in b.bad.items()}


def check(kind, path, sizes=(1, 40, 1 << 20), **options):
    """Assert that a stream gives what the index gives, from every bookmark. Return the rows."""
    indexed = make(kind, path, SKIP, **options)
    indexed.jobs()
    indexed.open()
    expected = values(indexed.read_rows(np.arange(indexed.rows), None))
    places = [indexed.where(row) for row in range(indexed.rows)]
    for size in sizes:
        stream, found, where = Streamed(kind, path, size, **options), [], []
        assert not expected or stream.fields == indexed.fields
        for unit, section in stream.sections():
            blocks = list(stream.source.blocks_of(unit, section))
            whole = list(map(summary, blocks))
            for at, block in enumerate(blocks):
                assert block.count > 0
                assert len(block.digest) == 16
                found += whole[at][-1]
                where += [(str(unit), block.first + row) for row in good_rows(block).tolist()]
                if block.next is None:
                    assert at == len(blocks) - 1
                    continue
                rest = stream.source.blocks_of(unit, section, json.loads(json.dumps(block.next)))
                assert [summary(each) for each, _ in zip(rest, "12", strict=False)] == whole[
                    at + 1 : at + 3
                ]
        assert found == expected, f"blocks of {size} bytes"
        assert where == places
    return expected
