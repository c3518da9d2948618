"""Objects that the python source would misread, if it took them as they look."""

import warnings

import pytest
from support.helpers import chain, cli, run
from support.transforming import functions, python

import feedline

CODE = """
import itertools, numpy as np, pyarrow as pa, torch

calls = itertools.count()
FORMS = {
    "number": int,
    "text": str,
    "array": lambda n: np.array([n, np.nan]),
    "nested": lambda n: {"tensors": [torch.tensor(n)]},
}

def turning(form, by):
    for n in np.roll(np.arange(5), by * next(calls)).tolist():
        yield {"own": object(), "v": FORMS[form](n)}

def square(kind):
    return getattr(pa, kind)({"a": [1, 2], "b": [3, 4]})

def mended(kind):
    return square(kind).to_pylist()

def frame():
    import pandas
    return pandas.DataFrame([[1, 2], [3, 4]])
"""


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, CODE)


@pytest.mark.parametrize("by", [0, 1])
@pytest.mark.parametrize("form", ["number", "text", "array", "nested"])
def test_an_iterable_is_warned_of_only_if_it_begins_differently(code, form, by):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        loader = feedline.load(chain(python(code, "turning", form, by)))
        assert [len(list(loader)) for _ in range(3)] == [5] * 3
    found = [str(each.message) for each in told if "[unstable-iterable]" in str(each.message)]
    assert ['another "v"' in each for each in found] == [True] * by


@pytest.mark.parametrize("by", [0, 1])
def test_validation_finds_an_iterable_that_shuffles_itself(tmp_path, by):
    functions(tmp_path, CODE, "turns")
    source = f'{{type: python, target: "turns:turning", args: [text, {by}]}}'
    (spec := tmp_path / "spec.yaml").write_text(f"stages: {{a: {source}}}")
    found = cli("validate", "--data", "--strict", str(spec))
    assert (found.returncode, "unstable-iterable" in found.stdout + found.stderr) == (by, by)


@pytest.mark.parametrize("kind", ["table", "record_batch"])
def test_the_columns_of_an_arrow_table_are_not_taken_for_rows(code, kind):
    with pytest.raises(feedline.SpecError, match=r"return its to_pylist\(\)"):
        run(chain(python(code, "square", kind)))
    assert run(chain(python(code, "mended", kind))) == [{"a": 1, "b": 3}, {"a": 2, "b": 4}]


def test_the_columns_of_a_data_frame_are_not_taken_for_rows(code):
    pytest.importorskip("pandas")
    with pytest.raises(feedline.SpecError, match=r'return its to_dict\("records"\)'):
        run(chain(python(code, "frame")))
