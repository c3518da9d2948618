"""Spell messages as a template expects them, which made-up conversations show.

A spelling that the template writes properly is left alone, so the text is what `transformers`
gives. Another would come out as a printed Python value, as JSON inside JSON, or not at all.
"""

from __future__ import annotations

import json
import os
from functools import cached_property
from itertools import product
from typing import Any

from feedline.errors import DataError
from feedline.stages.transforms._tokenizing.findings import Finding, left_out
from feedline.stages.transforms._tokenizing.messages import (
    REASONING,
    TEXTS,
    Message,
    parsed,
    without_nulls,
)
from feedline.stages.transforms._tokenizing.template import Template

PROBE = f"probe{os.urandom(8).hex()}"

_ID = "a1b2c3d4e"  # Some templates insist on nine letters and digits.
_ASKED = {"role": "user", "content": "a"}
_ANSWERED = {"role": "assistant", "content": "b"}


class Spelling:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._contents: dict[tuple[str, bool], bool] = {}

    def message(self, message: Message, padded: bool, found: list[Finding]) -> Message:
        if self._needs_parts and isinstance(text := message["content"], str):
            message = {**message, "content": [{"type": "text", "text": text}] if text else text}
        if len(message) == 2 and type(message["content"]) is str:
            return message
        message, words = dict(message), self._template.words
        if isinstance(message["content"], list | dict):
            self._respell_content(message, padded, found)
        if "refusal" in message and "refusal" not in words:
            message["content"] = message["content"] or message["refusal"]
        if "function_call" in message and "function_call" not in words:
            call = {"type": "function", "function": parsed(message.pop("function_call"))}
            message["tool_calls"] = message.get("tool_calls") or [call]
        if "tool_calls" in message and self.calls:
            calls = message["tool_calls"]
            calls = parsed(without_nulls(calls) if padded else calls) or []
            if not isinstance(calls, list | tuple):
                calls = [calls]
            message["tool_calls"] = [self._call(parsed(each), padded) for each in calls]
            # A template that tests for the key would write an empty call in place of the content.
            if not calls:
                del message["tool_calls"]
        if reasoning := next((message[key] for key in REASONING if message.get(key)), None):
            message |= {key: message.get(key) or reasoning for key in REASONING if key in words}
        return message

    def tools(self, tools: list[Any] | None) -> list[Any] | None:
        if not tools or not self.schemas:
            return tools
        return [
            each if ("function" in each) in self.schemas else _other_wrapping(each)
            for each in tools
        ]

    @cached_property
    def schemas(self) -> list[bool]:
        """Whether a tool's schema is inside `function`, for each way that the template writes."""
        schema = _schema(PROBE)
        return [
            wrapped
            for wrapped, tool in ((True, _other_wrapping(schema)), (False, schema))
            if PROBE in (self._template.attempt([_ASKED, _ANSWERED], [tool]) or "")
        ]

    @cached_property
    def calls(self) -> list[tuple[bool, bool]]:
        """The same for calls, with whether the arguments are JSON text."""
        found = []
        for wrapped, as_text in product((True, False), (False, True)):
            text = self._template.attempt(_calling(wrapped, as_text)) or ""
            if f"{PROBE}f" in text and f'{PROBE}v\\"' not in text and f"{PROBE}v'}}" not in text:
                found.append((wrapped, as_text, f"{PROBE}v" in text))
        # A template may write only the name, however the arguments are spelled.
        return [each[:2] for each in found if each[2]] or [each[:2] for each in found]

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates of vision models may loop over the content, and so write nothing of a text."""
        text = self._template.attempt([{**_ASKED, "content": PROBE}, _ANSWERED])
        return text is not None and PROBE not in text and self._writes("user", True)

    def _call(self, call: Any, padded: bool) -> Any:
        inner = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(inner, dict):
            raise DataError('a tool call must be an object with a "name" and "arguments"')
        arguments = inner.get("arguments", {})
        if padded and arguments == []:
            arguments = {}  # An empty Arrow map.
        own = inner is not call, isinstance(arguments, str)
        wrapped, as_text = min(self.calls, key=lambda way: (way[0] != own[0], way[1] != own[1]))
        if as_text and not own[1]:
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif own[1] and not as_text:
            arguments = parsed(arguments or "{}")
        inner = {**inner, "arguments": arguments}
        call = {**call, "function": inner} if own[0] else inner
        return call if wrapped == own[0] else _other_wrapping(call)

    def _respell_content(self, message: Message, padded: bool, found: list[Finding]) -> None:
        content = message["content"]
        parts = isinstance(content, list) and all(map(_is_part, content))
        # An empty list from a tool is its result.
        parts = parts and (bool(content) or message["role"] != "tool")
        if parts or padded:
            content = message["content"] = without_nulls(content)
        if self._writes(message["role"], parts):
            return
        if not parts:
            message["content"] = json.dumps(content, ensure_ascii=False)
            return
        texts = []
        for part in content:
            if (kind := part["type"]) in (*TEXTS, "refusal"):
                texts.append(str(part.get("text", part.get(kind, part.get("content", "")))))
            elif kind in REASONING:
                thought = part.get(kind, part.get("text", ""))
                message["reasoning_content"] = f"{message.get('reasoning_content', '')}{thought}"
            else:
                found.append(left_out(f'a part of type "{kind}"'))
        message["content"] = "".join(texts)

    def _writes(self, role: str, parts: bool) -> bool:
        """Whether the template knows what to do with a list of parts, or else with an object."""
        if (role, parts) not in self._contents:
            content = [{"type": "text", "text": PROBE}] if parts else {"key": PROBE}
            message = {"role": role, "content": content}
            if role == "system":
                messages = [message, _ASKED, _ANSWERED]
            elif role in ("user", "assistant"):
                messages = [_ASKED, _ANSWERED, message] if role == "user" else [_ASKED, message]
            else:
                before = _calling(*self.calls[0]) if self.calls else [_ASKED, _ANSWERED]
                messages = [*before, {**message, "tool_call_id": _ID, "name": "f"}]
            text = self._template.attempt(messages) or ""
            printed = f"'{PROBE}'}}" in text or (parts and f'"{PROBE}"}}' in text)
            self._contents[role, parts] = PROBE in text and not printed
        return self._contents[role, parts]


def _is_part(value: Any) -> bool:
    """Tell a part of a message from a record that a tool returned, which may have a type too."""
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        return False
    media = any(word in kind for word in ("image", "audio", "video", "tool_"))
    return kind in TEXTS or kind in REASONING or kind in value or media


def _other_wrapping(value: dict[str, Any]) -> dict[str, Any]:
    outer = {"id": value["id"]} if "id" in value else {}
    if "function" in value:
        return {**outer, **value["function"]}
    inner = {key: each for key, each in value.items() if key not in ("id", "type")}
    return {**outer, "type": "function", "function": inner}


def _schema(name: str) -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "c"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {"name": name, "description": "d", "parameters": parameters}


def _calling(wrapped: bool, as_text: bool) -> list[Message]:
    arguments = {"key": f"{PROBE}v"}
    call = {"id": _ID, "name": f"{PROBE}f"}
    whole = {**call, "arguments": json.dumps(arguments) if as_text else arguments}
    calls = [_other_wrapping(whole) if wrapped else whole]
    return [_ASKED, {"role": "assistant", "content": "", "tool_calls": calls}]
