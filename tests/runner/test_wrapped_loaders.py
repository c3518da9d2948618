"""A loader inside a torch DataLoader gives its batches once, or says why it cannot."""

import pytest
from support.distributed.pipelines import Wrapped, bucketed, ids, reference
from torch.utils.data import DataLoader

import feedline
from feedline.integrations import check_ranks


@pytest.fixture
def spec(tmp_path):
    return bucketed(tmp_path)


def first_batch(dataset, **options):
    batches = iter(DataLoader(dataset, batch_size=None, **options))
    try:
        return next(batches)
    finally:
        # Left to the garbage collector after an error, each worker takes seconds to stop.
        getattr(batches, "_shutdown_workers", lambda: None)()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_given_as_a_dataset_is_refused(spec, workers):
    with feedline.load(spec) as loader, pytest.raises(TypeError, match="Iterate it directly"):
        first_batch(loader, num_workers=workers)


@pytest.mark.parametrize(
    ("method", "workers"),
    [
        ("fork", 1),
        ("fork", 2),
        pytest.param("spawn", 2, marks=pytest.mark.slow),
        pytest.param("forkserver", 1, marks=pytest.mark.slow),
    ],
)
def test_workers_are_refused_and_leave_the_loader_as_it_was(spec, method, workers):
    with feedline.load(spec) as loader:
        options = {"num_workers": workers, "multiprocessing_context": method}
        with pytest.raises(RuntimeError, match="cannot run in a DataLoader's workers"):
            first_batch(Wrapped(loader), **options)
        assert [list(map(ids, loader))] == reference(spec, 1)


def test_with_no_workers_an_iterable_dataset_passes_each_epoch_through(spec):
    with feedline.load(spec) as loader:
        wrapper = DataLoader(Wrapped(loader), batch_size=None)
        assert [list(map(ids, wrapper)) for _ in range(2)] == reference(spec, 2)


def test_checking_ranks_needs_a_process_group_only_where_there_are_several(spec):
    check_ranks(feedline.load(spec))
    with pytest.raises(RuntimeError, match=r"until torch\.distributed is initialised"):
        check_ranks(feedline.load(spec, rank=0, world_size=2))
