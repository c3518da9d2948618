"""Read a source's samples, and check how it takes damaged files."""

import random
import re
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.helpers import chain, run
from support.tables import stage

import feedline


def read(kind, path, *stages, runner=None, **options):
    """Return one epoch of a source, through any later stages, as plain values."""
    source = stage(kind, path, **options)
    return run(chain(source, *stages, runner={"workers": 0, **(runner or {})}))


def refusal(kind, path, *stages, **options):
    """Return the message of the `DataError` that reading a source raises."""
    with pytest.raises(feedline.DataError) as caught:
        read(kind, path, *stages, **options)
    return str(caught.value)


@contextmanager
def capped(megabytes=256):
    """Let this process take only so much more memory. Mapped files do not count."""
    import pyarrow.compute
    import torch  # noqa: F401

    import feedline.kernels.memory  # noqa: F401

    # Arrow reserves address space on first use.
    pyarrow.compute.utf8_upper(pyarrow.array(["a"]))
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux's limit on private memory")
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def mutations(data, count, seed=0):
    """Yield copies of some bytes, each with a few changed, cut, repeated or made extreme."""
    rng = random.Random(seed)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, other = rng.randrange(len(copy) + 1), rng.randrange(len(data))
            size, new = rng.choice(
                [
                    (1, bytes([rng.randrange(256)])),
                    (1, bytes([rng.randrange(256)])),
                    (1, data[other : other + 1]),
                    (1, bytes([rng.choice(b"0129-\0\1")])),
                    (4, rng.choice([b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", bytes(4)])),
                    (rng.choice([1, 2, 8, len(data)]), b""),
                    (0, data[other : other + rng.randrange(1, 24)]),
                ]
            )
            copy[at : at + size] = new
        yield bytes(copy)


def survives(kind, path, target, data, count=60, save=Path.write_bytes, **options):
    """Check that each mutation of `data`, saved at `target`, is read or is clearly refused."""
    save(target, data)
    assert read(kind, path, **options)
    refused = 0
    with capped():
        for each in mutations(data, count):
            target.unlink()
            save(target, each)
            try:
                read(kind, path, **options)
            except (feedline.DataError, feedline.SpecError):
                refused += 1
            except Exception as error:
                raise AssertionError(f"crashed on {each!r}") from error
    assert refused
