"""Each recipe in pipelines/ does what its comments and docs/guides/recipes.md say."""

import json
import re
import runpy
import shutil
import sys
import warnings
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from support.commands import as_json, invoke
from support.distributed import launcher
from support.helpers import plain, run
from support.recipes import REPO, prepared

import feedline

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

NAMES = sorted(path.stem for path in (REPO / "pipelines").glob("*.yaml"))
END, USER, ASSISTANT = 256, 258, 259


@pytest.fixture
def folder(tmp_path_factory):
    return prepared(tmp_path_factory)


@pytest.fixture
def pretrain(folder, tmp_path, monkeypatch, capsys):
    """Run the script in this process, and return what it printed and its checkpoint."""

    def script(name, *args):
        checkpoint = tmp_path / name
        monkeypatch.setattr(sys, "argv", ["pretrain.py", f"--checkpoint={checkpoint}", *args])
        capsys.readouterr()
        runpy.run_path(str(folder / "pretrain.py"), run_name="__main__")
        return capsys.readouterr().out, torch.load(checkpoint, weights_only=True)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield script
    torch.set_num_threads(threads)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses(printed):
    """Return the script's reports, as {step: {source: loss}}."""
    return {
        int(step): {name: float(loss) for name, loss in re.findall(r"(\w+) (\S+)", rest)}
        for step, rest in re.findall(r"(?m)^step (\d+)(.*)", printed)
    }


def encoded(messages):
    """Return a conversation's ids and labels, worked out without the tokenizer."""
    ids, labels = [], []
    for message in messages:
        said, answer = [*message["content"].encode(), END], message["role"] == "assistant"
        ids += [ASSISTANT if answer else USER, *said]
        labels += [-100, *(said if answer else [-100] * len(said))]
    return ids, labels


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_is_documented_has_no_faults_and_resumes_on_two_ranks(folder, name):
    spec = folder / f"{name}.yaml"
    assert f"(../../pipelines/{name}.yaml)" in (REPO / "docs/guides/recipes.md").read_text("utf-8")
    done = invoke("validate", spec, "--data", "--strict")
    assert done.returncode == 0, done.stdout
    with feedline.load(spec) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        expected = plain(list(islice(batches, 2)))
    # Under lanes, rank 0 keeps to the even batches wherever a step starts.
    expected = expected[::-1] if "lane_0" in state else expected
    for rank in range(2):
        with feedline.load(spec, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            assert plain(next(iter(loader))) == expected[rank]


@pytest.mark.parametrize("name", NAMES)
def test_no_output_of_a_recipe_warns_while_it_is_iterated(folder, name):
    spec = folder / f"{name}.yaml"
    outputs = as_json("validate", spec)["files"][0]["outputs"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", feedline.FeedlineWarning)
        for output in outputs:
            with feedline.load(spec, output=output) as loader:
                assert list(islice(loader, 40))
    assert outputs
    assert [str(each.message) for each in caught if each.category is feedline.FeedlineWarning] == []


def test_pretraining_follows_its_schedule(folder):
    with feedline.load(folder / "pretrain.yaml") as loader:
        assert loader.sources == ["web", "code", "math"]
        sources = torch.stack([batch["source_id"].cpu() for batch in islice(loader, 240)])
    for steps, weights in [(slice(96), [0.7, 0.2, 0.1]), (slice(160, 240), [0.3, 0.3, 0.4])]:
        counts = sources[steps].flatten().bincount()
        assert (counts / counts.sum()).tolist() == pytest.approx(weights, abs=0.02)


def test_pretraining_labels_each_token_with_the_next_and_with_its_source(folder):
    with feedline.load(folder / "pretrain.yaml") as loader:
        batches = list(islice(loader, 30))
    ids, labels, sources = (
        torch.cat([batch[key] for batch in batches]) for key in ("input_ids", "labels", "source_id")
    )
    assert torch.equal(labels[:, :-1], ids[:, 1:])
    assert labels.min() >= 0
    for source, mark in enumerate(".(="):
        assert set(sources[ids == ord(mark)].tolist()) == {source}


def test_pretraining_never_trains_on_its_validation_documents(folder):
    for name in ("web", "code", "math"):
        train, valid = (
            Counter(tuple(each["input_ids"]) for each in run(folder / "pretrain.yaml", output=part))
            for part in (name, f"valid_{name}")
        )
        assert (train.total(), valid.total()) == (980, 20)
        # Made-up documents of a line or two can be equal by chance.
        assert not [document for document in train & valid if len(document) > 100]


def test_the_pretraining_script_learns_and_resumes_to_the_same_model(pretrain):
    printed, unbroken = pretrain("unbroken.pt", "--steps=6", "--every=3")
    found = losses(printed)
    assert list(found[3]) == ["web", "code", "math", "valid_web", "valid_code", "valid_math"]
    assert all(found[6][name] < found[3][name] for name in ("valid_web", "valid_code"))

    pretrain("broken.pt", "--steps=3")
    printed, resumed = pretrain("broken.pt", "--steps=6")
    assert losses(printed) == {6: found[6]}
    assert resumed["loader"] == unbroken["loader"]
    torch.testing.assert_close(resumed["model"], unbroken["model"])


def test_the_pretraining_script_takes_an_edit_only_when_told_to(pretrain):
    pretrain("run.pt", "--steps=1")
    with pytest.raises(SystemExit, match="size"):
        pretrain("run.pt", "--steps=2", "stages.batches.size=4")
    _, saved = pretrain("run.pt", "--steps=2", "stages.batches.size=4", "--allow-changes")
    assert saved["step"] == saved["loader"]["position"] == 2


def test_the_pretraining_script_names_a_token_that_the_model_lacks(pretrain):
    with pytest.raises(SystemExit, match=r"row \d+ of .*\.bin"):
        pretrain("run.pt", "--steps=1", "--vocab-size=100")


@pytest.mark.slow
def test_under_torchrun_the_script_resumes_one_ranks_run_with_the_same_losses(
    pretrain, folder, tmp_path
):
    expected = losses(pretrain("alone.pt", "--steps=6", "--every=2")[0])
    pretrain("shared.pt", "--steps=2")
    printed = launcher.torchrun(
        *(2, tmp_path, folder / "pretrain.py"),
        *(f"--checkpoint={tmp_path}/shared.pt", "--steps=6", "--every=2", "--allow-changes"),
        "stages.batches.size=4",
    )
    assert losses(printed) == {step: pytest.approx(expected[step], abs=0.003) for step in (4, 6)}


def test_chat_rows_hold_each_conversation_once_with_labels_on_the_answers(folder):
    found = [
        (batch["input_ids"][0][start:end], batch["labels"][0][start:end])
        for batch in run(folder / "chat.yaml")
        for start, end in pairwise(batch["cu_seq_lens_q"])
    ]
    expected = [encoded(row["messages"]) for row in lines(folder / "data/chats.jsonl")]
    assert sorted(found) == sorted(expected)


def test_tool_calls_have_labels_and_schemas_and_results_have_none(folder):
    marks = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|call|>"]

    def spelt(ids):
        return "".join(marks[n - END] if n >= END else chr(n) for n in ids if n >= 0)

    found = [
        (spelt(batch["input_ids"][0][start:end]), spelt(batch["labels"][0][start:end]))
        for batch in run(folder / "tools.yaml")
        for start, end in pairwise(batch["cu_seq_lens_q"])
    ]
    expected = []
    for row in lines(folder / "data/calls.jsonl"):
        asked, calling, result, answer = row["messages"]
        arguments = calling["tool_calls"][0]["function"]["arguments"]
        call = f'<|call|>{{"name": "add", "arguments": {arguments}}}<|end|>'
        text = (
            f"<|system|>Tools: {json.dumps(row['tools'])}<|end|><|system|>{row['system']}<|end|>"
            f"<|user|>{asked['content']}<|end|><|assistant|>{call}"
            f"<|tool|>{result['content']}<|end|><|assistant|>{answer['content']}<|end|>"
        )
        expected.append((text, f"{call}{answer['content']}<|end|>"))
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("name", ["chat", "preferences"])
def test_one_override_swaps_the_tokenizer(folder, tmp_path, name):
    other = shutil.copytree(folder / "data/tokenizer", tmp_path / "other")
    template = other / "chat_template.jinja"
    template.write_text("<|system|>" + template.read_text())
    spec = folder / f"{name}.yaml"
    before, after = (as_json("plan", spec, *each) for each in ([], [f"vars.tokenizer={other}"]))
    assert after["tokens"] - before["tokens"] == {"chat": 400, "preferences": 800}[name]


def test_preference_pairs_stay_together_within_the_budget(folder):
    def side(batch, name):
        columns = (batch[f"{name}_{key}"] for key in ("input_ids", "labels", "attention_mask"))
        return [(a[: sum(mask)], b[: sum(mask)]) for a, b, mask in zip(*columns, strict=True)]

    found = []
    for batch in run(folder / "preferences.yaml"):
        assert np.size(batch["chosen_input_ids"]) + np.size(batch["rejected_input_ids"]) <= 2048
        found += zip(side(batch, "chosen"), side(batch, "rejected"), strict=True)
    rows = lines(folder / "data/pairs.jsonl")
    assert sorted(found) == sorted((encoded(r["chosen"]), encoded(r["rejected"])) for r in rows)


def test_speech_is_resampled_and_fits_the_budget_in_seconds(folder):
    found = []
    with feedline.load(folder / "speech.yaml") as loader:
        for batch in loader:
            assert 0 < batch["audio"].abs().max() <= 1
            assert batch["audio"].numel() <= 30 * 16000
            assert (batch["audio_length"] - batch["duration"] * 16000).abs().max() < 1
            found += zip(batch["duration"].tolist(), batch["text"], strict=True)
    rows = [(row["duration"], row["text"]) for row in lines(folder / "data/speech/manifest.jsonl")]
    assert sorted(found) == sorted(row for row in rows if row[0] >= 0.5) != sorted(rows)


def test_image_batches_are_balanced_and_a_repeated_image_is_cropped_anew(folder):
    with feedline.load(folder / "images.yaml") as loader:
        batches = list(loader)
    assert len(batches) == 20
    for batch in batches:
        assert batch["label"].bincount().tolist() == [8, 8, 8]
        assert (batch["image"].shape, batch["image"].dtype) == ((24, 3, 32, 32), torch.float32)
    # The smallest class has 16 images, each used ten times.
    rare = torch.cat([batch["image"][batch["label"] == 2] for batch in batches])
    assert len(rare.flatten(1).unique(dim=0)) > 150


def test_image_validation_counts_each_image_once_on_several_ranks(folder):
    labels = Counter()
    for rank in range(3):
        with feedline.load(folder / "images.yaml", output="valid", rank=rank, world_size=3) as part:
            (batch,) = part
        labels.update(batch["label"][~batch["is_filler"]].tolist())
    assert labels == {0: 15, 1: 15, 2: 15}


def test_each_batch_holds_one_task_and_an_epoch_holds_every_row(folder):
    found, expected = Counter(), Counter()
    for batch in run(folder / "tasks.yaml"):
        rows = zip(batch["features"], batch["label"], strict=True)
        found.update((batch["group"], *features, label) for features, label in rows)
    for path in (folder / "data/tasks").iterdir():
        expected.update((path.name.split("_")[0], *row) for row in np.load(path).tolist())
    assert found == expected


def test_with_run_length_all_ranks_have_the_same_task_in_a_step(folder):
    spec, override = folder / "tasks.yaml", ["stages.batches.run_length=2"]
    first, second = (
        [batch["group"] for batch in run(spec, override, rank=rank, world_size=2)]
        for rank in range(2)
    )
    assert first == second
    assert Counter(first) == {"tagger": 16, "parser": 8, "lemmatizer": 4}


def test_tars_keep_their_shares_and_read_the_same_from_a_server(folder, web):
    local = run(folder / "tars.yaml")
    assert len(local) == 15
    for batch in local:
        sets = Counter(key.split("/")[0] for key in batch["__key__"])
        assert sets == {"crawled": 16, "curated": 8}
        assert not any(batch["is_filler"])
        for image, caption in zip(batch["image"], batch["caption"], strict=True):
            assert (image[2][16][16] > 200) == ("blue" in caption)
    shutil.copytree(folder / "data/tars", web.folder / "tars")
    assert run(folder / "tars.yaml", [f"vars.base={web.url}/tars"]) == local
    assert web.gets


def test_each_class_of_a_segmentation_mask_lies_on_its_shapes_colour(folder):
    batches = list(feedline.load(folder / "segmentation.yaml", output="batches"))
    images, masks = (torch.cat([batch[key] for batch in batches]) for key in ("image", "mask"))
    assert masks.shape == (48, 32, 32) and masks.unique().tolist() == [0, 1, 2, 3, 255]
    colours = images.permute(0, 2, 3, 1).float()
    assert colours[masks == 0].mean() < 5
    for label in (1, 2, 3):
        assert (colours[masks == label].argmax(1) == label - 1).float().mean() > 0.99
    assert next(iter(feedline.load(folder / "segmentation.yaml")))["mask"].dtype == torch.int64


def test_each_diffusion_batch_has_the_shape_that_is_nearest_to_its_images(folder):
    shapes, seen = {"32x32": 1, "28x36": 28 / 36, "36x28": 36 / 28}, Counter()
    for batch in feedline.load(folder / "diffusion.yaml"):
        image, sizes = batch["image"], zip(batch["height"], batch["width"], strict=True)
        assert "{}x{}".format(*image.shape[2:]) == batch["shape"] and image.abs().max() < 1.001
        for height, width in sizes:
            off = {name: abs(np.log(int(height) / int(width) / a)) for name, a in shapes.items()}
            assert width >= 42 and off[batch["shape"]] == pytest.approx(min(off.values()))
        seen[batch["shape"]] += len(batch["caption"])
    assert seen.keys() == shapes.keys() and seen.total() > 250


def test_web_text_is_mixed_by_the_square_root_of_each_languages_good_pages(folder):
    pages = [page for page in lines(folder / "data/crawl.jsonl") if page["score"] >= 2.5]
    roots = {name: n**0.5 for name, n in Counter(page["language"] for page in pages).items()}
    values = as_json("plan", folder / "web.yaml")["values"]["mix"]
    assert {name: each["share"] for name, each in values.items()} == pytest.approx(
        {name: root / sum(roots.values()) for name, root in roots.items()}, abs=0.01
    )
    row = run(folder / "web.yaml")[0]["input_ids"][0]
    assert bytes(row[: row.index(END)]).decode() in {page["text"] for page in pages}


def test_ten_languages_get_equal_seconds_of_their_own_recordings(folder):
    seconds = Counter()
    for batch in feedline.load(folder / "languages.yaml"):
        assert (batch["audio_length"] - batch["duration"] * 16000).abs().max() < 1
        assert [f"{key}.wav" for key in batch["__key__"]] == batch["audio_filepath"]
        for name, duration in zip(batch["lang"], batch["duration"].tolist(), strict=True):
            seconds[name] += duration
    assert list(seconds.values()) == pytest.approx([seconds.total() / 10] * 10, rel=0.2)
