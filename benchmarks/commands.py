"""Run `feedline` commands in this process, and Python in others."""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from feedline.cli import main

_FIRST_BATCH = "import sys, feedline; next(iter(feedline.load(sys.argv[1])))"


def command(*args):
    """Return what a command prints."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["feedline", *map(str, args)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as end:
            assert not end.code, err.getvalue()
    return out.getvalue()


def written(spec, path):
    Path(path).write_text(json.dumps(spec, indent=1))
    return path


def python(*args, env=None):
    """Return what a new Python process prints."""
    line = [sys.executable, *map(str, args)]
    return subprocess.run(line, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def first_batch(spec_file, env=None):
    """Run a whole process that takes one batch."""
    python("-c", _FIRST_BATCH, spec_file, env=env)
