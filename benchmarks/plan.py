"""`feedline plan` against `feedline run`, over ten billion tokens of the tokens workload."""

import ctypes
import json
import mmap
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import numpy as np
import tokens
from commands import command, written
from corpora import home
from timing import in_turns, row

STEPS = -(-(10**10) // (tokens.BATCH * tokens.LENGTH))
spec = tokens.spec


def tokens_a_second(name, spec_file, steps, totals):
    start = perf_counter()
    figures = json.loads(command(name, spec_file, "--steps", steps, "--format", "json"))
    totals.add(figures["tokens"])
    return figures["tokens"] / (perf_counter() - start)


def cached_pages(path):
    """Count the pages of a file that the system holds in memory, without reading any."""
    mapped = np.memmap(path, np.uint8, "r")
    flags = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    failed = ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), flags.ctypes)
    assert not failed, f"cannot tell which pages of {path} are in memory"
    return int((flags & 1).sum())


def pages_read(folder, scale, steps):
    """Index and plan beside new, hollow `.bin` files: any read would bring a page into memory."""
    copies = [folder / prefix.name for prefix in tokens.prefixes(scale)]
    for prefix, copy in zip(tokens.prefixes(scale), copies, strict=True):
        shutil.copy(f"{prefix}.idx", f"{copy}.idx")
        with Path(f"{copy}.bin").open("wb") as hollow:
            hollow.truncate(Path(f"{prefix}.bin").stat().st_size)
    spec_file = written(tokens.blended(copies, tokens.WEIGHTS), folder / "hollow.yaml")
    pages = {}
    with patch.dict(os.environ, FEEDLINE_CACHE=str(folder / "cache")):
        for name, length in ("plan", steps), ("run", 1):
            command(name, spec_file, "--steps", length)
            pages[name] = sum(cached_pages(f"{copy}.bin") for copy in copies)
    assert pages["run"], "this file system does not show which pages were read"
    return pages["plan"]


def measure(settings):
    steps, totals, workload = settings.steps(STEPS), set(), spec(settings.scale)
    with tempfile.TemporaryDirectory(dir=home()) as name:
        pages = pages_read(Path(name), settings.scale, steps)
        spec_file = written(workload, Path(name) / "spec.yaml")
        command("index", spec_file)
        turns = (
            partial(tokens_a_second, each, spec_file, steps, totals) for each in ("plan", "run")
        )
        found = in_turns(*turns, min(settings.pairs, 3))
    assert len(totals) == 1, f"plan and run differ in their numbers of tokens: {totals}"
    checks = [(f"it reads {pages} pages of the .bin files", not pages)]
    return [row("plan", "tokens/s", "feedline run", found, least=8, checks=checks)]
