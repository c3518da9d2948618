"""Add to `released/` what it lacks: new public names, and the new cases of `cases.py`.

    .venv/bin/python tests/release/record.py

What is there stays as it is, since later versions are held to it. `--overwrite` records everything
again, which is right only while none of it has been released.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import warnings
from itertools import islice
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

from release import cases, inputs, replay, surface
from release.replay import RELEASED

import feedline


def keep(paths, folder, name):
    """Store files of a folder, except those that are stored already."""
    for path in paths:
        if path.is_file() and not (to := RELEASED / name / path.relative_to(folder)).exists():
            to.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, to)


def add(name, wanted, make):
    known = replay.stored(name)
    for key in (key for key in wanted if key not in known):
        line = json.dumps({"name": key, **make(key)})
        with (RELEASED / f"{name}.jsonl").open("a", newline="\n") as stream:
            print(line, file=stream)
        print(f"added to {name}: {key}")


def add_facts(name, facts):
    path = RELEASED / name
    known = path.read_text().splitlines() if path.exists() else []
    path.write_text("\n".join(sorted({*known, *facts})) + "\n", newline="\n")


def state_case(legs, data):
    state = None
    for spec, steps, *steering in legs:
        with replay.load(spec, data) as loader:
            if state:
                loader.load_state_dict(state, allow_changes=True)
            batches = iter(loader)
            list(islice(batches, steps))
            if steering:
                loader.set_weights(*steering)
            state = loader.state_dict()
            # What follows is taken from the run that was never stopped.
            rest = [replay.summary(loader if steps is None else batches), replay.summary(loader)]
    return {"spec": spec, "state": state, "rest": rest}


def export_case(name, data, folder):
    case = dict(zip(("spec", "flags", "reader"), cases.EXPORTS[name], strict=True))
    folder.mkdir()
    with patch.dict(os.environ, STOP_MIDWAY="1"):
        replay.export(case, data, folder)
    keep((folder / "out").rglob("*"), folder / "out", f"exports/{name}")
    done = replay.export(case, data, folder)
    assert done.returncode == 0, done.stderr
    return {**case, "rows": replay.read_back(case, folder)}


def record(work):
    add_facts("surface.txt", surface.facts())
    add_facts("trainers.txt", surface.names(surface.TRAINERS))
    inputs.write_small(fresh := work / "fresh")
    keep(fresh.rglob("*"), fresh, "data")
    inputs.write_large(data := replay.copy("data", work / "data"))

    os.environ["FEEDLINE_CACHE"] = str(cache := work / "cache")
    add("states", cases.STATES, lambda name: state_case(cases.STATES[name], data))
    keep(replay.entries(cache), cache, "cache")

    def order(name):
        return {"spec": cases.ORDERS[name], "epochs": replay.two_epochs(cases.ORDERS[name], data)}

    add("orders", cases.ORDERS, order)
    add("exports", cases.EXPORTS, lambda name: export_case(name, data, work / name))


def erase():
    for path in [*RELEASED.iterdir(), *(RELEASED / "data").iterdir()]:
        if path.name not in ("data", "released_code.py"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--overwrite", action="store_true", help="record everything again")
    if parser.parse_args().overwrite:
        erase()
    warnings.simplefilter("ignore", feedline.FeedlineWarning)
    with tempfile.TemporaryDirectory() as work:
        record(Path(work))
