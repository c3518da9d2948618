"""Undeclared values are typed for a whole block where they can be, which no batch may show."""

import random

import pytest
import torch
from support.helpers import chain, plain
from support.transforming import functions, python

import feedline

CODE = """
import numpy as np, torch

FORMS = {
    "int": lambda n, size: n,
    "large": lambda n, size: 2**63 + n,
    "float": lambda n, size: n / 2,
    "flag": lambda n, size: n % 2 == 0,
    "text": lambda n, size: str(n),
    "null": lambda n, size: None,
    "scalar": lambda n, size: np.float32(n),
    "list": lambda n, size: [n] * size,
    "flags": lambda n, size: [True] * size,
    "words": lambda n, size: ["a"] * size,
    "array": lambda n, size: np.full(size, n, "u2"),
    "floats": lambda n, size: np.full(size, n, "f4"),
    "tensor": lambda n, size: torch.full([size], n),
    "point": lambda n, size: torch.tensor(n, dtype=torch.int16),
    "half": lambda n, size: torch.full([size], n).bfloat16(),
    "turned": lambda n, size: torch.arange(n, n + 2.0 * size, requires_grad=True).view(2, size).T,
}

def samples(fields, sizes, run):
    def value(n, forms, longer):
        size = sizes[n // run % len(sizes)] + longer * (n > 70)
        return FORMS[forms[n // run % len(forms)]](n, size)

    return [{name: value(n, *how) for name, how in fields.items()} for n in range(96)]
"""
SEQUENCES = ["list", "flags", "array", "floats", "tensor", "half", "turned"]
OTHERS = ["int", "large", "float", "flag", "text", "null", "scalar", "point", "words"]
NAMES = ["input_ids", "labels", "attention_mask", "loss_mask", "x", "label"]
ENDS = [
    [],
    [{"type": "batch", "size": 4}],
    [{"type": "batch", "size": 4}, {"type": "collate", "labels": "shift"}],
    [{"type": "batch", "size": 3}, {"type": "collate", "pad": {"x": -1}}],
]


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return functions(tmp_path_factory.mktemp("loose"), CODE)


def told(value):
    if isinstance(value, dict):
        return [(name, told(each)) for name, each in value.items()]
    if isinstance(value, list):
        return [told(each) for each in value]
    return type(value), getattr(value, "dtype", None), getattr(value, "shape", None), plain(value)


def delivered(stages, **runner):
    found = []
    with feedline.load(chain(*stages, runner={"workers": 0, **runner})) as loader:
        try:
            for batch in loader:
                found.append(told(batch))
        except feedline.DataError as error:
            found.append(str(error))
    return found


@pytest.mark.filterwarnings("ignore:.*unaligned-labels")
@pytest.mark.parametrize("seed", range(8))
def test_a_batch_is_the_same_alone_as_in_a_block(code, seed):
    draw, whole = random.Random(seed), 0
    for _ in range(20):
        fields = {
            name: (
                draw.sample(SEQUENCES + OTHERS * ("_" not in name), draw.choice([1, 1, 2])),
                draw.random() < 0.1,
            )
            for name in draw.sample(NAMES, draw.randint(1, 3))
        }
        sizes, run = draw.choice([[3], [3, 5], [2, 0, 4]]), draw.choice([1, 12, 48])
        stages = [python(code, "samples", fields, sizes, run), *draw.choice(ENDS)]
        alone = delivered(stages, prefetch=1)
        assert delivered(stages) == alone, stages
        whole += not isinstance(alone[-1], str)
    assert whole >= 5


@pytest.mark.parametrize("form", ["floats", "half"])
def test_labels_made_of_floats_follow_the_mask(code, form):
    fields = {"input_ids": ([form], False), "attention_mask": (["list"], False)}
    stages = (
        python(code, "samples", fields, [2], 1),
        ENDS[1][0],
        {"type": "collate", "labels": "copy"},
    )
    first = next(iter(feedline.load(chain(*stages))))
    assert first["labels"].dtype == first["input_ids"].dtype
    assert first["labels"].tolist() == [[-100, -100], [1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize("form", ["tensor", "point", "half", "turned", "floats", "int"])
def test_values_of_one_shape_are_stacked_as_torch_does(code, form):
    args = {"x": ([form], False)}, [3], 1
    expected = list(torch.utils.data.DataLoader(code.samples(*args), 4))
    assert delivered([python(code, "samples", *args), *ENDS[1]]) == told(expected)
