"""Run the command in this process, which spares each test the start of Python and torch."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from subprocess import CompletedProcess

from feedline.cli import main


def invoke(*args):
    out, err, before = io.StringIO(), io.StringIO(), sys.argv
    sys.argv, code = ["feedline", *map(str, args)], 0
    try:
        with redirect_stdout(out), redirect_stderr(err):
            main()
    except SystemExit as stop:
        code = stop.code
    finally:
        sys.argv = before
    return CompletedProcess(args, code, out.getvalue(), err.getvalue())


def as_json(*args):
    """Return the result of a command that must succeed."""
    done = invoke(*args, "--format", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def saved(folder, spec, name="spec.yaml"):
    path = Path(folder) / name
    path.write_text(json.dumps(spec, indent=1))
    return path
