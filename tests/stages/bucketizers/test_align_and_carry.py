from itertools import accumulate

import pytest
import torch
from PIL import Image
from support.commands import as_json, saved
from support.helpers import chain, corpus, numbered, origin, run, table

import feedline
from feedline.testing import check_stage

LENGTHS = [1 + row * 5 % 9 for row in range(30)]
DOCUMENTS = numbered(1, LENGTHS)
FIT = {"type": "pack", "length": 16, "method": "best_fit", "window": 12}
BATCH = {"type": "batch", "size": 3}


def documents_in(row):
    return [DOCUMENTS[at] for at in dict.fromkeys(origin(t)[1] for t in row if t > 10**8)]


def laid_out(documents, width, made, pad):
    row = [
        value
        for at, each in enumerate(documents)
        for value in [*made(at, each), *[pad] * (-len(each) % 4)]
    ]
    return row + [pad] * (width - len(row))


@pytest.mark.parametrize("boundaries", [None, "rows", "flat"])
def test_align_pads_each_document_and_hides_the_padding(tmp_path, boundaries):
    pack = {**FIT, "align": 4, "boundaries": boundaries, "schedule": [{"at": 6, "length": 24}]}
    collate = {"type": "collate", "labels": "copy", "pad": 7, "source_ids": True}
    spec, seen, room = chain(corpus(tmp_path, 1, LENGTHS), pack, BATCH, collate), [], 0
    for step, batch in enumerate(run(spec)):
        for at, ids in enumerate(batch["input_ids"]):
            own = documents_in(ids)
            sizes = [len(each) + -len(each) % 4 for each in own]
            width = sum(sizes) if boundaries == "flat" else 16 if step < 2 else 24
            hidden = [-100] * bool(boundaries)
            expected = {
                "input_ids": (lambda _, each: each, 7),
                "labels": (lambda _, each, first=hidden: first + each[len(first) :], -100),
                "source_id": (lambda _, each: [0] * len(each), -1),
            }
            if boundaries == "rows":
                expected["segment_ids"] = lambda number, each: [number + 1] * len(each), 0
            if boundaries is None:
                expected["attention_mask"] = lambda _, each: [1] * len(each), 0
            for name, how in expected.items():
                assert batch[name][at] == laid_out(own, width, *how), name
            if boundaries:
                ramps = [place for size in sizes for place in range(size)]
                assert batch["position_ids"][at][: len(ramps)] == ramps
            if boundaries == "flat":
                assert batch["cu_seq_lens_q"] == [0, *accumulate(sizes)]
                assert batch["max_length_k"] == max(sizes)
            seen, room = seen + own, room + width
    assert sorted(seen) == DOCUMENTS
    figures = as_json("plan", saved(tmp_path, spec))
    assert figures["padding"] == pytest.approx(1 - sum(LENGTHS) / room)


def test_shifted_labels_never_point_at_the_padding_or_across_it(tmp_path):
    pack = {**FIT, "align": 4, "boundaries": "rows"}
    rows = run(chain(corpus(tmp_path, 1, LENGTHS), pack, {"type": "collate", "labels": "shift"}))
    for row in rows:
        own = documents_in(row["input_ids"])
        assert row["labels"] == laid_out(own, 16, lambda _, each: [*each[1:], -100], -100)


@pytest.mark.parametrize("too_long", ["drop", "split"])
def test_carried_fields_follow_their_documents(tmp_path, too_long):
    source = table(tmp_path, "a", input_ids=DOCUMENTS, title=[f"n{at}" for at in range(30)])
    pack = {**FIT, "length": 8, "carry": ["id", "title"], "too_long": too_long}
    spec = chain(source, {**pack, "boundaries": "rows"}, {"type": "shuffle"}, BATCH)
    for batch in run(spec):
        for at, (ids, places) in enumerate(
            zip(batch["input_ids"], batch["position_ids"], strict=True)
        ):
            rows = [origin(t)[1] for t, place in zip(ids, places, strict=True) if t and not place]
            assert batch["id"][at] == rows and batch["title"][at] == [f"n{row}" for row in rows]


@pytest.mark.parametrize("later", [{"type": "map", "fn": "builtins:dict"}, {"type": "collate"}])
def test_carried_fields_stay_lists_through_later_transforms(tmp_path, later):
    source = table(
        tmp_path, "a", input_ids=[[1] * 9, [2] * 7, [3] * 12], box=[[0, 1], [2, 3], [4, 5]]
    )
    rename = {"type": "rename", "fields": {"box": "boxes"}}
    (batch,) = feedline.load(chain(source, {**FIT, "carry": ["id", "box"]}, rename, later, BATCH))
    assert batch["id"] == [[0, 1], [2]] and batch["boxes"][0][1].equal(torch.tensor([2, 3]))
    assert batch.keys() == {"input_ids", "attention_mask", "id", "boxes"}


@pytest.mark.parametrize("early", [True, False])
def test_images_are_decoded_before_or_after_packing(tmp_path, early):
    for at in range(30):
        Image.new("RGB", (2 + at % 3, 2), (at, 0, 0)).save(tmp_path / f"{at}.png")
    paths = [f"{at}.png" if at % 4 else None for at in range(30)]
    stages = [{"type": "decode", "field": "image", "optional": True}, {**FIT, "carry": ["image"]}]
    source = table(tmp_path, "a", input_ids=DOCUMENTS, image=paths)
    for batch in feedline.load(chain(source, *stages[:: 1 if early else -1], BATCH)):
        for ids, images in zip(batch["input_ids"].tolist(), batch["image"], strict=True):
            rows = [origin(each[0])[1] for each in documents_in(ids)]
            found = [None if each is None else each[0, 0, 0].item() for each in images]
            assert found == [row if row % 4 else None for row in rows]


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("early", [True, False])
def test_a_document_whose_image_is_damaged_becomes_filler_in_its_place(tmp_path, early):
    for at in range(30):
        Image.new("RGB", (2, 2), (at, 0, 0)).save(tmp_path / f"{at}.png")
    (tmp_path / "3.png").write_bytes(b"damaged")
    source = table(tmp_path, "a", input_ids=DOCUMENTS, image=[f"{at}.png" for at in range(30)])
    stages = {"type": "decode", "field": "image"}, {**FIT, "carry": ["image"], "align": 4}
    stages, found = (*stages[:: 1 if early else -1], BATCH), []
    with pytest.raises(feedline.DataError, match=r"row 3 of .*3\.png"):
        run(chain(source, *stages))
    for batch in run(chain(source, *stages, runner={"on_error": "skip"})):
        for ids, images in zip(batch["input_ids"], batch["image"], strict=True):
            reds = [each[0][0][0] for each in images if each is not None]
            assert reds == [origin(each[0])[1] for each in documents_in(ids)]
            found += images
    assert len(found) == 30 and found.count(None) == 1


@pytest.mark.parametrize("early", [True, False])
def test_a_carried_path_starts_beside_its_own_documents_file(tmp_path, early):
    for red in (1, 2):
        (folder := tmp_path / str(red)).mkdir()
        Image.new("RGB", (2, 2), (red, 0, 0)).save(folder / "same.png")
        (folder / "a.jsonl").write_text(f'{{"input_ids": [{red}], "image": "same.png"}}')
    source = {"type": "jsonl", "path": str(tmp_path / "*/a.jsonl")}
    stages = {"type": "decode", "field": "image"}, {**FIT, "carry": ["image"]}
    (row,) = run(chain(source, *stages[:: 1 if early else -1]))
    assert [each[0][0][0] for each in row["image"]] == row["input_ids"][:2] == [1, 2]


@pytest.mark.parametrize(
    ("name", "message"), [("titel", 'did you mean "title"'), ("input_ids", "both pack and carry")]
)
def test_a_field_that_cannot_be_carried_is_an_error(tmp_path, name, message):
    source = table(tmp_path, "a", input_ids=[[1]], title=["a"])
    with pytest.raises(feedline.SpecError, match=message):
        feedline.load(chain(source, {**FIT, "carry": [name]}))


def test_they_keep_the_contract():
    options = {key: value for key, value in FIT.items() if key != "type"}
    later = [{"at": 2, "length": 12}, {"at": 4, "length": 20}]
    check_stage("pack", {**options, "align": 4, "carry": ["label", "text"], "schedule": later})
