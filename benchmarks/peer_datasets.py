"""Hugging Face's map-style datasets at their best: one look-up for a batch, kept as Arrow.

A job returns a dataset, each batch's row numbers without end, and a collate function.
"""

import numpy as np
import ragged
import rows
import torch
from corpora import made, read_megatron


def stored(name, scale, column):
    """Return a dataset that is mapped from its own files. `column()` gives its one column."""
    import datasets
    import pyarrow as pa

    def write(folder, rng):
        datasets.Dataset(pa.table({"x": column()})).save_to_disk(folder)

    return datasets.load_from_disk(made(f"datasets-{name}", scale, write))


def row_picks(size):
    rng = np.random.default_rng(0)
    while True:
        yield from np.split(rng.permutation(size), range(rows.BATCH, size, rows.BATCH))


def stacked(found):
    values = found["x"].combine_chunks().values.to_numpy()
    return {"x": torch.tensor(values).view(-1, rows.WIDTH)}


def table(scale):
    import pyarrow as pa

    def column():
        return pa.FixedSizeListArray.from_arrays(np.load(rows.path(scale)).ravel(), rows.WIDTH)

    found = stored("rows", scale, column)
    return found, row_picks(len(found)), stacked


def bucket_picks(sets):
    """Mix sets of lengths, sort a window, and fill batches. The library has no sampler for this."""
    rng, lengths = np.random.default_rng(0), np.concatenate(sets)
    firsts = np.cumsum([0, *map(len, sets)])
    while True:
        which = rng.choice(
            len(sets), ragged.WINDOW, p=np.divide(ragged.WEIGHTS, sum(ragged.WEIGHTS))
        )
        window = rng.integers(firsts[which], firsts[which + 1])
        window, batches = window[np.argsort(-lengths[window])], []
        while len(window):
            batch, window = np.split(window, [ragged.BUDGET // lengths[window[0]]])
            batches.append(batch)
        rng.shuffle(batches)
        yield from batches


def padded(found):
    column = found["x"].combine_chunks()
    lengths = column.value_lengths().to_numpy()
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = column.values.to_numpy()
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()}


def sequences(scale):
    import pyarrow as pa

    sets = [read_megatron(prefix, "int32") for prefix in ragged.prefixes(scale)]

    def column():
        return pa.concat_arrays([pa.ListArray.from_arrays(bounds, ids) for ids, bounds in sets])

    picks = bucket_picks([np.diff(bounds) for _, bounds in sets])
    return stored("ragged", scale, column), picks, padded
