"""`--state` with a folder of `torch.distributed.checkpoint`."""

import io
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.commands import as_json, invoke, saved
from support.helpers import chain, corpus

import feedline

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an")
MODEL = {"weight": torch.ones(50), "format": "other"}


@pytest.fixture
def spec(tmp_path):
    stages = [{"type": "repeat"}, {"type": "shuffle", "window": 5}, {"type": "batch", "size": 2}]
    source = corpus(tmp_path, 1, [3] * 20, shuffle=True)
    return saved(tmp_path, chain(source, *stages, {"type": "lanes", "count": 4}))


def state_of(spec, rank=0, size=1, batches=6, **options):
    with feedline.load(spec, rank=rank, world_size=size, **options) as loader:
        loader.seek(batches // size)
        return loader.state_dict()


def checkpoint(spec, content, **options):
    dcp.save(content, checkpoint_id=spec.parent / "step", no_dist=True, **options)
    return spec.parent / "step"


def planned(spec, state):
    return invoke("plan", spec, "--steps", 3, "--state", state)


LAYOUTS = {
    "alone": lambda spec: state_of(spec),
    "nested": lambda spec: {"model": MODEL, "app": {"data.v2": [state_of(spec)]}},
    "among other keys": lambda spec: {"model": MODEL, "lr": 0.1, **state_of(spec)},
    "one item": lambda spec: {"model": MODEL, "data": (state_of(spec), 1)},
    "by rank": lambda spec: {f"rank{n}": state_of(spec, n, 2) for n in range(2)},
    "beside another": lambda spec: {"a": state_of(spec, output="s3"), "b": state_of(spec)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_command_goes_on_as_from_the_state_itself(spec, layout):
    folder = checkpoint(spec, LAYOUTS[layout](spec))
    file = saved(spec.parent, state_of(spec), "state.json")
    find = "find", "--source", "s0", "--row", 3, "--steps", 20
    for words in ("plan", "--steps", 3), ("peek", "--rank", 1), find:
        found = as_json(*words, spec, "--world-size", 2, "--state", folder)
        assert found == as_json(*words, spec, "--world-size", 2, "--state", file)
        assert found.get("first_step", found.get("step")) == 3


def test_ranks_that_saved_without_collectives_are_joined(spec):
    for rank in range(2):
        part = spec.parent / f"part{rank}"
        dcp.save({"loader": state_of(spec, rank, 2)}, checkpoint_id=part, no_dist=True)
        (part / ".metadata").rename(spec.parent / f"__{rank}.metadata")
        metadata = pickle.loads((spec.parent / f"__{rank}.metadata").read_bytes())
        for place in metadata.storage_data.values():
            place.relative_path = f"part{rank}/{place.relative_path}"
        (spec.parent / f"__{rank}.metadata").write_bytes(pickle.dumps(metadata))
        done = planned(spec, spec.parent)
        assert "from step 6" in done.stdout if rank else "lane_1, lane_3" in done.stderr


def test_the_models_files_are_not_needed(spec):
    writer = dcp.FileSystemWriter(spec.parent / "step", single_file_per_rank=False)
    with feedline.load(spec) as loader:
        loader.seek(6)
        dcp.save({"model": {"w": torch.ones(9)}, "data": loader}, storage_writer=writer)
    for index, place in dcp.FileSystemReader(writer.path).read_metadata().storage_data.items():
        if index.fqn == "model.w":
            (writer.path / place.relative_path).unlink()
    assert "from step 6" in planned(spec, writer.path).stdout


def test_neither_the_metadata_nor_an_item_runs_as_code(spec):
    class Touch:
        def __reduce__(self):
            return io.open, (str(spec.parent / "touched"), "w")

    folder = checkpoint(spec, {"data": {**state_of(spec), "epoch": Touch()}})
    done = planned(spec, folder)
    assert done.returncode == 1 and '"data.epoch"' in done.stderr
    (folder / ".metadata").write_bytes(pickle.dumps(Touch()))
    done = planned(spec, folder)
    assert done.returncode == 1 and ".metadata is damaged" in done.stderr
    assert not (spec.parent / "touched").exists()


def test_a_folder_with_no_one_state_says_why(spec):
    assert "has no file .metadata" in planned(spec, spec.parent).stderr
    assert "holds no Feedline state" in planned(spec, checkpoint(spec, MODEL)).stderr
    two = {"a": state_of(spec), "b": state_of(spec, batches=8)}
    folder = checkpoint(spec, two)
    assert "several different states" in planned(spec, folder).stderr
    (data := folder / "__0_0.distcp").write_bytes(data.read_bytes()[:-100])
    assert f"{data}, which holds" in planned(spec, folder).stderr


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_damage_gives_an_error_or_changes_nothing(spec, name):
    folder, pick = checkpoint(spec, {"data": state_of(spec)}), random.Random(0).randrange
    whole, expected, codes = (folder / name).read_bytes(), planned(spec, folder).stdout, set()
    for _ in range(25):
        data = bytearray(whole)
        data[pick(len(data))] ^= pick(1, 256)
        (folder / name).write_bytes(data)
        done = planned(spec, folder)
        codes.add(done.returncode)
        assert str(folder) in done.stderr if done.returncode else done.stdout == expected
    assert 1 in codes
