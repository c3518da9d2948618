"""`expect`, `--against`, `--state` and `--html`."""

import json
from collections import Counter
from html.parser import HTMLParser
from itertools import islice
from pathlib import Path

import pytest
import torch
from support.commands import as_json, invoke, saved
from support.helpers import corpus, origin

import feedline
from feedline.builder import build
from feedline.reports.expect import check


@pytest.fixture
def spec(tmp_path):
    stages = {
        "web": corpus(tmp_path, 1, [4] * 60, shuffle=True),
        "code": corpus(tmp_path, 2, [4] * 10, shuffle=True),
        "mix": {"type": "blend", "weights": {"web": 3, "code": 1}, "on_exhausted": "repeat"},
        "mixed": {"type": "shuffle", "input": "mix", "window": 16},
        "train": {"type": "batch", "input": "mixed", "size": 4},
    }
    return {"stages": stages, "runner": {"workers": 0}}


def test_bounds_include_their_ends_and_all_broken_ones_are_located(tmp_path, spec):
    code = {"share": {"min": 0.25, "max": 0.25}, "passes": {"max": 2}}
    spec["expect"] = {"steps": 20, "dropped": {"tokens": {"max": 0}}, "sources": {"code": code}}
    path = saved(tmp_path, spec)
    assert as_json("plan", path)["expect"] == {"steps": 20, "broken": []}

    done = invoke("plan", path, "stages.mix.weights.code=3", "--format", "json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["expect"]["broken"] == [
        "sources.code.share is 0.5, but is expected to be at most 0.25",
        "sources.code.passes is 4, but is expected to be at most 2",
    ]
    line = [each.strip() for each in path.read_text().splitlines()].index('"max": 2') + 1
    assert f"spec.yaml:{line}:" in done.stderr


def test_bounds_are_judged_at_their_own_steps_whatever_is_shown(tmp_path, spec):
    spec["expect"] = {"steps": 20, "samples": {"min": 80, "max": 80}}
    figures = as_json("plan", saved(tmp_path, spec), "--steps", 3)
    assert (figures["samples"], figures["expect"]) == (12, {"steps": 20, "broken": []})
    graph = build(spec)
    graph.open()
    assert check(graph) == []
    done = invoke("validate", saved(tmp_path, spec), "--data", "--world-size=2", "--format=json")
    assert [each["key"] for each in json.loads(done.stdout)["diagnostics"]] == [
        "expect.samples.max"
    ]


def test_expect_is_about_the_default_output_alone(tmp_path, spec):
    spec["stages"]["val"] = corpus(tmp_path, 3, [2] * 5)
    spec |= {"output": "train", "expect": {"steps": 2, "samples": {"min": 1000}}}
    path = saved(tmp_path, spec)
    assert invoke("plan", path).returncode == 1
    figures = as_json("plan", path, "--output", "val")
    assert (figures["steps"], figures["expect"]) == (5, None)
    assert "not a source of" in invoke("plan", path, "+expect.sources.val.share.min=0").stderr


def test_an_endless_output_needs_to_be_told_how_far_to_plan(tmp_path, spec):
    path = saved(tmp_path, spec)
    done = invoke("plan", path)
    assert done.returncode == 2 and "endless" in done.stderr and "--steps" in done.stderr
    done = invoke("plan", path, "+expect.padding.max=0")
    assert done.returncode == 1 and 'expect needs "steps"' in done.stderr


def test_against_lists_just_what_an_edit_changes(tmp_path, spec):
    path, old = saved(tmp_path, spec), tmp_path / "old.json"
    # As a redirection in Windows PowerShell writes it.
    old.write_text(json.dumps(as_json("plan", path, "--steps", 8)), "utf-16")
    flags = "--steps", 8, "--against", old
    assert as_json("plan", path, *flags)["changes"] == []
    assert "no figure differs" in invoke("plan", path, *flags).stdout

    spec["stages"]["books"] = spec["stages"].pop("code")
    spec["stages"]["mix"]["weights"] = {"web": 1, "books": 1}
    path = saved(tmp_path, spec)
    changes = {".".join(each["path"]): each for each in as_json("plan", path, *flags)["changes"]}
    assert [changes["sources.web.share"][side] for side in ("old", "new")] == [0.75, 0.5]
    assert changes["sources.code"]["new"] is changes["sources.books"]["old"] is None
    assert all(name.startswith("sources.") for name in changes)
    lines = [" ".join(line.split()) for line in invoke("plan", path, *flags).stdout.splitlines()]
    assert "sources.web.share 75.00% 50.00% -25.00%" in lines
    assert "sources.code share 25.00% - removed" in lines
    assert invoke("plan", path, *flags, "--html", page := tmp_path / "plan.html").returncode == 0
    assert "-25.00%" in page.read_text("utf-8").partition("Against the earlier plan")[2]
    assert "cannot write" in invoke("plan", path, *flags, "--html", page / "below").stderr


@pytest.mark.parametrize("flag", ["--against", "--state"])
@pytest.mark.parametrize(
    "content",
    [
        *(None, b"", b"[1]", b"\xff\x00", b"PK\x03\x04cut", b"\x80\x02cut", b"[" * 10**5),
        *(b'{"format": "feedline-%s", "version": %d}' % (kind, version)
          for kind in (b"plan", b"state") for version in (1, 2)),
    ],
    ids=lambda content: repr(content)[:45],
)  # fmt: skip
@pytest.mark.usefixtures("full_stack")
def test_a_file_of_the_wrong_kind_is_named_in_a_plain_error(tmp_path, spec, flag, content):
    given = tmp_path / "given"
    if content is not None:
        given.write_bytes(content)
    done = invoke("plan", saved(tmp_path, spec), "--steps", 1, flag, given)
    assert done.returncode == 1 and str(given) in done.stderr and not done.stdout


@pytest.mark.parametrize("kind", ["json", "checkpoint"])
def test_a_state_shows_what_the_edited_run_will_see(tmp_path, spec, kind):
    with feedline.load(spec) as loader:
        list(islice(loader, 7))
        state, file = loader.state_dict(), tmp_path / "state"
    if kind == "json":
        file.write_text(json.dumps(state))
    else:
        other = feedline.load(spec, output="mix").state_dict()
        torch.save({"model": {"w": torch.ones(3)}, "data": [other, state, other]}, file)
    edits, ranks = ["stages.mix.weights.code=9", "stages.train.size=3"], []
    for rank in range(2):
        with feedline.load(spec, edits, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state, allow_changes=True)
            ranks.append([batch["input_ids"][:, 0].tolist() for batch in islice(loader, 6)])
    seen = Counter(origin(token)[0] for batches in ranks for each in batches for token in each)

    given = saved(tmp_path, spec), *edits, "--state", file, "--world-size", 2
    figures = as_json("plan", *given, "--steps", 6)
    assert [each["samples"] for each in figures["sources"].values()] == [seen[1], seen[2]]
    assert figures["first_step"] == 3 and len(figures["edits"]) == 2
    assert "size was 4, and is now 3" in invoke("plan", *given, "--steps", 6).stderr
    for flags, expected in ((), ranks[0][0]), (("--step", 8, "--rank", 1), ranks[1][5]):
        rows = [each["row"] for each in as_json("peek", *given, *flags)["samples"]]
        assert rows == [origin(token)[1] for token in expected]
    assert "goes on from step 3" in invoke("peek", *given, "--step", 2).stderr
    done = invoke("plan", *given, "+seed=5", "--steps", 1)
    assert done.returncode == 1 and "the seed was 0" in done.stderr


def test_a_state_file_is_never_run_as_code(tmp_path, spec):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state": Touch()}, tmp_path / "state.pt")
    done = invoke("plan", saved(tmp_path, spec), "--steps", 1, "--state", tmp_path / "state.pt")
    assert done.returncode == 1 and "was not read" in done.stderr
    assert not (tmp_path / "ran").exists()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_loads_nothing_and_keeps_names_as_text(tmp_path):
    names = ["<script>x</script>", '"><img src=x>', "a & [b]é", *(f"s{n}" for n in range(12))]
    stages = {name: corpus(tmp_path, n + 1, [3, 9] * 4) for n, name in enumerate(names)}
    stages["mix"] = {"type": "round_robin", "inputs": names, "on_exhausted": "continue"}
    stages["</title><u>"] = {"type": "bucketize", "input": "mix", "budget": 8, "too_long": "drop"}
    expect = {"sources": {names[0]: {"share": {"min": 1}}}}
    path, page = saved(tmp_path, {"stages": stages, "expect": expect}), tmp_path / "new/plan.html"
    done = invoke("plan", path, "--html", page)
    assert done.returncode == 1 and all(name in done.stdout for name in names)
    found = Page(page)
    assert not found.tags & {"script", "img", "u", "link", "iframe"}
    assert not found.attributes & {"src", "href"} and "url(" not in page.read_text("utf-8")
    title = f"Plan of </title><u> in {path}"
    assert {*names, title, "8 more inputs", "6 smaller sources"} <= {*found.texts}
    assert {"Stages", "Mix over time", "Lengths", "Batch shapes", "2 x 3"} <= {*found.texts}
    assert any("is expected to be at least 1" in each for each in found.texts)


def test_a_state_at_the_end_of_its_epoch_plans_no_steps(tmp_path):
    spec = {"stages": {"a": corpus(tmp_path, 1, [2] * 3)}}
    with feedline.load(spec) as loader:
        list(islice(loader, 3))
        state = saved(tmp_path, loader.state_dict(), "state.json")
    figures = as_json("plan", saved(tmp_path, spec), "--state", state, "--html", tmp_path / "p")
    assert (figures["steps"], figures["first_step"], figures["epoch_ends"]) == (0, 3, True)
