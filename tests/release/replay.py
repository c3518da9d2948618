"""Run a case as `record.py` and the tests both do."""

import contextlib
import hashlib
import json
import shutil
from pathlib import Path

from support.commands import invoke, saved
from support.helpers import plain

import feedline

RELEASED = Path(__file__).parent / "released"
# The rest of a cache folder only remembers this machine's paths and times.
PORTABLE = ("indexes-*/*/*", "sources-*/*/*")


def stored(name):
    path = RELEASED / f"{name}.jsonl"
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return {each["name"]: each for each in map(json.loads, lines)}


def copy(name, to):
    """Copy stored files to another path, with new times, as a clone does."""
    return shutil.copytree(RELEASED / name, to, copy_function=shutil.copyfile, dirs_exist_ok=True)


def entries(cache):
    found = (path for pattern in PORTABLE for path in sorted(cache.glob(pattern)))
    return [path for path in found if not path.suffix]


def load(spec, data):
    return feedline.load({**spec, "root": str(data)})


def summary(batches):
    """Return a digest of every value, and a few of them for people to read."""
    batches = [plain(batch) for batch in batches]
    text = json.dumps(batches, sort_keys=True, default=bytes.hex)
    start = [each.get("id", each.get("input_ids")) for each in batches[:3]]
    return {
        "steps": len(batches),
        "start": str(start)[:40],
        "digest": hashlib.sha256(text.encode()).hexdigest()[:24],
    }


def two_epochs(spec, data, state=None):
    with load(spec, data) as loader:
        if state:
            loader.load_state_dict(state)
        return [summary(loader), summary(loader)]


def export(case, data, folder):
    """Export into `folder/out`. The path is relative, since Paddle's lists hold it."""
    spec = saved(folder, {**case["spec"], "root": str(data)})
    with contextlib.chdir(folder):
        return invoke("export", spec, "--to", "out", *case["flags"])


def read_back(case, folder, **options):
    source = {"type": case["reader"], "path": "out", **options}
    with load({"stages": {"rows": source}}, folder) as loader:
        return summary(loader)
