"""The package declares what it imports, and a feature whose extra is missing names that extra."""

import ast
import os
import re
import subprocess
import sys
import tomllib

import pytest
from release import replay
from release.surface import REPO
from support.commands import saved
from support.helpers import chain

PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
MODULES = {
    "fsspec[http]": ["fsspec", "aiohttp", "yarl"],
    "hydra-core": ["hydra"],
    "numba": ["numba", "llvmlite"],
    "pillow": ["PIL"],
    "pyyaml": ["yaml"],
    "transformers[torch]": ["transformers"],
}
# The files that may import an extra's libraries.
USERS = {
    "text": {"engines.py", "tokenizer_files.py", "template.py"},
    "gigatoken": {"engines.py"},
    "audio": {"audio.py", "ffmpeg.py"},
    "video": {"ffmpeg.py", "video.py"},
    "jpeg": {"images.py"},
    "s3": {"s3.py"},
    "hub": {"hub.py"},
    "ray": {"cluster.py"},
    "lightning": {"_lightning_bases.py"},
    "transformers": {"transformers.py", "_model_inputs.py"},
}


def modules(requirements):
    names = [re.split("[<>=]", each)[0] for each in requirements if "feedline[" not in each]
    return {module for name in names for module in MODULES.get(name, [name.replace("-", "_")])}


def without(extra, code, *args, folder=None):
    """Run Python where an extra's libraries cannot be imported, and return what it complains of."""
    # Lightning brings its older name along, and either will do.
    absent = modules(EXTRAS[extra]) | ({"pytorch_lightning"} if extra == "lightning" else set())
    block = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    # Should a library be found after all, it has nowhere to go but a closed local port.
    nowhere = {
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_OFFLINE": "1",
        "HF_ENDPOINT": "http://127.0.0.1:9",
    }
    done = subprocess.run(
        [sys.executable, "-c", f"{block}; {code}", *map(str, args)],
        capture_output=True,
        text=True,
        cwd=folder,
        env={**os.environ, **nowhere},
    )
    assert done.returncode == 1
    return done.stdout + done.stderr


def test_every_import_is_a_dependency_or_in_the_extra_of_its_feature():
    always = {"feedline", "__future__", *sys.stdlib_module_names, *modules(PROJECT["dependencies"])}
    used = set()
    for path in (REPO / "src").rglob("*.py"):
        imported = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", each.name) for each in node.names]
                imported |= {name.partition(".")[0] for name in names}
        own = [each for extra in USERS if path.name in USERS[extra] for each in EXTRAS[extra]]
        assert imported - always - modules(own) == set(), path
        used |= imported
        # Lightning is imported by name, since it has two.
        if "import_module(" in (text := path.read_text("utf-8")):
            used |= {module for module in modules(own) if f'"{module}.' in text}
    declared = [*PROJECT["dependencies"], *(each for extra in USERS for each in EXTRAS[extra])]
    assert modules(declared) - used == set()
    assert EXTRAS.keys() == {*USERS, "dev", "dev-slow"}


TEXT, RUN = {"type": "text", "path": "text"}, ["run"]
# The tests of export cover Ray's.
FEATURES = {
    "tokenizer": ("text", RUN, [TEXT, {"type": "tokenize", "tokenizer": "tokenizer.json"}]),
    "hub": ("text", RUN, [TEXT, {"type": "tokenize", "tokenizer": "some/name"}]),
    "engine": (
        "gigatoken",
        RUN,
        [TEXT, {"type": "tokenize", "tokenizer": "tokenizer.json", "engine": "gigatoken"}],
    ),
    "decode": ("audio", RUN, [TEXT, {"type": "decode", "field": "text", "as": "audio"}]),
    "video": ("video", RUN, [TEXT, {"type": "decode", "field": "text", "as": "video"}]),
    "duration": (
        "audio",
        RUN,
        [{"type": "kaldi", "path": "kaldi/wav.scp", "fields": ["duration"]}],
    ),
    "read-s3": ("s3", RUN, [{"type": "text", "path": "s3://bucket/rows.txt"}]),
    "read-hub": ("hub", RUN, [{"type": "text", "path": "hf://datasets/some/name/rows.txt"}]),
    "write-s3": ("s3", ["export", "--format=parquet", "--to=s3://bucket/out"], [TEXT]),
}


@pytest.mark.parametrize(("extra", "command", "stages"), FEATURES.values(), ids=FEATURES)
def test_a_command_names_the_extra_that_it_lacks(extra, command, stages, tmp_path):
    spec = saved(replay.copy("data", tmp_path), chain(*stages))
    said = without(extra, "from feedline.cli import main; main()", *command, spec, folder=tmp_path)
    assert f'pip install "feedline[{extra}]"' in said
    assert "Traceback" not in said


@pytest.mark.parametrize("name", ["tokenizer", "decode", "read-s3"])
def test_validating_with_data_notices_a_missing_extra(name, tmp_path):
    extra, _, stages = FEATURES[name]
    spec = saved(replay.copy("data", tmp_path), chain(*stages))
    said = without(extra, "from feedline.cli import main; main()", "validate", "--data", spec)
    assert f'pip install "feedline[{extra}]"' in said


@pytest.mark.parametrize("extra", ["lightning", "transformers"])
def test_an_integration_names_the_extra_that_it_lacks(extra):
    said = without(extra, f"import feedline.integrations.{extra}")
    assert f'pip install "feedline[{extra}]"' in said.splitlines()[-1]
