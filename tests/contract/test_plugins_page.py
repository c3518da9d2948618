"""The plugins in the manual, used as another project would use them."""

import gzip
import json
import os
import re
import subprocess
import sys

import pytest
from support.commands import saved
from support.exporting import files
from support.helpers import chain, cli
from support.manual import blocks
from support.recipes import REPO

BLOCKS = re.findall(
    r"(?ms)^```python\n(.*?)^```$", (REPO / "docs/guides/plugins.md").read_text("utf-8")
)
PLUGINS = {re.search(r'register\("(\w+)"', block)[1]: block for block in BLOCKS}
NAMES = ["fasta", "similar_lengths", "jsonl"]

# The export is made to start processes, which must find the plugins by themselves.
PROGRAM = """
import json, sys, feedline, feedline.export.local
from feedline.cli import main

batches = [batch["name"] for batch in feedline.load("genes.yaml")]
print(json.dumps(batches))
feedline.export.local._ROWS_FOR_PROCESSES = 1
sys.argv[1:] = "export many.yaml --to out --format jsonl --rows-per-file 10".split()
main()
"""


@pytest.mark.parametrize("name", PLUGINS)
def test_each_is_short_and_uses_public_names_only(name):
    assert PLUGINS[name].count("\n") < 60
    modules = re.findall(r"(?m)^(?:from|import) (feedline\S*)", PLUGINS[name])
    assert set(modules) <= {"feedline", "feedline.testing"} and "._" not in PLUGINS[name]


def test_fasta_over_http_is_batched_by_length_and_exported(tmp_path, web):
    for name in NAMES:
        (tmp_path / f"own_{name}.py").write_text(re.sub(r"(?m)^check_stage.*", "", PLUGINS[name]))
    lengths = [5, 1, 7, 3, 2, 8, 4, 6]
    genes = [f">g{n}\r\n{'a' * (n // 2)}\r\n{'C' * (n - n // 2)}\r\n" for n in lengths]
    (web.folder / "0.fa").write_text("".join(genes[:3]) + ">empty\n")
    (web.folder / "1.fa.gz").write_bytes(gzip.compress("".join(genes[3:]).encode()))
    top = {"plugins": [f"own_{name}" for name in NAMES], "runner": {"on_error": "skip"}}
    source = {"type": "fasta", "path": [f"{web.url}/0.fa", f"{web.url}/1.fa.gz"]}
    saved(tmp_path, chain(source, {"type": "similar_lengths", "size": 2}, **top), "genes.yaml")
    saved(tmp_path, chain(source, {"type": "repeat", "times": 2}, **top), "many.yaml")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "0.fa, row 3: empty has no sequence" in done.stderr
    batches = json.loads(done.stdout.splitlines()[0])
    assert batches != sorted(batches) == [[f"g{n}", f"g{n + 1}"] for n in (1, 3, 5, 7)]
    written = files(tmp_path / "out")
    assert list(written) == ["manifest.json", "s1-00000.jsonl", "s1-00001.jsonl"]
    lines = "".join(path.read_text() for path in list(written.values())[1:]).splitlines()
    rows = [{"name": f"g{n}", "input_ids": [65] * (n // 2) + [67] * (n - n // 2)} for n in lengths]
    assert lines == list(map(json.dumps, rows)) * 2


@pytest.mark.slow
def test_an_installed_package_gives_its_stage_by_the_pages_entry_point(tmp_path):
    [entry] = blocks(REPO / "docs/guides/plugins.md", "toml")
    (package := tmp_path / "package").mkdir()
    (package / "my_stages.py").write_text(PLUGINS["fasta"])
    top = '[build-system]\nrequires = []\nbuild-backend = "hatchling.build"\n'
    top += '[project]\nname = "my-stages"\nversion = "1"\n'
    top += '[tool.hatch.build]\ninclude = ["my_stages.py"]\n'
    (package / "pyproject.toml").write_text(top + entry.text)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", tmp_path / "site", package], check=True)
    (tmp_path / "genes.fa").write_text(">one\nACGT\n")
    spec = saved(tmp_path, chain({"type": "fasta", "path": "genes.fa"}))
    done = cli("plan", spec, "--format=json", env=os.environ | {"PYTHONPATH": f"{tmp_path}/site"})
    assert json.loads(done.stdout)["tokens"] == 4
