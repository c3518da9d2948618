"""Under lanes, users' code runs while planning. `runner.workers` decides on how many threads."""

import threading

import pytest
from support.helpers import chain, numbered, run
from support.streams import cut, stream
from support.transforming import batch, functions, mapping

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")

SOURCE = """
    import threading
    import time

    INSIDE, CROWDS, THREADS = set(), [], set()

    def twice(sample):
        INSIDE.add(own := threading.get_ident())
        THREADS.add(own)
        time.sleep(0.001)
        CROWDS.append(len(INSIDE))
        INSIDE.remove(own)
        if sample["input_ids"][0] // 1000 % 50 == 49:
            raise ValueError("a bad one")
        return {"input_ids": [*sample["input_ids"]] * 2}
"""


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, SOURCE)


@pytest.fixture
def spec(tmp_path, code):
    documents = numbered(0, [1 + at % 5 for at in range(400)])
    source, _ = stream(tmp_path, "text", cut(documents, [100] * 4), block_bytes=1 << 20)

    def made(lanes, workers):
        rows = {"type": "repeat"}, mapping(code, "twice"), {"type": "pack", "length": 8}, batch(4)
        end = {"type": "lanes", "count": lanes}, {"type": "take", "count": 48}
        return chain(source, *rows, *end, runner={"workers": workers, "on_error": "skip"})

    return made


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("workers", [0, 1])
def test_with_no_more_than_one_worker_a_function_has_one_call_at_a_time(code, spec, lanes, workers):
    assert len(run(spec(lanes, workers))) == 48
    assert max(code.CROWDS) == 1
    assert workers or {threading.get_ident()} == code.THREADS


@pytest.mark.parametrize("lanes", [1, 4])
def test_more_workers_share_the_samples_and_change_no_batch(code, spec, lanes):
    assert run(spec(lanes, 0)) == run(spec(lanes, 4))
    assert max(code.CROWDS) > 1
