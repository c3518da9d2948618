import collections
import dataclasses
import itertools
import json
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from support.helpers import chain, cli, plain, run, through_json

import feedline
from feedline.testing import check_stage

BATCH = {"type": "batch", "size": 3}


@pytest.fixture
def source(monkeypatch):
    """Make a function importable, and return the stage that calls it."""
    monkeypatch.setitem(sys.modules, "user_data", module := types.ModuleType("user_data"))

    def make(function, **options):
        setattr(module, name := f"make{len(vars(module))}", function)
        return {"type": "python", "target": f"user_data:{name}", **options}

    return make


def sample(row):
    return {"input_ids": [row + 1] * (row * 7 % 11 + 1), "label": row % 3, "text": f"t{row}"}


def generate(count=40):
    return map(sample, range(count))


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=40, get=sample):
        self.count, self.get, self.seen = count, get, []

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        assert type(row) is int
        self.seen.append(row)
        return self.get(row)


class Streamed(torch.utils.data.IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        return generate()


KINDS = {"dataset": Rows, "list": lambda: list(generate()), "stream": Streamed, "once": generate}
AFTER = {
    "bucketize": [{"type": "bucketize", "budget": 30, "window": 7}],
    "pack": [{"type": "pack", "length": 8}, {"type": "batch", "size": 2}],
    "best_fit": [{"type": "pack", "length": 16, "method": "best_fit", "window": 6}, BATCH],
    "shuffle": [{"type": "shuffle", "window": 9}, BATCH],
    "repeat": [{"type": "repeat", "times": 2}, {"type": "bucketize", "budget": 40, "window": 9}],
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_gives_its_samples_in_each_epoch(source, kind):
    with feedline.load(chain(source(KINDS[kind]))) as loader:
        assert [plain(list(loader)) for _ in range(2)] == [list(generate())] * 2


@pytest.mark.parametrize("kind", [Rows, generate])
def test_python_keeps_the_stage_contract(source, kind):
    check_stage("python", source(kind, args=[12]))


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_goes_to_exactly_one_rank_whatever_the_workers(source, kind):
    spec = chain(source(KINDS[kind]), BATCH, runner={"workers": 2, "uneven": "keep"})
    texts = [t for rank in range(3) for b in run(spec, rank=rank, world_size=3) for t in b["text"]]
    assert sorted(texts) == sorted(each["text"] for each in generate())


@pytest.mark.parametrize("after", AFTER)
def test_an_iterable_gives_a_lists_batches_and_resumes_at_every_step(source, after):
    expected = run(chain(source(KINDS["list"]), *AFTER[after]))
    spec = chain(source(generate), *AFTER[after])
    with feedline.load(spec) as loader:
        found, states = zip(*[(plain(b), loader.state_dict()) for b in loader], strict=True)
    assert list(found) == expected
    for step, state in enumerate(states):
        with feedline.load(spec) as resumed:
            resumed.load_state_dict(through_json(state))
            assert plain(list(resumed)) == expected[step + 1 :]


def test_saving_states_does_not_read_an_iterable_again(source):
    def calls(save):
        made = []
        stage = source(lambda: made.append(1) or generate(600))
        spec = chain(stage, {"type": "bucketize", "budget": 200, "window": 50})
        with feedline.load(spec) as loader:
            for _ in loader:
                save and loader.state_dict()
        return len(made)

    assert calls(True) == calls(False) <= 2


def test_a_rank_reads_only_its_rows_and_a_resume_none_before_it(source):
    data = Rows(1000, lambda row: {"row": row})
    with feedline.load(chain(source(lambda: data)), rank=1, world_size=2) as loader:
        assert len(loader) == 500
        loader.seek(400)
        assert [each["row"] for each in loader] == list(range(801, 1000, 2))
    assert sorted(data.seen) == [0, *range(801, 1000, 2)]


def test_a_dataset_is_shuffled_and_sliced_like_any_source(source):
    found = run(chain(source(lambda: range(100), shuffle=True, slice=[0.5, 1])))
    values = [each["value"] for each in found]
    assert sorted(values) == list(range(50, 100)) != values


def test_an_endless_iterable_is_read_in_bounded_memory(source):
    alive, most = weakref.WeakValueDictionary(), 0

    def endless():
        for row in itertools.count():
            alive[row] = values = np.full(2, row)
            yield {"x": values}

    spec = chain(source(endless), {"type": "shuffle", "window": 100}, {"type": "batch", "size": 50})
    with feedline.load(spec) as loader:
        with pytest.raises(TypeError, match="unknown size"):
            len(loader)
        for _ in itertools.islice(loader, 400):
            most = max(most, len(alive))
    assert most < 5000


Pair = collections.namedtuple("Pair", "x y")
Point = dataclasses.make_dataclass("Point", ["x", "y"])


@pytest.mark.parametrize(
    ("data", "batch"),
    [
        (torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2)), None),
        ([Pair(1, "a"), Pair(2, "b")], {"x": [1, 2], "y": ["a", "b"]}),
        ([Point(1, "a"), Point(2, "b")], {"x": [1, 2], "y": ["a", "b"]}),
        (["a", "b"], {"value": ["a", "b"]}),
        (np.eye(2), {"value": [[1, 0], [0, 1]]}),
    ],
)
def test_samples_that_are_not_dicts_get_names(source, data, batch):
    expected = batch or {"item0": [[1, 0], [0, 1]], "item1": [0, 1]}
    assert run(chain(source(lambda: data), BATCH)) == [expected]


def test_a_dict_that_a_generator_reuses_is_copied(source):
    def reusing():
        shared = {}
        for shared["row"] in range(3):
            yield shared

    assert run(chain(source(reusing), BATCH)) == [{"row": [0, 1, 2]}]


def test_a_dataset_that_reads_many_rows_at_once_is_asked_that_way(source):
    class Together(Rows):
        def __getitems__(self, rows):
            return [sample(row) for row in rows]

    data = Together(30)
    assert run(chain(source(lambda: data, fields=["text"]), BATCH))[-1]["text"][-1] == "t29"
    assert not data.seen


def test_arguments_go_by_name_or_position_and_stay_out_of_the_state(source):
    def make(count, token=None):
        return range(count)

    assert len(run(chain(source(make, args=[3])))) == 3
    stage = source(make, args={"count": 2, "token": "s3cret"})
    state = feedline.load(chain(stage)).state_dict()
    assert "s3cret" not in json.dumps(state)
    with pytest.raises(feedline.StateError):
        feedline.load(chain({**stage, "args": {"count": 2}})).load_state_dict(state)


@pytest.mark.parametrize("kind", [list, iter])
def test_samples_whose_keys_differ_are_refused_unless_fields_picks(source, kind):
    stage = source(lambda: kind([{"a": 1}, {"a": 2, "b": 3}]))
    with pytest.raises(feedline.DataError, match=r'row 1: .*"b", which the first one lacks'):
        run(chain(stage))
    with pytest.raises(feedline.DataError, match=r'row 0: .* no field "b"'):
        run(chain({**stage, "fields": ["b"]}))
    assert run(chain({**stage, "fields": ["a"]})) == [{"a": 1}, {"a": 2}]


def test_a_datasets_error_names_the_row_and_can_be_skipped(source):
    stage = source(lambda: Rows(6, lambda row: {"x": 12 // (row % 4)}))
    with pytest.raises(feedline.DataError, match=r"row 0: .*ZeroDivisionError") as caught:
        run(chain(stage))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert run(chain(stage, BATCH, runner={"on_error": "skip"})) == [
        {"x": [0, 12, 6], "is_filler": [True, False, False]},
        {"x": [4, 0, 12], "is_filler": [False, True, False]},
    ]


@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_an_iterable_that_fails_never_looks_as_if_it_ended(source, policy):
    stage = source(lambda: ({"x": 1 // (5 - row)} for row in range(9)))
    with feedline.load(chain(stage, runner={"on_error": policy})) as loader:
        for _ in range(2):
            seen = []
            with pytest.raises(feedline.DataError, match=r"row 5: .*ZeroDivision") as caught:
                seen.extend(loader)
            assert len(seen) == 5 and isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_iterable_that_cannot_be_read_again_is_an_error(source):
    spent = generate(5)
    with feedline.load(chain(source(lambda: spent, fields=["text"]))) as loader:
        assert len(list(loader)) == 5
        with pytest.raises(feedline.DataError, match="read before"):
            list(loader)
    sizes = [10, 3]
    spec = chain(source(lambda: generate(sizes[0]), fields=["text"]))
    loader = feedline.load(spec)
    loader.seek(7)
    sizes.pop(0)
    resumed = feedline.load(spec)
    with pytest.raises(feedline.FeedlineError, match="the same samples each time"):
        resumed.load_state_dict(loader.state_dict())
        list(resumed)


@pytest.mark.parametrize(
    ("function", "options", "told"),
    [
        (generate, {"shuffle": True}, "add a shuffle stage"),
        (Streamed, {"slice": [0, 0.5]}, "cannot slice an iterable"),
        (lambda: {"train": []}, {}, "Keys: train"),
        (lambda: {1, 2}, {}, "return it sorted"),
        (lambda: None, {}, "cannot read the NoneType"),
        ([1, 2], {}, "cannot call"),
    ],
)
def test_what_cannot_work_is_a_spec_error_with_the_remedy(source, function, options, told):
    with pytest.raises(feedline.SpecError, match=told):
        feedline.load(chain(source(function, **options)))


@pytest.mark.parametrize("thread_safe", [False, True])
def test_threads_enter_a_dataset_together_only_if_it_is_thread_safe(source, thread_safe):
    inside, met = [], threading.Event()

    def get(row):
        inside.append(row)
        if len(inside) > 1:
            met.set()
        met.wait(0.02 if thread_safe else 0.001)
        inside.remove(row)
        return {"row": row}

    stage = source(lambda: Rows(200, get), thread_safe=thread_safe)
    assert len(run(chain(stage, runner={"workers": 3}))) == 200
    assert met.is_set() == thread_safe


def test_validation_runs_no_code_and_a_module_beside_the_spec_is_found(tmp_path):
    code = "open(__file__ + '.ran', 'w').close()\ndef make(): return [{'a': 1}]\n"
    (tmp_path / "beside_the_spec.py").write_text(code)
    spec = chain({"type": "python", "target": "beside_the_spec:make"})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    assert cli("validate", tmp_path / "spec.yaml").returncode == 0
    assert not (tmp_path / "beside_the_spec.py.ran").exists()
    assert run(tmp_path / "spec.yaml") == [{"a": 1}]


def test_a_value_with_no_length_and_a_target_that_fails_are_named(source):
    buckets = {"type": "bucketize", "length_field": "x", "budget": 4}
    with pytest.raises(feedline.DataError, match='row 1: field "x" must be a sequence'):
        run(chain(source(lambda: [{"x": [1]}, {"x": None}]), buckets))
    with pytest.raises(feedline.DataError, match=r"user_data:\w+ raised ZeroDivisionError"):
        run(chain(source(lambda: 1 / 0)))


def test_a_rename_is_checked_against_the_fields_that_a_sample_turns_out_to_have(source):
    for fields, told in ({"txt": "a"}, 'no field "txt"'), ({"text": "label"}, "would overwrite"):
        with pytest.raises(feedline.DataError, match=told):
            run(chain(source(generate), {"type": "rename", "fields": fields}))
