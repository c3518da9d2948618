"""Orders stay as released, and what a release stored still opens, from another path and time."""

import json

import pytest
from release import cases, inputs, replay, surface
from support.exporting import checksums, manifest, stamps

from feedline.contract import registry

ORDERS, STATES, EXPORTS = map(replay.stored, ("orders", "states", "exports"))
FINISHED = [name for name in EXPORTS if name != "stopped"]

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    inputs.write_large(folder := replay.copy("data", tmp_path_factory.mktemp("data")))
    return folder


def indexes(cache):
    """Return the indexes of sources, and the values of `cache` stages, which lie among them."""
    return cache.glob("indexes-*/*/*")


@pytest.mark.parametrize("name", ORDERS)
def test_a_seed_gives_the_released_order(name, data):
    assert replay.two_epochs(ORDERS[name]["spec"], data) == ORDERS[name]["epochs"]


@pytest.mark.parametrize("name", STATES)
def test_a_released_state_goes_on_with_the_released_cache_and_builds_nothing(name, data, cache):
    case = STATES[name]
    replay.copy("cache", cache)
    before = {path: path.stat().st_ino for path in indexes(cache)}
    assert replay.two_epochs(case["spec"], data, case["state"]) == case["rest"]
    assert {path: path.stat().st_ino for path in indexes(cache)} == before


# A source that has left the spec is known only from the cache.
@pytest.mark.parametrize("name", [name for name in STATES if name != "edit-removed-source"])
def test_a_released_state_goes_on_with_an_empty_cache(name, data):
    case = STATES[name]
    assert replay.two_epochs(case["spec"], data, case["state"]) == case["rest"]


@pytest.mark.parametrize("name", FINISHED)
def test_a_released_export_reads_back_and_is_not_written_again(name, data, tmp_path):
    case, out = EXPORTS[name], replay.copy(f"exports/{name}", tmp_path / "out")
    assert replay.read_back(case, tmp_path) == case["rows"]
    before = stamps(out)
    done = replay.export(case, data, tmp_path)
    assert done.returncode == 0, done.stderr
    assert stamps(out) == before


@pytest.mark.parametrize("name", FINISHED)
def test_a_released_export_gets_back_a_lost_file(name, data, tmp_path):
    case, out = EXPORTS[name], replay.copy(f"exports/{name}", tmp_path / "out")
    # A JPEG's bytes depend on Pillow's version.
    options = {"fields": ["labels"]} if name == "paddle" else {}
    rows, before = replay.read_back(case, tmp_path, **options), stamps(out)
    first, *_, last = (part["files"][0]["name"] for part in manifest(out)["parts"])
    (out / last).unlink()
    done = replay.export(case, data, tmp_path)
    assert done.returncode == 0, done.stderr
    # Paddle's mean image needs all the parts again.
    assert stamps(out)[first] == before[first] or name == "paddle"
    assert replay.read_back(case, tmp_path, **options) == rows


def test_an_export_that_a_release_left_unfinished_goes_on(data, tmp_path):
    case, out = EXPORTS["stopped"], replay.copy("exports/stopped", tmp_path / "out")
    written = {name: stamp for name, stamp in stamps(out).items() if name.endswith(".bin")}
    assert written and not (out / "manifest.json").exists()
    done = replay.export(case, data, tmp_path)
    assert done.returncode == 0, done.stderr
    assert written.items() < stamps(out).items()
    assert replay.read_back(case, tmp_path) == case["rows"]


@pytest.mark.parametrize("name", FINISHED)
def test_the_stored_exports_match_their_manifests(name):
    folder = replay.RELEASED / "exports" / name
    listed = manifest(folder)
    files = [*listed["files"], *(file for part in listed["parts"] for file in part["files"])]
    assert {file["name"]: file["sha256"] for file in files}.items() < checksums(folder).items()


def test_every_case_stage_and_export_format_is_recorded():
    for wanted, known in [(cases.ORDERS, ORDERS), (cases.STATES, STATES), (cases.EXPORTS, EXPORTS)]:
        assert wanted.keys() == known.keys(), "run tests/release/record.py"
    for known in (ORDERS, STATES):
        types = {
            each["type"] for case in known.values() for each in case["spec"]["stages"].values()
        }
        assert types == surface.built_in().keys(), "add a case to cases.py"
    assert registry.writers.built_in.keys() <= EXPORTS.keys()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("shuffle-window", "skip"),
        ("pack", "$refs"),
        ("edit-weights", "next"),
        ("edit-removed-source", "gone"),
        ("set-weights", "steered"),
        ("filter-exclude", "places"),
    ],
)
def test_the_stored_states_include_open_windows_cut_documents_and_edits(name, key):
    found = []
    json.loads(STATES[name]["state"]["stages"], object_hook=lambda node: found.append(node) or node)
    assert any(node.get(key) for node in found)
