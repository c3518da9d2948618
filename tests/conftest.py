import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from support.checking import command, findings, repo, write  # noqa: F401 (fixtures)
from support.hub import hub  # noqa: F401 (a fixture)
from support.servers import s3, web  # noqa: F401 (fixtures)

from feedline.runner.ranks import LAUNCHERS
from feedline.util.garbage import uncollected

SAMPLES = Path(os.environ.get("FEEDLINE_SAMPLES", Path(__file__).parents[2] / "shared" / "samples"))

# Under nohup or `&` the signal is ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Full collections would take a twentieth of the time. Young garbage goes as early as ever.
gc.set_threshold(*gc.get_threshold()[:2], 200)


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    """Their own parent, since pytest lists all of its folders whenever it adds one."""
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def cache(caches, monkeypatch):
    """Each test has a cache folder of its own, and is rank 0 of 1."""
    folder = Path(tempfile.mkdtemp(prefix="cache", dir=caches))
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder))
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", *dict(LAUNCHERS)):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def samples():
    """The folder of real public files, which is not part of the project."""
    if not SAMPLES.is_dir():
        pytest.skip("no sample files; set FEEDLINE_SAMPLES to their folder")
    return SAMPLES


@pytest.fixture
def full_stack():
    """For input that is nested until the stack is full, where no finalizer could run.

    A collection at that depth would fail the test for the garbage of earlier ones.
    """
    with uncollected():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collections of garbage need not walk torch and the tests themselves, now or later."""
    with uncollected():
        result = yield
        gc.freeze()
    return result


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("cuda")]
    if marked:
        import torch

        if not torch.cuda.is_available():
            for item in marked:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
