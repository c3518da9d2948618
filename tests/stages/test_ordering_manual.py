"""The worked examples in the manual are what the stages give."""

import re
from pathlib import Path

import pytest
import yaml
from support.helpers import run, table

TEXT = (Path(__file__).parents[2] / "docs/reference/ordering.md").read_text()
SOURCES = dict(re.findall(r"^\| `(\w)` \| `(.*)` \|$", TEXT, re.MULTILINE))
EXAMPLES = re.findall(r"^\| `(\{.*\})` \| `(.*)` \|$", TEXT, re.MULTILINE)


def shown(ids):
    if isinstance(ids[0], list):
        return f"[{' '.join(map(shown, ids))}]"
    return "".join(chr(each) for each in ids if each)


def result(folder, written):
    stages = {
        name: table(
            folder,
            name,
            input_ids=[list(word.encode()) for word in words.split()],
            label=[int(word[0] in "CF") for word in words.split()],
        )
        for name, words in SOURCES.items()
    }
    options = yaml.safe_load(written)
    stages["example"] = options if "type" in options else {**stages["a"], **options}
    return " ".join(shown(each["input_ids"]) for each in run({"stages": stages}, output="example"))


@pytest.mark.parametrize(("written", "expected"), EXAMPLES)
def test_each_example_gives_what_the_manual_says(tmp_path, written, expected):
    assert result(tmp_path, written) == expected
