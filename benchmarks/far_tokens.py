"""Shuffled Megatron documents from a server with 30 ms of delay, one request for each."""

from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import tokens
import torch
from corpora import read_megatron
from serving import served
from timing import race, row

DELAY, THREADS = 0.03, 32


def baseline(prefixes, url):
    """Random documents through fsspec on threads, joined into rows."""
    bounds = [read_megatron(prefix, "uint16")[1] * 2 for prefix in prefixes]
    system, rng = fsspec.filesystem("http"), np.random.default_rng(0)
    size, held = tokens.BATCH * (tokens.LENGTH + 1), b""

    def document(pick, share):
        at = int(share * (len(bounds[pick]) - 1))
        return system.cat_file(f"{url}/{prefixes[pick].name}.bin", *bounds[pick][at : at + 2])

    with ThreadPoolExecutor(THREADS) as pool:
        while True:
            picks = rng.integers(len(prefixes), size=16 * THREADS)
            for data in pool.map(document, picks, rng.random(len(picks))):
                held += data
                if len(held) >= 2 * size:
                    ids, held = np.frombuffer(held, np.uint16, size), held[2 * size :]
                    rows = ids.astype(np.int64).reshape(tokens.BATCH, -1)
                    yield {"input_ids": torch.from_numpy(rows)}


def measure(settings):
    prefixes = tokens.prefixes(settings.scale)
    with served(prefixes[0].parent, DELAY) as (url, _):
        spec = tokens.blended(prefixes, tokens.WEIGHTS)
        for name in (prefix.name for prefix in prefixes):
            spec["stages"][name]["path"] = f"{url}/{name}.idx"
        # Nothing is kept, as with a corpus that is far larger than the disk.
        spec["runner"] = {"cache_limit": 1}
        found = race(spec, baseline(prefixes, url), tokens.count, settings, seconds=4)
    return [row("far tokens", tokens.UNIT, f"fsspec on {THREADS} threads", found, least=8)]
