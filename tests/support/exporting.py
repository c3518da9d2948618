"""What the tests of `feedline export` and `feedline index` share."""

import hashlib
import json

from support.commands import invoke, saved
from support.helpers import chain, table

DOUBTING = """
import feedline

@feedline.register("doubting")
class Doubting(feedline.Transform):
    def apply(self, sample):
        if sample["x"] == 150:
            self.warn("doubt", "has a doubt")
        return {"x": sample["x"]}
"""


def export(folder, spec, format, *more, to="out", code=0):
    """Export a spec into `folder/to`, and check the exit status."""
    result = invoke("export", saved(folder, spec), "--to", folder / to, "--format", format, *more)
    assert result.returncode == code, result.stderr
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


def doubting(folder, *more):
    """Return a spec with a stage that warns only as it computes row 150, of 200."""
    (folder / "doubting.py").write_text(DOUBTING)
    source = table(folder, "rows", x=list(range(200)))
    return chain(source, {"type": "doubting"}, *more, plugins=["doubting"])
