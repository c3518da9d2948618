from __future__ import annotations

import ast
import io
import os
import shlex
import sysconfig
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from feedline.errors import DataError, FeedlineError
from feedline.formats.tokens.megatron import PairWriter
from feedline.util.garbage import uncollected

_SPEC = """\
# Mix two corpora, pack them into rows, and batch the rows. In a training script:
#
#   for batch in feedline.load("pipeline.yaml"):
#       batch["input_ids"]    # int64, 32 x 2048

version: 1
seed: 1234    # With the data, this decides the whole order, on any number of ranks.

stages:
  # Megatron .bin/.idx pairs, at paths that start from this file's folder. These two hold the
  # code and the docstrings of Python's standard library, with each byte as a token.
  code: {type: megatron, path: data/code, shuffle: true}
  prose: {type: megatron, path: data/prose, shuffle: true}

  # 70% of the tokens are code, all along the run. A corpus that runs out starts again.
  mix:
    type: blend
    weights: {code: 0.7, prose: 0.3}
    unit: tokens
    on_exhausted: repeat

  # End each document with token 256, join them, and cut rows. Nothing is padded.
  rows: {type: pack, input: mix, length: 2048, eos: 256}
  batches: {type: batch, input: rows, size: 32}    # The size is for one rank.

  # The mix never ends, so this sets the length of an epoch, in batches on all ranks together.
  epoch: {type: take, input: batches, count: 100}

  # This rank's GPU if there is one, else the CPU.
  train: {type: to_device, input: epoch, device: auto}

output: train

# With bounds such as these, `feedline plan` fails when an edit breaks them.
# expect:
#   sources:
#     prose: {share: {min: 0.25, max: 0.35}, passes: {max: 10}}
"""
_CORPORA = ("code", "prose")
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Write here. It may be new.")],
) -> None:
    """Write a commented spec and two small corpora, to start from."""
    spec = folder / "pipeline.yaml"
    paths = [folder / "data" / f"{name}.{end}" for name in _CORPORA for end in ("bin", "idx")]
    if taken := [str(path) for path in (spec, *paths) if os.path.lexists(path)]:
        raise FeedlineError(
            f"init never overwrites, and would have to replace {', '.join(taken)}. "
            "Name another folder."
        )
    corpora = _library_text()
    contents = [part for documents in corpora for part in _pair(documents)]
    write_all(dict(zip([*paths, spec], [*contents, _SPEC.encode()], strict=True)))
    print(f"Wrote {spec}")
    for name, documents in zip(_CORPORA, corpora, strict=True):
        counts = f"{len(documents):,} documents, {sum(map(len, documents)):,} tokens"
        print(f"Wrote {folder / 'data' / name}.bin and .idx: {counts}")
    print(f"Next: feedline run {shlex.quote(str(spec))}")


@uncollected()
def _library_text() -> tuple[list[bytes], list[bytes]]:
    """Return the standard library's top-level definitions, and its longer docstrings."""
    library = Path(sysconfig.get_path("stdlib"))
    code, prose = [], []
    for path in sorted(library.glob("[a-z]*.py")):
        try:
            source = path.read_bytes()
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(source)
        except (OSError, SyntaxError):
            continue
        lines = source.splitlines(keepends=True)
        outer = [node for node in module.body if isinstance(node, _DEFINITIONS)]
        inner = [node for each in outer for node in each.body if isinstance(node, _DEFINITIONS)]
        code += [b"".join(lines[node.lineno - 1 : node.end_lineno]) for node in outer]
        texts = [ast.get_docstring(module), *map(ast.get_docstring, outer + inner)]
        prose += [text.encode(errors="replace") for text in texts if text and len(text) >= 40]
    if not code or not prose:
        raise DataError(f"the corpora are made from Python's .py files, but {library} has none")
    return code, prose


def _pair(documents: list[bytes]) -> tuple[bytes, bytes]:
    data, index = io.BytesIO(), io.BytesIO()
    writer = PairWriter(data, index, "uint16")
    writer.add(np.frombuffer(b"".join(documents), np.uint8), np.array(list(map(len, documents))))
    writer.finish()
    return data.getvalue(), index.getvalue()


def write_all(files: dict[Path, bytes]) -> None:
    """Write all of the files or none, so that a second try does not find its own remains."""
    made: list[Path] = []
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as stream:
                made.append(path)
                stream.write(content)
    except BaseException as error:
        for each in made:
            each.unlink()
        if isinstance(error, OSError):
            raise FeedlineError(f"cannot write {path}: {error.strerror}") from None
        raise
