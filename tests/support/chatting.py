"""Chat templates in the styles of real ones, and short ways to write messages."""

import warnings

from support.helpers import chain, run
from support.transforming import jsonl, spelt, tiny_tokenizer

import feedline

PROMPT = "{% if add_generation_prompt %}assistant:{% endif %}"
SIMPLE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}" + PROMPT
# It passes over the roles that it does not know.
CHOOSY = SIMPLE.replace("in messages", "in messages if m.role in ['user', 'assistant']")

_SCHEMAS = "{% if tools %}tools:{{ tools | map(attribute='function') | list | tojson }};{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]"
    "{% endfor %}"
)
# Only the turns after the user's last keep their reasoning.
_LAST = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)
_THOUGHT = (
    "{% if loop.index0 > ns.last and m.reasoning_content and not quiet %}"
    "({{ m.reasoning_content }}){% endif %}"
)


def template(thinking=False, blocks=False):
    """Return a template that writes tools and their calls."""
    said = _THOUGHT * thinking + "{{ m.content }}" + _CALLS + "{{ eos_token }}"
    said = "{% generation %}" + said + "{% endgeneration %}" if blocks else said
    return (
        f"{_LAST}{_SCHEMAS}{{% for m in messages %}}{{{{ m.role }}}}:"
        f"{{% if m.role == 'assistant' %}}{said}"
        f"{{% else %}}{{{{ m.content }}}}{{{{ eos_token }}}}{{% endif %}}{{% endfor %}}{PROMPT}"
    )


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def user(content="q", **more):
    return says("user", content, **more)


def assistant(content="a", **more):
    return says("assistant", content, **more)


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, *keys):
    parameters = {"properties": {key: {"type": "string"} for key in keys}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat_spec(folder, rows, source=SIMPLE, *later, **options):
    """Return a spec that tokenizes rows, or the stage that reads them, with a tiny tokenizer."""
    data = rows if isinstance(rows, dict) else jsonl(folder / "chats.jsonl", rows)
    stage = {**tiny_tokenizer(folder / "tokenizer", template=source), "field": "messages"}
    return chain(data, {**stage, **options}, *later)


def told(spec):
    """Return an epoch, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", feedline.FeedlineWarning)
        found = run(spec)
    return found, [
        str(each.message) for each in caught if each.category is feedline.FeedlineWarning
    ]


def read(samples):
    """Return each sample's text, and the part of it that has labels."""
    return [
        (spelt(each["input_ids"]), spelt(n for n in each["labels"] if n != -100))
        for each in samples
    ]
