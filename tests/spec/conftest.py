import json
import textwrap

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file under a fresh working folder, and return its relative path."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="spec.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(text) if isinstance(text, dict) else text
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return name

    return write


@pytest.fixture
def faults():
    """Read a spec, and return its findings whether or not they stopped the reading."""
    from feedline.errors import SpecError
    from feedline.spec.read import read

    def faults(*args, **kwargs):
        try:
            return read(*args, **kwargs).diagnostics
        except SpecError as error:
            return error.diagnostics

    return faults
