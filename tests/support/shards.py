"""Tar shards for tests, written by the standard library."""

import io
import random
import tarfile


def tar_bytes(members, mode="w", format=tarfile.USTAR_FORMAT):
    """Return an archive of (name, content) pairs and `TarInfo`s."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode, format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return out.getvalue()


def members_of(samples):
    return [
        (f"{sample['__key__']}.{field}", value)
        for sample in samples
        for field, value in sample.items()
        if field != "__key__"
    ]


def write_shards(folder, shards, count, size, suffix=".tar", seed=0):
    """Write shards of random pictures and labels, and return their samples in order."""
    rng, written = random.Random(seed), []
    for shard in range(shards):
        samples = [
            {"__key__": f"{shard}-{at}", "jpg": rng.randbytes(size), "cls": b"%d" % (at % 7)}
            for at in range(count)
        ]
        mode = "w" if suffix == ".tar" else "w:gz"
        (folder / f"shard-{shard}{suffix}").write_bytes(tar_bytes(members_of(samples), mode))
        written += samples
    return written
