"""What belongs to the tokens stays with them, and no mask is lost in silence."""

import json
import random
import warnings

import numpy as np
import pytest
from support.commands import invoke
from support.helpers import chain, run, write_megatron
from support.transforming import batch, column, functions, jsonl, mapping, spelt, tiny_tokenizer

import feedline

pytestmark = pytest.mark.filterwarnings("ignore:.*forced-transform")

PADDED = [
    {"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0]},
    {"input_ids": [7, 8, 9, 0], "attention_mask": [1, 1, 1, 0]},
]
PROMPTED = [
    {"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]},
    {"input_ids": [4, 5], "completion_mask": [0, 1]},
]
SAME = {"type": "map", "fn": "builtins:dict"}
CUT = {"type": "bucketize", "budget": 4, "too_long": "truncate", "window": 1}


def collate(**options):
    return {"type": "collate", **options}


def pack(length, **options):
    return {"type": "pack", "length": length, **options}


def told(spec):
    """Return an epoch's batches, and the messages of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = run(spec)
    said = [str(each.message) for each in caught if each.category is feedline.FeedlineWarning]
    return batches, [each for each in said if "forced-transform" not in each]


@pytest.fixture
def rows(tmp_path):
    return lambda rows, name="a", **options: jsonl(tmp_path / f"{name}.jsonl", rows, **options)


@pytest.mark.parametrize("through", [[], [SAME]])
def test_all_that_goes_with_the_ids_is_cut_with_them(rows, through):
    names = ["attention_mask", "token_type_ids", "position_ids", "assistant_masks"]
    names += ["mm_token_type_ids"]
    six, others = [1, 2, 3, 4, 5, 6], ["decoder_attention_mask", "tags"]
    sample = dict.fromkeys(["input_ids", *names, *others], six) | {"frame_mask": six[:5]}
    (found,) = run(chain(rows([sample]), *through, CUT))
    assert {name: len(found[name][0]) for name in sample} == {
        **dict.fromkeys(["input_ids", *names], 4),
        **dict.fromkeys(others, 6),
        "frame_mask": 5,
    }


def test_a_mask_is_cut_where_the_ids_are_not_kept_and_beside_nulls(rows):
    six = [1, 2, 3, 4, 5, 6]
    source = rows([{"input_ids": six, "a_mask": six}, {"input_ids": six, "a_mask": None}])
    found = run(chain(source, CUT, collate(keep=["a_mask"])))
    assert column(found, "a_mask") == [[1, 2, 3, 4], None]


def test_names_with_a_suffix_and_other_length_fields_have_masks_too(rows):
    six = [1, 2, 3, 4, 5, 6]
    for ids, mask in [("input_ids_chosen", "attention_mask_chosen"), ("tokens", "attention_mask")]:
        (found,) = run(chain(rows([{ids: six, mask: six}], ids), {**CUT, "length_field": ids}))
        assert found[mask] == found[ids] == [[1, 2, 3, 4]]


def test_masks_of_one_stored_width_are_padded_as_their_ids(tmp_path):
    np.savez(tmp_path / "a.npz", input_ids=[[5, 6, 0]], attention_mask=[[1, 1, 0]], x=[[1, 2, 3]])
    source = {"type": "arrays", "path": str(tmp_path / "a.npz")}
    stages = {"type": "bucketize", "budget": 4, "pad_to_multiple": 4}, collate(labels="copy", pad=9)
    assert run(chain(source, *stages)) == [
        {
            "input_ids": [[5, 6, 0, 9]],
            "attention_mask": [[1, 1, 0, 0]],
            "x": [[1, 2, 3]],
            "labels": [[5, 6, -100, -100]],
        }
    ]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("how", ["copy", "shift"])
def test_labels_are_made_for_the_rows_whose_own_are_null(tmp_path, how, size):
    given = [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, {"input_ids": [4, 5]}]
    whole = [given[0], {**given[1], "labels": [4, 5]}]
    found, wanted = (
        run(chain(jsonl(tmp_path / f"{at}.jsonl", each), batch(size), collate(labels=how)))
        for at, each in enumerate([given, whole])
    )
    assert found == wanted


@pytest.mark.parametrize("keep", [None, ["input_ids"]])
def test_stored_padding_has_no_labels(rows, keep):
    batches, said = told(chain(rows(PADDED), batch(2), collate(labels="copy", keep=keep)))
    assert batches[0]["labels"] == [[5, 6, -100, -100], [7, 8, 9, -100]]
    assert batches[0]["attention_mask"] == [[1, 1, 0, 0], [1, 1, 1, 0]]
    assert not said


@pytest.mark.parametrize(("before", "after"), [([], []), ([SAME], []), ([], [SAME])])
def test_packed_padding_is_told_of_and_has_no_labels(rows, before, after):
    stages = *before, pack(8), *after, batch(1), collate(labels="copy")
    batches, [said] = told(chain(rows(PADDED), *stages))
    assert batches == [
        {"input_ids": [[5, 6, 0, 0, 7, 8, 9, 0]], "labels": [[5, 6, -100, -100, 7, 8, 9, -100]]}
    ]
    assert "packed-padding" in said and "row 0" in said


def test_padding_far_into_the_data_still_has_no_labels(rows):
    clean = [{"input_ids": [1] * 4, "attention_mask": [1] * 4}] * 40_000
    spec = chain(rows(clean + PADDED), pack(8), batch(1000), collate(labels="copy"))
    assert told(spec)[0][-1]["labels"] == [[5, 6, -100, -100, 7, 8, 9, -100]]


@pytest.mark.parametrize("through", [[], [SAME]])
def test_a_mask_that_pack_drops_is_told_of_unless_collate_uses_it(rows, through):
    stages = rows(PROMPTED), *through, pack(5), batch(1)
    batches, [said] = told(chain(*stages, collate(labels="copy")))
    assert batches[0]["labels"] == [[1, 2, 3, 4, 5]]
    assert "dropped-mask" in said and "mask: completion_mask" in said
    assert told(chain(*stages, collate(labels="copy", mask="completion_mask"))) == (
        [{"input_ids": [[1, 2, 3, 4, 5]], "labels": [[-100, -100, 3, -100, 5]]}],
        [],
    )


def test_labels_that_pack_drops_and_collate_makes_anew_are_told_of(rows):
    source = rows([{"input_ids": [1, 2], "labels": [-100, 2]}])
    [said] = told(chain(source, pack(2, aligned=[]), collate(labels="copy")))[1]
    assert 'leaves out "labels"' in said


def test_masks_that_hide_nothing_more_set_off_no_warning(rows):
    sample = {"input_ids": [1, 2], "labels": [-100, 2], "attention_mask": [1, 1], "id": "x"}
    sample |= {"completion_mask": [0, 1], "special_tokens_mask": [1, 0], "token_type_ids": [0, 0]}
    for through in [], [SAME]:
        assert told(chain(rows([sample]), *through, pack(2), collate(labels="copy")))[1] == []


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_mask_is_padded_with_zeros_in_the_samples_where_it_is_per_token(rows, side):
    source = rows([*PROMPTED, {"input_ids": [6, 7, 8], "completion_mask": [1]}])
    (found,) = run(chain(source, batch(3), collate(pad=9, side=side)))
    expected = {"right": [[0, 1, 0], [1, 9, 9]], "left": [[0, 0, 1], [9, 9, 1]]}
    assert found["completion_mask"][1:] == expected[side]
    assert found["completion_mask_length"] == [3, 2, 1]
    (found,) = run(chain(rows(PROMPTED, "b"), batch(2), collate(pad={"completion_mask": 7})))
    assert found["completion_mask"][1] == [0, 1, 7]


@pytest.mark.filterwarnings("ignore:.*dropped-mask")
def test_a_mask_that_cannot_work_is_refused(rows):
    with pytest.raises(feedline.SpecError, match='did you mean "completion_mask"'):
        run(chain(rows(PROMPTED), pack(5), collate(labels="copy", mask="completion_msk")))
    with pytest.raises(feedline.SpecError, match="has no labels"):
        run(chain(rows(PROMPTED), collate(mask="completion_mask")))
    with pytest.raises(feedline.DataError, match='no field "typo"'):
        run(chain(rows(PROMPTED), SAME, pack(5), collate(labels="copy", mask="typo")))


@pytest.mark.parametrize("stages", [[pack(7), batch(1)], [batch(3)]])
def test_a_sample_whose_mask_has_another_length_is_bad(rows, stages):
    source = rows([*PROMPTED, {"input_ids": [6, 7], "completion_mask": [1]}])
    stages = source, *stages, collate(labels="copy", mask="completion_mask")
    with pytest.raises(feedline.DataError, match=r"row 2 .*1 and 2 values"):
        run(chain(*stages))
    (found,) = run(chain(*stages, runner={"on_error": "skip"}))
    assert [each for row in found["labels"] for each in row if each != -100] == [3, 5]
    assert np.shape(found["labels"]) == np.shape(found["input_ids"])


def test_an_end_token_goes_on_with_masks_and_positions(rows):
    source = rows([{"input_ids": [1, 2], "assistant_masks": [0, 1], "position_ids": [0, 1]}])
    assert run(chain(source, pack(3, eos=9, aligned=["assistant_masks", "position_ids"]))) == [
        {"input_ids": [1, 2, 9], "assistant_masks": [0, 1, 1], "position_ids": [0, 1, 2]}
    ]


@pytest.mark.parametrize("cached", [[], [{"type": "cache"}]])
@pytest.mark.parametrize("last", [[batch(2)], [pack(9), batch(1)]])
def test_text_that_is_mixed_with_conversations_gets_labels(rows, tmp_path, cached, last):
    template = "{% for m in messages %}{{ m.role[0] }}{{ m.content }};{% endfor %}"
    template += "{% if add_generation_prompt %}a{% endif %}"
    tokenize = tiny_tokenizer(tmp_path / "t", template=template)
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    mix = {"type": "concat", "inputs": ["chat_ids", "text_ids"]}
    spec = chain(mix, *cached, *last, collate(labels="copy"))
    spec["stages"] |= {
        "chats": rows([{"messages": turns}], "chats"),
        "texts": rows([{"text": "xyz"}], "texts"),
        "chat_ids": {**tokenize, "input": "chats", "field": "messages"},
        "text_ids": {**tokenize, "input": "texts"},
    }
    (found,) = run(spec)
    assert spelt(each for row in found["labels"] for each in row).rstrip("_") == "____A;xyz"


@pytest.mark.parametrize("through", [SAME, {"type": "take", "count": 9}, collate(labels="copy")])
def test_inputs_without_labels_get_them_only_if_collate_makes_labels(rows, through):
    spec = chain({"type": "concat", "inputs": ["a", "c"]}, batch(3), collate(labels="copy"))
    spec["stages"] |= {
        "a": rows([{"input_ids": [1, 2], "attention_mask": [1, 1], "labels": [-100, 2]}]),
        "b": rows(PADDED, "b"),
        "c": {**through, "input": "b"},
    }
    assert run(spec)[0]["labels"] == [[-100, 2, -100, -100], [5, 6, -100, -100], [7, 8, 9, -100]]
    spec["stages"]["s2"]["labels"] = None
    if "labels" not in through:
        with pytest.raises(feedline.FeedlineError, match="labels"):
            run(spec)


def test_a_mask_that_only_some_inputs_have_works_through_pack(rows):
    mix = {"type": "concat", "inputs": ["a", "b"]}
    spec = chain(mix, pack(7), collate(labels="copy", mask="completion_mask"))
    spec["stages"] |= {"a": rows(PROMPTED), "b": rows([{"input_ids": [6, 7]}], "b")}
    assert run(spec)[0]["labels"] == [-100, -100, 3, -100, 5, 6, 7]
    del spec["stages"]["s2"]["mask"]
    assert "dropped-mask" in told(spec)[1][0]


def test_packed_rows_that_get_labels_in_a_mix_get_none_on_padding(rows):
    spec = chain({"type": "concat", "inputs": ["c", "d"]}, batch(2), collate(labels="copy"))
    spec["stages"] |= {"a": rows([{"input_ids": [1] * 4, "labels": [-100, 1, 1, 1]}])}
    spec["stages"] |= {"b": rows(PADDED, "b"), "c": pack(4, input="a"), "d": pack(4, input="b")}
    assert told(spec)[0][0]["labels"] == [[-100, 1, 1, 1], [5, 6, -100, -100]]


def test_a_mask_of_any_name_serves_samples_that_are_cut(rows):
    source = rows([{"input_ids": [1, 2, 3, 4, 5], "train": [0, 1, 0, 1, 1]}])
    (found,) = run(chain(source, CUT, collate(labels="copy", mask="train")))
    assert found["labels"] == [[-100, 2, -100, 4]]


@pytest.mark.parametrize("name", ["labels", "assistant_masks"])
def test_what_keep_leaves_out_of_the_labels_is_told_of(rows, name):
    stages = rows([{"input_ids": [1, 2], name: [-100 * (name == "labels"), 1]}]), batch(1)
    batches, [said] = told(chain(*stages, collate(labels="copy", keep=["input_ids"])))
    assert batches[0]["labels"] == [[1, 2]]
    assert "dropped-mask" in said and f'"{name}"' in said
    assert told(chain(*stages, collate(labels="copy", keep=["input_ids", name])))[1] == []
    assert told(chain(*stages, collate(keep=["input_ids"])))[1] == []


def test_images_that_pack_drops_are_told_of(rows, tmp_path):
    from PIL import Image

    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    source = rows([{"input_ids": [1, 2], "png": "a.png"}])
    decode = {"type": "decode", "field": "png"}
    for stages in [decode], [decode, SAME]:
        batches, [said] = told(chain(source, *stages, pack(2)))
        assert batches == [{"input_ids": [1, 2]}]
        assert "dropped-media" in said and '"png"' in said
    assert told(chain(source, decode, collate(keep=["input_ids"]), pack(2)))[1] == []


def test_filler_has_masks_as_long_as_its_ids(rows, tmp_path):
    text = "def mask(s):\n assert len(s['input_ids']) < 3\n return {'a_mask': s['input_ids'] > 0}"
    stage = mapping(functions(tmp_path, text), "mask", writes=["a_mask"])
    source = rows([{"input_ids": [1]}, {"input_ids": [1, 2, 3]}, {"input_ids": [1, 2]}])
    (found,) = run(chain(source, stage, batch(3), runner={"on_error": "skip"}))
    assert found["a_mask"] == [[1, 0, 0], [0, 0, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("samples", "code"), [(PADDED, "packed-padding"), (PROMPTED, "dropped-mask")]
)
def test_validate_tells_from_the_first_rows_and_needs_no_device(rows, tmp_path, samples, code):
    device = {"type": "to_device", "device": "cuda:77"}
    (tmp_path / "spec.yaml").write_text(json.dumps(chain(rows(samples), pack(4), batch(1), device)))
    done = invoke("validate", tmp_path / "spec.yaml", "--data", "--format", "json")
    assert done.returncode == 0
    assert [each["code"] for each in json.loads(done.stdout)["diagnostics"]] == [code]


def test_validate_reads_no_stored_tokens(tmp_path, web):
    write_megatron(web.folder / "a", [[1, 2, 3]] * 4)
    stages = {"type": "megatron", "path": f"{web.url}/a"}, pack(4), collate(vocab_size=9)
    (tmp_path / "spec.yaml").write_text(json.dumps(chain(*stages)))
    assert invoke("validate", tmp_path / "spec.yaml", "--data", "--strict").returncode == 0
    assert ".bin" not in str(web.gets)
    assert run(chain(*stages))
    assert ".bin" in str(web.gets)


def test_a_first_row_that_fails_is_no_error_of_validate(rows, tmp_path):
    code = functions(tmp_path, "def gpu(sample):\n raise RuntimeError('no CUDA')")
    spec = chain(rows(PADDED), mapping(code, "gpu"), batch(1))
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    assert invoke("validate", tmp_path / "spec.yaml", "--data", "--strict").returncode == 0


def random_samples(rng, prefixes, stored):
    """Each id is its own, so that a reference can tell where it came from."""
    ids, samples = iter(range(10, 10**6)), []
    for _ in range(rng.randint(4, 14)):
        samples.append({})
        for prefix in prefixes:
            own = [next(ids) for _ in range(rng.randint(1, 9))]
            fields = {
                "input_ids": own,
                "attention_mask": [int(rng.random() < 0.8) for _ in own],
                "completion_mask": [int(rng.random() < 0.6) for _ in own],
                "token_type_ids": [rng.randint(1, 3) for _ in own],
                "labels": [each if rng.random() < 0.7 else -100 for each in own],
            }
            samples[-1] |= {prefix + name: fields[name] for name in ["input_ids", *stored]}
    return samples


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("seed", range(120))
def test_every_token_keeps_its_own_masks_and_label(rows, seed):
    rng, (pad, eos) = random.Random(seed), (1, 2)
    kind = ["batch", "bucketize", "pack"][seed % 3]
    prefixes = rng.choice([[""], ["chosen_"], ["chosen_", "rejected_"]][: 3 - (kind == "pack")])
    stored = ["attention_mask", "completion_mask", "token_type_ids", "labels"]
    stored = [name for name in stored if rng.random() < 0.6]
    samples, names = random_samples(rng, prefixes, stored), [f"{p}input_ids" for p in prefixes]
    stages, boundaries = [batch(3)], None
    if kind == "bucketize":
        stages = [{**CUT, "budget": rng.choice([8, 12, 24]), "window": rng.choice([1, 5])}]
        stages[0] |= {"length_field": names, "pad_to_multiple": rng.choice([1, 4])}
        if len(names) == 1 and rng.random() < 0.3:
            stages[0] |= {"mode": "clipping", "pad_to_multiple": 1}
    elif kind == "pack":
        boundaries = rng.choice([None, "rows", "flat"])
        options = {
            "length_field": names[0],
            "boundaries": boundaries,
            "eos": rng.choice([None, eos]),
        }
        if rng.random() < 0.5:
            options |= {"method": "best_fit", "too_long": rng.choice(["split", "truncate"])}
        if rng.random() < 0.3:
            options["aligned"] = [prefixes[0] + name for name in stored]
        stages.insert(0, pack(4, **options))
    shift, mask = rng.random() < 0.5, "completion_mask" in stored and rng.random() < 0.7
    options = {"labels": "shift" if shift else "copy", "side": rng.choice(["left", "right"])}
    options |= {"pad": pad, "mask": "completion_mask" if mask else None}
    stages.insert(rng.randint(0, len(stages)), collate(**options))
    if rng.random() < 0.3:
        stages.insert(rng.choice([0, len(stages)]), SAME)

    facts = {pad: dict.fromkeys(stored, 0) | {"labels": -100}}
    facts[eos] = dict.fromkeys(stored, 1) | {"token_type_ids": 0, "labels": eos}
    for sample in samples:
        for prefix in prefixes:
            for at, token in enumerate(sample[f"{prefix}input_ids"]):
                own = facts[token] = {name: sample[prefix + name][at] for name in stored}
                own.setdefault("labels", token if own.get("attention_mask", 1) else -100)
                if mask and not own["completion_mask"]:
                    own["labels"] = -100

    batches = run(chain(rows(samples), *stages))
    assert batches
    for found in batches:
        for prefix in prefixes:
            for at, ids in enumerate(found[f"{prefix}input_ids"]):
                labels = [facts[token]["labels"] for token in ids]
                if boundaries:
                    places = found["position_ids"][at]
                    labels = [each if n else -100 for each, n in zip(labels, places, strict=True)]
                if shift:
                    pairs = zip(ids, [*labels[1:], -100], strict=True)
                    labels = [-100 if token == pad else label for token, label in pairs]
                assert found[f"{prefix}labels"][at] == labels
                delivered = stored if kind != "pack" or "aligned" in str(stages) else []
                for name in set(delivered) - {"labels"}:
                    assert found[prefix + name][at] == [facts[token][name] for token in ids]


def test_a_stored_mask_hides_labels_only_in_the_rows_where_it_is_per_token(rows):
    other = {"input_ids": [1, 2, 3, 4], "attention_mask": [0, 1]}
    [given] = run(chain(rows([PADDED[0], other, PADDED[1]]), batch(3), collate(labels="copy")))
    assert given["labels"] == [[5, 6, -100, -100], [1, 2, 3, 4], [7, 8, 9, -100]]


def test_a_mask_of_fractions_hides_only_its_zeros_through_pack(rows):
    source = rows([{"input_ids": [1, 2, 3], "weights": [0.0, 0.5, 1.0]}])
    [given] = run(chain(source, pack(3), collate(labels="copy", mask="weights")))
    assert given["labels"] == [-100, 2, 3]


def test_labels_are_cut_with_the_decoders_ids(rows):
    ids = [1, 2, 3, 4, 5, 6]
    source = rows([dict.fromkeys(["input_ids", "decoder_input_ids", "labels"], ids)])
    for field, aligned, labels in [
        ("input_ids", {}, ids),
        ("input_ids", {"aligned": []}, ids),
        ("input_ids", {"aligned": ["labels"]}, ids[:4]),
        ("decoder_input_ids", {}, ids[:4]),
    ]:
        [given] = run(chain(source, {**CUT, "length_field": field, **aligned}))
        assert (given[field], given["labels"]) == ([ids[:4]], [labels])
