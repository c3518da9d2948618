"""Render a conversation with a chat template, and find the assistant's turns in the text."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from feedline.errors import DataError
from feedline.util.text import decoded

Message = dict[str, Any]
Span = tuple[int, int]

# No text can hold the mark, since it is new in each process. It never reaches the tokenizer.
_MARK = f"\ue000{os.urandom(12).hex()}\ue001"
# Today's date would make the tokens differ from run to run.
_DATE = datetime(2025, 1, 1)
_ROLES = {"human": "user", "gpt": "assistant"}


class _Generation(Extension):
    """The tag with which some templates mark what the assistant says."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return f"{_MARK}{caller()}{_MARK}"


class Chat:
    def __init__(self, files: Mapping[str, bytes], template: str | None, specials: Collection[str]):
        config = {
            **json.loads(files.get("special_tokens_map.json", "{}")),
            **json.loads(files.get("tokenizer_config.json", "{}")),
        }
        found: Any = template or decoded(files.get("chat_template.jinja", b""))
        found = found or config.get("chat_template")
        if isinstance(found, list):
            found = next((each["template"] for each in found if each["name"] == "default"), None)
        if not isinstance(found, str):
            raise DataError("it has no chat template. Give one in chat_template.")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        known: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        for name, token in config.items():
            token = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(token, str):
                known[name] = token
        try:
            self._template = sandbox.from_string(found, {**known, "tools": None, "documents": None})
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"line {error.lineno} of the chat template: {error}") from None
        self._marks = bool(re.search(r"\{%[-+]?\s*generation\b", found))
        ends = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        self._ending = re.compile(rf"(\s*({ends}))?" if ends else "")

    def render(self, value: Any) -> tuple[str, list[Span]]:
        """Return the text, and the characters of each turn that a model should learn to say."""
        messages = _messages(value)
        text = self._text(messages)
        if not self._marks:
            turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
            return text, [self._turn(messages, at, text) for at in turns]
        parts, spans, end = text.split(_MARK), [], 0
        for at, part in enumerate(parts):
            end += len(part)
            if at % 2:
                spans.append((end - len(part), end))
        return "".join(parts), spans

    def _text(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=prompt)
        except Exception as error:
            raise DataError(f"the chat template failed: {error}") from error

    def _turn(self, messages: list[Message], at: int, text: str) -> Span:
        with suppress(DataError):
            before = self._text(messages[:at], prompt=True)
            through = text if at == len(messages) - 1 else self._text(messages[: at + 1])
            if at and text.startswith(through) and through.startswith(before):
                return len(before), len(through)
        # The template writes a turn differently once others follow, so see what its content moves.
        other = self._text(
            [*messages[:at], {"role": "assistant", "content": _MARK}, *messages[at + 1 :]]
        )
        start = _shared(text, other)
        end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
        ending = self._ending.match(text, end)
        return start, ending.end() if ending else end


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are not paths)


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list | tuple) or not value:
        got = "empty" if isinstance(value, list | tuple) else _kind(value)
        raise DataError(f"a conversation must be a list of messages, but this one is {got}")
    messages = []
    for at, each in enumerate(value):
        # Tables give every message every key, and templates test for keys.
        found = {k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else {}
        if "role" not in found and isinstance(found.get("from"), str) and "value" in found:
            found = {"role": _ROLES.get(found["from"], found["from"]), "content": found["value"]}
        if "role" not in found or not found.keys() & {"content", "tool_calls"}:
            raise DataError(f'message {at} needs a "role" and a "content"')
        messages.append({"content": "", **found})
    return messages


def _kind(value: Any) -> str:
    return "null" if value is None else f"of type {type(value).__name__}"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    known = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **known)
