import warnings

import numpy as np
import pytest
import torch
from support.helpers import chain, corpus, run, write_megatron
from support.transforming import batch, column, functions, jsonl, mapping

import feedline


@pytest.fixture
def source(tmp_path):
    return write_megatron(tmp_path / "a", [[1, 2, 3], [4], [5, 6]], "uint16")


def collate(**options):
    return {"type": "collate", **options}


def test_a_plain_batch_stacks_pads_and_keeps_lists(tmp_path):
    rows = [
        {"input_ids": [1, 2], "labels": [3, 4], "f": [0.5], "n": 1, "t": "a", "o": {"k": 1}},
        {"input_ids": [5], "labels": [6], "f": [1.5, 2.5], "n": 2, "t": "b", "o": None},
    ]
    assert run(chain(jsonl(tmp_path / "a.jsonl", rows), batch(2))) == [
        {
            "input_ids": [[1, 2], [5, 0]],
            "attention_mask": [[1, 1], [1, 0]],
            "labels": [[3, 4], [6, -100]],
            "f": [[0.5, 0], [1.5, 2.5]],
            "f_length": [1, 2],
            "n": [1, 2],
            "t": ["a", "b"],
            "o": [{"k": 1}, None],
        }
    ]


def test_prefixed_fields_are_padded_alike(tmp_path):
    rows = [{"a_input_ids": ids, "a_labels": ids, "b_input_ids": [7]} for ids in ([1, 2], [3])]
    (found,) = run(chain(jsonl(tmp_path / "a.jsonl", rows), batch(2)))
    assert found["a_labels"] == [[1, 2], [3, -100]]
    assert (found["a_attention_mask"], found["b_attention_mask"]) == ([[1, 1], [1, 0]], [[1], [1]])


@pytest.mark.parametrize("after", [False, True])
def test_pad_side_and_labels_work_before_or_after_batching(source, after):
    stages = [collate(pad=9, side="left", labels="copy"), batch(3)]
    assert run(chain(source, *(stages[::-1] if after else stages))) == [
        {
            "input_ids": [[1, 2, 3], [9, 9, 4], [9, 5, 6]],
            "attention_mask": [[1, 1, 1], [0, 0, 1], [0, 1, 1]],
            "labels": [[1, 2, 3], [-100, -100, 4], [-100, 5, 6]],
        }
    ]


def test_shifted_labels_are_the_next_tokens(source):
    (found,) = run(chain(source, batch(3), collate(labels="shift")))
    assert found["labels"] == [[2, 3, -100], [-100, -100, -100], [6, -100, -100]]
    pack = {"type": "pack", "length": 2, "overlap": 1}
    assert run(chain(source, pack, batch(2), collate(labels="shift"))) == [
        {"input_ids": [[1, 2], [3, 4]], "labels": [[2, 3], [4, 5]]}
    ]


def test_shifted_labels_never_cross_documents_that_have_boundaries(source):
    pack = {"type": "pack", "length": 6, "boundaries": "rows"}
    (found,) = run(chain(source, pack, batch(1), collate(labels="shift")))
    assert found["labels"] == [[2, 3, -100, -100, 6, -100]]


def test_labels_that_the_data_has_are_kept(tmp_path):
    rows = jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}])
    assert run(chain(rows, batch(1), collate(labels="copy")))[0]["labels"] == [[-100, -100, 3]]
    assert run(chain(rows, batch(1), collate(labels="shift")))[0]["labels"] == [[-100, 3, -100]]


def test_a_pad_number_leaves_masks_alone(tmp_path):
    rows = [{"input_ids": [1] * n, "loss_mask": [1] * n} for n in (1, 2)]
    (found,) = run(chain(jsonl(tmp_path / "a.jsonl", rows), batch(2), collate(pad=7)))
    assert (found["input_ids"][0], found["loss_mask"][0]) == ([1, 7], [1, 0])


def test_naming_a_field_in_pad_makes_it_variable(tmp_path):
    code = functions(
        tmp_path,
        """
        import numpy as np
        def ones(sample):
            return {"x": np.ones(1 + (sample["n"] == 39))}
        """,
    )
    stages = jsonl(tmp_path / "a.jsonl", [{"n": n} for n in range(40)]), mapping(code, "ones")
    with pytest.raises(feedline.DataError, match=r"pad: \{x: 0\}"):
        run(chain(*stages, batch(2)))
    found = run(chain(*stages, batch(2), collate(pad={"x": -1})))
    assert found[0] == {"x": [[1], [1]], "x_length": [1, 1]}
    assert found[-1] == {"x": [[1, -1], [1, 1]], "x_length": [1, 2]}


def test_dtypes_convert_as_torch_does(tmp_path, source):
    values = np.random.default_rng(0).normal(size=(50, 7)).astype("float32")
    values[0, :3] = np.inf, 1.00390625, 1.01171875
    np.savez(tmp_path / "a.npz", x=values, y=values[:, 4])
    rows = {"type": "arrays", "path": str(tmp_path / "a.npz")}
    dtypes = {"x": "bfloat16", "y": "float16"}
    (found,) = feedline.load(chain(rows, batch(50), collate(dtypes=dtypes)))
    assert torch.equal(found["x"], torch.from_numpy(values).bfloat16())
    assert torch.equal(found["y"], torch.from_numpy(values[:, 4]).half())
    dtypes = {"input_ids": "int32", "attention_mask": "bool"}
    (found,) = feedline.load(chain(source, batch(3), collate(dtypes=dtypes)))
    assert [each.dtype for each in found.values()] == [torch.int32, torch.bool]
    assert found["attention_mask"][1].tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ([300], {"dtypes": {"x": "uint8"}}, "does not fit in uint8"),
        ([0.5], {"dtypes": {"x": "int64"}}, "does not fit in int64"),
        ([1], {"dtypes": {"x": "uint8"}, "pad": -1}, "cannot hold the pad value -1"),
        ([1], {"pad": 0.5}, "cannot hold the pad value 0.5"),
    ],
)
def test_no_value_is_changed_to_fit_a_type(tmp_path, value, options, message):
    rows = jsonl(tmp_path / "a.jsonl", [{"x": value}, {"x": value * 2}])
    with pytest.raises(feedline.DataError, match=message):
        run(chain(rows, batch(2), collate(**options)))


def test_source_ids_mark_each_row_or_packed_token(tmp_path):
    stages = {"a": corpus(tmp_path, 0, [2, 2]), "b": corpus(tmp_path, 1, [1, 1])}
    stages["mix"] = {"type": "round_robin", "inputs": ["a", "b"]}
    stages["ids"] = collate(input="mix", source_ids=True)
    assert run({"stages": {**stages, "out": {**batch(4), "input": "ids"}}})[0]["source_id"] == [
        *(0, 1, 0, 1)
    ]
    packed = {"type": "pack", "length": 6, "input": "ids"}
    assert run({"stages": {**stages, "out": packed}})[0]["source_id"] == [0, 0, 1, 0, 0, 1]


def test_keep_clears_a_clash_between_mixed_inputs(tmp_path):
    stages = {
        "a": jsonl(tmp_path / "a.jsonl", [{"n": 1, "id": "x", "only": 1}]),
        "b": jsonl(tmp_path / "b.jsonl", [{"n": 2, "id": 7}]),
        "mix": {"type": "concat", "inputs": ["a", "b"]},
        "batches": {**batch(2), "input": "mix"},
    }
    with pytest.raises(feedline.SpecError, match="keep"):
        run({"stages": stages})
    assert run({"stages": {**stages, "out": collate(input="batches", keep=["n"])}}) == [
        {"n": [1, 2]}
    ]


@pytest.mark.parametrize("through", [[], [{"type": "map", "fn": "builtins:dict"}]])
def test_keep_may_name_what_the_batch_gains(tmp_path, through):
    rows = jsonl(tmp_path / "a.jsonl", [{"input_ids": [1], "t": "x"}])
    keep = ["input_ids", "attention_mask", "labels"]
    assert list(run(chain(rows, *through, batch(1), collate(keep=keep, labels="copy")))[0]) == keep


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["txet"]}, 'did you mean "text"'),
        ({"keep": ["text"], "pad": {"x": 0}}, "does not keep"),
        ({"dtypes": {"text": "int64"}}, "only numbers"),
        ({"labels": "copy"}, "needs input_ids"),
        ({"fn": "builtins:list", "pad": 0}, "would do nothing"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    rows = jsonl(tmp_path / "a.jsonl", [{"text": "a", "x": [1]}])
    with pytest.raises(feedline.SpecError, match=message):
        run(chain(rows, batch(1), collate(**options)))


def test_a_function_is_given_the_samples_of_each_batch(tmp_path, source):
    text = "def join(samples):\n return [s['input_ids'].tolist() for s in samples], len(samples)"
    name = functions(tmp_path, text + "\ndef fails(samples):\n raise OSError('no')").__name__
    found = run(chain(source, batch(2), collate(fn=f"{name}:join")))
    assert found == [[[[1, 2, 3], [4]], 2], [[[5, 6]], 1]]
    with pytest.raises(feedline.DataError, match=r'row 0 .*"s2".*OSError: no'):
        run(chain(source, batch(2), collate(fn=f"{name}:fails")))


def test_an_id_beyond_the_vocabulary_names_its_row(tmp_path):
    rows = write_megatron(tmp_path / "a", [[1, 2], [3, 70_000], [4, 5]])
    packed = rows, {"type": "pack", "length": 6}, batch(1)
    assert run(chain(*packed, collate(vocab_size=70_001, labels="copy")))
    with pytest.raises(feedline.DataError, match=r"row 1 of .*id 70000.*vocab_size 70000"):
        run(chain(*packed, collate(vocab_size=70_000)))


def test_a_renamed_field_can_be_planned_with_and_counts_as_tokens(tmp_path):
    rows = jsonl(tmp_path / "a.jsonl", [{"ids": [1, 2, 3], "a": 1, "b": 2}] * 2)
    rename = {"type": "rename", "fields": {"ids": "input_ids", "a": "b", "b": "a"}}
    with warnings.catch_warnings(action="error"):
        found = run(chain(rows, rename, {"type": "pack", "length": 2}))
    assert column(found, "input_ids") == [1, 2, 3, 1, 2, 3]
    with feedline.load(chain(rows, rename)) as loader:
        assert [(each["a"], each["b"]) for each in loader] == [(2, 1)] * 2
        assert loader.stats()["tokens"] == 6


def test_a_rename_after_batching_keeps_the_padding(source):
    bucketize = {"type": "bucketize", "budget": 12, "pad_to_multiple": 4}
    rename = {"type": "rename", "fields": {"input_ids": "x"}}
    assert run(chain(source, bucketize, collate(pad={"input_ids": 9}), rename)) == [
        {"x": [[4, 9, 9, 9], [5, 6, 9, 9], [1, 2, 3, 9]], "x_length": [1, 2, 3]}
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"a": "b"}, "overwrite"), ({"c": "d"}, 'field "c"'), ({"a": "c", "b": "c"}, "both")],
)
def test_a_rename_never_loses_a_field(tmp_path, fields, message):
    rows = jsonl(tmp_path / "a.jsonl", [{"a": 1, "b": 2}])
    with pytest.raises(feedline.SpecError, match=message):
        run(chain(rows, {"type": "rename", "fields": fields}))
