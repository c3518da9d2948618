"""Batches of several megabytes, which are copied by another route than small ones."""

import numpy as np
import pytest
from support.devices import arrays
from support.helpers import chain, write_megatron
from support.transforming import batch

import feedline


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64"])
def test_padded_documents_of_every_length_come_whole(tmp_path, dtype, side):
    random = np.random.default_rng(0)
    lengths = random.permutation(np.r_[1:400, random.integers(1, 400, 1500)])
    documents = [random.integers(0, min(np.iinfo(dtype).max, 2**40), n) for n in lengths]
    source = write_megatron(tmp_path / "a", documents, dtype)
    spec = chain(source, batch(len(documents)), {"type": "collate", "pad": 7, "side": side})
    (found,) = feedline.load(spec)

    gaps = [(399 - n, 0) if side == "left" else (0, 399 - n) for n in lengths]
    ids = [np.pad(each, gap, constant_values=7) for each, gap in zip(documents, gaps, strict=True)]
    mask = [np.pad(np.ones(n), gap) for n, gap in zip(lengths, gaps, strict=True)]
    np.testing.assert_array_equal(found["input_ids"], ids)
    np.testing.assert_array_equal(found["attention_mask"], mask)


@pytest.mark.parametrize("width", [3, 64, 255, 256, 257, 1025])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_shuffled_rows_of_any_width_come_whole(tmp_path, dtype, width):
    count = 3_000_000 // (width * np.dtype(dtype).itemsize)
    rows = np.random.default_rng(0).integers(0, 256, (count, width)).astype(dtype)
    source = arrays(tmp_path, x=rows, at=np.arange(count))
    (found,) = feedline.load(chain(source, batch(count)))

    np.testing.assert_array_equal(np.sort(found["at"]), np.arange(count))
    np.testing.assert_array_equal(found["x"], rows[found["at"].numpy()])
