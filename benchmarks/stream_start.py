"""What a rank of the stream workload downloads before its first batch, and what it stores."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import stream
from timing import row

import feedline


def stored(folder):
    # Blocks, since a file that is cached in part has holes.
    return sum(512 * path.stat().st_blocks for path in Path(folder).rglob("*") if path.is_file())


def measure(settings):
    for kind in stream.SUFFIXES:
        total = sum(path.stat().st_size for path in stream.files(settings.scale, kind))
        limit = total // 5
        with (
            stream.hosted(settings.scale, kind) as (urls, sent),
            tempfile.TemporaryDirectory() as cache,
            patch.dict(os.environ, FEEDLINE_CACHE=cache),
        ):
            with stream.hugging_face(kind, urls, 0) as (peer, _):
                theirs, sent.value = sent.value, 0
            with stream.load(kind, urls) as loader:
                next(iter(loader))
                first = sent.value
            unasked, most, sent.value = stored(cache), 0, 0
            # The same source, as fast as it goes, until it has read the limit twice over.
            spec = {**stream.spec(kind, urls), "runner": {"cache_limit": limit}}
            with feedline.load(spec, rank=stream.RANK, world_size=stream.RANKS) as loader:
                batches = iter(loader)
                while sent.value < 2 * limit:
                    for _ in range(settings.steps(200)):
                        next(batches)
                    most = max(most, stored(cache))
        checks = [
            (f"it stores {unasked:,} bytes with no cache_limit", not unasked),
            (f"it stores {most / total:.1%} at most, under a cache_limit of 20%", most <= limit),
            (f"{peer} reads {theirs / total:.1%} first", first <= theirs),
        ]
        found = {"feedline": first, "baseline": total, "ratio": first / total, "ratios": []}
        yield row(f"stream start {kind}", "bytes", "the corpus", found, most=0.03, checks=checks)
