"""What the tests of `feedline export` and `feedline index` share."""

import contextlib
import hashlib
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from feedline.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str


def command(*args):
    """Run the command in this process, which spares each test the imports."""
    out, err, argv = io.StringIO(), io.StringIO(), sys.argv
    sys.argv = ["feedline", *map(str, args)]
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            main()
    except SystemExit as end:
        return Result(end.code or 0, out.getvalue(), err.getvalue())
    finally:
        sys.argv = argv


def saved(folder, spec):
    path = Path(folder) / "spec.yaml"
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    return path


def export(folder, spec, format, *more, to="out", code=0):
    """Export a spec into `folder/to`, and check the exit status."""
    result = command("export", saved(folder, spec), "--to", folder / to, "--format", format, *more)
    assert result.code == code, result.err
    return result


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def files(folder):
    return {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}


def checksums(folder):
    return {name: hashlib.sha256(p.read_bytes()).hexdigest() for name, p in files(folder).items()}


def stamps(folder):
    """What changes when a file is written again, even with the same bytes."""
    return {name: (p.stat().st_ino, p.stat().st_mtime_ns) for name, p in files(folder).items()}


def write_tokenizer(path, words=100):
    """Write a tokenizer that gives the word `wN` the id N."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path))
    return str(path)
