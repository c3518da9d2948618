"""A copy of `pipelines/` with its data, which the tests of recipes and of docs share."""

import runpy
import shutil
from pathlib import Path

REPO = Path(__file__).parents[2]


def prepared(tmp_path_factory):
    """Return the copy. It is made once for each process, so tests must not change it."""
    folder = tmp_path_factory.getbasetemp() / "pipelines"
    if not folder.exists():
        shutil.copytree(REPO / "pipelines", folder, ignore=shutil.ignore_patterns("data"))
        runpy.run_path(str(folder / "make_data.py"), run_name="__main__")
    return folder
