"""What a run takes of the machine, beyond its batches."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import chain, table
from support.transforming import batch, functions, mapping

import feedline

SOURCE = """
    import os
    import torch

    def large(sample):
        return {"x": torch.ones(1 << 18), "pid": os.getpid()}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tensors_from_processes_take_no_shared_memory(tmp_path):
    large = mapping(functions(tmp_path, SOURCE), "large", processes=1)
    spec = chain(table(tmp_path, "rows", n=range(8)), large, batch(2), root=str(tmp_path))
    with feedline.load(spec) as loader:
        given = list(loader)
        assert "/dev/shm" not in Path(f"/proc/{int(given[0]['pid'][0])}/maps").read_text()
    assert [(each["x"].sum(), each["x"].is_shared()) for each in given] == [(1 << 19, False)] * 4


def test_parquet_is_held_in_memory_a_row_group_at_a_time(tmp_path):
    values = pa.FixedSizeListArray.from_arrays(np.arange(1 << 24), 1024)
    pq.write_table(pa.table({"x": values}), tmp_path / "large.parquet", row_group_size=128)
    spec = chain({"type": "parquet", "path": str(tmp_path / "large.parquet")}, batch(64))
    program = (
        f"import feedline, pyarrow\nrows = sum(len(b['x']) for b in feedline.load({spec!r}))\n"
        "print(rows, pyarrow.default_memory_pool().max_memory())"
    )
    rows, peak = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert rows == len(values)
    assert 0 < peak < values.nbytes / 2
