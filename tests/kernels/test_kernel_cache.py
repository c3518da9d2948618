"""Kernels compile once on a machine. Each test runs processes on its own copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import feedline
from feedline.kernels.random import uniform

pytestmark = pytest.mark.slow

# The ranks are forked before any kernel is used, and then all ask for one at once.
PROGRAM = """
import json, multiprocessing, sys
from numba.core import event
from numba.core.registry import cpu_target
import feedline
from feedline.kernels.random import uniform

assert feedline.__file__.startswith(sys.argv[1]), feedline.__file__
# What Numba sets up on first use is then done once, and not in each rank.
cpu_target.target_context.refresh()
forks, count = multiprocessing.get_context("fork"), int(sys.argv[2])
together = forks.Barrier(count)

def rank(_):
    together.wait()
    with event.install_recorder("numba:run_pass") as passes:
        values = uniform(7, 0, 50).tolist()
    return any(each.data["qualname"] == "_uniform" for _, each in passes.buffer), values

with forks.Pool(count) as pool:
    print(json.dumps(pool.map(rank, range(count), 1)))
"""


@pytest.fixture
def package(tmp_path):
    copy = tmp_path / "site" / "feedline"
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(feedline.__file__).parent, copy, ignore=ignored)


def block(folder):
    """Put a file where a folder would be made. Unlike permissions, that stops root too."""
    folder.write_text("")


def compilations(package, count=1):
    """Run a kernel in new processes, and return how many of them compiled it."""
    home = package.parents[1] / "home"
    env = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    env |= {"PYTHONPATH": str(package.parent), "HOME": str(home), "XDG_CACHE_HOME": str(home)}
    line = [sys.executable, "-c", PROGRAM, package, str(count)]
    answers = json.loads(subprocess.check_output(line, env=env))
    assert [values for _, values in answers] == [uniform(7, 0, 50).tolist()] * count
    return sum(compiled for compiled, _ in answers)


@pytest.mark.parametrize("read_only", [False, True], ids=["writable", "read-only"])
def test_of_eight_ranks_that_start_at_once_one_compiles_and_no_later_run_does(package, read_only):
    if read_only:
        block(package / "kernels" / "__pycache__")
    assert compilations(package, 8) == 1
    assert compilations(package) == 0
    assert any(package.rglob("*.nbi")) != read_only


def test_kernels_still_run_where_nothing_can_be_written(package, tmp_path):
    block(package / "kernels" / "__pycache__")
    block(tmp_path / "home")
    assert compilations(package) == 1


def test_a_damaged_cache_costs_one_compilation(package):
    compilations(package)
    for pattern in "*.nbi", "*.nbc":
        (file,) = package.rglob(pattern)
        file.write_bytes(file.read_bytes()[:40])
        assert [compilations(package), compilations(package)] == [1, 0], pattern
