"""A whole process up to the demo's first batch, with the kernel cache empty and filled."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from commands import command, first_batch, python
from timing import in_turns, row, timed


def measure(settings):
    with tempfile.TemporaryDirectory() as name:
        command("init", Path(name) / "demo")
        spec_file, kernels = Path(name) / "demo/pipeline.yaml", Path(name) / "kernels"
        command("index", spec_file)
        env = {**os.environ, "NUMBA_CACHE_DIR": str(kernels)}
        warm, pairs = partial(timed, first_batch, spec_file, env), min(settings.pairs, 3)

        def cold():
            shutil.rmtree(kernels, ignore_errors=True)
            return warm()

        found = in_turns(cold, warm, pairs)
        yield row("first run", "s", "the same with kernels cached", found, most=1.5)
        found = in_turns(warm, partial(timed, python, "-c", "import torch"), pairs)
        yield row("later runs", "s", "import torch alone", found)
