"""The machine's limit for tokens: every core widens the mapped files, in order, into memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle

import numpy as np
import tokens
from corpora import read_megatron
from timing import epochs, fastest, in_turns, rate, row

import feedline
from feedline.batching.delivery import Buffers, Delivery
from feedline.data.columns import Spans
from feedline.util.cpus import usable_cpus

BLOCK, BLOCKS_AT_ONCE = Delivery.block_bytes // 8, 8


def past_the_caches(out, values):
    """NumPy has no stores that skip the caches, so this is Feedline's loop on one long piece."""
    Spans.of(values[None]).cast("int64").gather(out.ctypes.data, streaming=True)


COPIES = {"NumPy's copy": np.copyto, "streaming stores": past_the_caches}


def copied(scale, way):
    """Yield numbers of tokens. Each core fills a buffer as large as Feedline's blocks."""
    files = [np.asarray(read_megatron(prefix, "uint16")[0]) for prefix in tokens.prefixes(scale)]
    blocks = cycle([each[at : at + BLOCK] for each in files for at in range(0, len(each), BLOCK)])
    outs = [Buffers().take(8 * BLOCK).view(np.int64) for _ in range(usable_cpus())]

    def fill(out, parts):
        for values in parts:
            COPIES[way](out[: len(values)], values)
        return sum(map(len, parts))

    with ThreadPoolExecutor(len(outs)) as pool:
        while True:
            shares = [[next(blocks) for _ in range(BLOCKS_AT_ONCE)] for _ in outs]
            yield sum(pool.map(fill, outs, shares))


def share(settings):
    loop, seconds = partial(copied, settings.scale), settings.seconds(1.2)
    best, tried = fastest(loop, COPIES, int, seconds)
    with feedline.load(tokens.spec(settings.scale)) as loader, closing(loop(best)) as copies:
        ours = partial(rate, epochs(loader), tokens.count, seconds)
        ours()
        found = in_turns(ours, partial(rate, copies, int, seconds), settings.pairs)
    against = f"a bare widening copy on all cores, with {best}"
    return row("tokens, limit", tokens.UNIT, against, found, least=0.8, tried=tried)
