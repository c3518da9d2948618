"""Each spec of the fine-tuning guide runs on the sample above it, and gives the labels it names."""

import json
import re

import pytest
import yaml
from support.chatting import read, template
from support.helpers import run
from support.recipes import REPO
from support.transforming import jsonl, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

PAGE = (REPO / "docs/guides/fine-tuning.md").read_text("utf-8")
EXAMPLE = (
    r"(?s)## ([^\n]+)\n\n```json\n(.*?)```\n\n```yaml\n(.*?)```\n\n"
    r"Labels are on (`.*?`(?: and `.*?`)?)"
)
EXAMPLES = {title: rest for title, *rest in re.findall(EXAMPLE, PAGE)}
# It writes calls and reasoning with nothing around them, so that labels are just what is quoted.
TEMPLATE = (
    template(thinking=True)
    .replace(
        "[{{ c.function.name }}{{ c.function.arguments | tojson }}]", "{{ c.function|tojson }}"
    )
    .replace("({{ m.reasoning_content }})", "{{ m.reasoning_content }}")
    .replace("not quiet", "enable_thinking")
)


def test_every_spec_is_an_example():
    assert len(EXAMPLES) == PAGE.count("```yaml") > 0


@pytest.mark.parametrize("title", EXAMPLES)
def test_an_example_has_labels_where_it_says(tmp_path, title):
    sample, text, quoted = EXAMPLES[title]
    spec, tiny = yaml.safe_load(text), tiny_tokenizer(tmp_path / "t", template=TEMPLATE)
    jsonl(tmp_path / spec["stages"]["data"]["path"], [json.loads(sample)])
    for stage in spec["stages"].values():
        stage.update(tiny if stage["type"] == "tokenize" else {})
    (batch,) = run({**spec, "root": str(tmp_path)})
    sides = [key.removesuffix("labels") for key in batch if key.endswith("labels")]
    found = read({key: batch[side + key][0] for key in ("input_ids", "labels")} for side in sides)
    labels = "".join(labels for _, labels in found)
    assert labels.endswith("</s>")
    assert labels.replace("</s>", "") == "".join(re.findall("`(.*?)`", quoted))
