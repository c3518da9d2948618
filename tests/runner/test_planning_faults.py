"""Windows are planned ahead and fetched together, which must not move a fault any sooner."""

import pytest
from support.helpers import chain, corpus, origin

import feedline

WINDOW, SIZE = 12, 2


@feedline.register("_breaks_at_row")
class BreaksAtRow(feedline.Windowed):
    """Keep the order, but fail on the window that holds a row."""

    class Config(feedline.Windowed.Config):
        row: int
        window: int = WINDOW

    kind = "permuter"

    def arrange(self, step, window, key, last):
        if self.config.row in window.firsts(window.row):
            raise ValueError("a broken window")
        return window


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (2, 3)])
@pytest.mark.parametrize("windows", [1, 40, 161])
def test_every_step_before_a_fault_is_delivered(tmp_path, workers, rank, world_size, windows):
    good = windows * WINDOW
    spec = chain(
        corpus(tmp_path, 1, [2] * 5000),
        {"type": "batch", "size": SIZE},
        {"type": "_breaks_at_row", "row": good * SIZE},
        runner={"workers": workers},
    )
    given = []
    with pytest.raises(Exception, match="a broken window"):
        for batch in feedline.load(spec, rank=rank, world_size=world_size):
            given.append(origin(batch["input_ids"][0, 0])[1] // SIZE)
    assert given == list(range(rank, good, world_size))
