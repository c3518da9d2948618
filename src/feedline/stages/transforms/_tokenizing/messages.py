"""Read a conversation from a sample, in any of the usual spellings."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline.errors import DataError
from feedline.formats.tables import blobs
from feedline.stages.transforms._tokenizing.options import TokenizeOptions

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")
TEXTS = ("text", "input_text", "output_text")

_SHAREGPT = {"human": "user", "gpt": "assistant"}
# How OpenAI, Axolotl, ms-swift and torchtune say "do not train on this message".
_HIDING = {"weight": 0, "train": False, "training": False, "loss": False, "masked": True}
_BOOLEANS = {"true": True, "false": False}
_SAYING = frozenset({"content", "tool_calls", "function_call", "refusal", *REASONING})


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    hidden: set[int] = field(default_factory=set)
    """The places of the messages that are marked as having no labels."""
    start: int = 0
    """The messages before this place are the prompt."""
    tools: list[Any] | None = None
    padded: bool = False
    """Whether it comes from a table, which gives each object the keys of all the others as null."""
    literal: list[Message] | None = None
    """The messages as version 0.1 gave them to the template; None if it refused them."""


def read_conversation(
    sample: Mapping[str, Any], name: str, options: TokenizeOptions, padded: bool
) -> Conversation:
    """Join the system message, the prompt and the field `name`."""
    found = Conversation(padded=padded, literal=[])
    value = sample[name]
    if options.prompt and not holds_messages(value):
        value = [{"role": "assistant", "content": text_of(value, name)}]
    elif options.prompt and isinstance(value, dict):
        value = [value]
    _add(found, value, options.roles)
    if options.prompt:
        _put_before(found, _prompt(sample, options, padded))
    if options.system and (system := sample[options.system]) not in (None, ""):
        _instruct(found, text_of(system, options.system), options.roles.get("system", "system"))
    if options.tools:
        found.tools = read_tools(sample[options.tools], options.tools, padded)
    return found


def holds_messages(value: Any) -> bool:
    """Whether a value is a list, a message, or JSON text of a list of messages."""
    if isinstance(value, str) and value.lstrip()[:1] == "[":
        found = parsed(value)
        first = found[0] if isinstance(found, list) and found else None
        keys = first.keys() if isinstance(first, dict) else set[str]()
        return ("role" in keys and not _SAYING.isdisjoint(keys)) or {"from", "value"} <= keys
    return isinstance(value, list | tuple | dict)


def read_tools(value: Any, name: str, padded: bool) -> list[Any] | None:
    value = without_nulls(value) if padded else value
    if not (value := parsed(value)):
        return None
    tools = [parsed(each) for each in value] if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, dict) for each in tools):
        raise DataError(f'"{name}" must be a list of JSON schemas of tools, or JSON text of one')
    return tools


def text_of(value: Any, name: str) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        try:
            return blobs.text(value)
        except DataError as error:
            raise DataError(f'cannot read "{name}": {error}') from None
    hint = ". For messages, set chat: true" if isinstance(value, list) else ""
    raise DataError(f'"{name}" must be text, but is {_kind(value)}{hint}')


def joined_prompt(sample: Mapping[str, Any], names: list[str]) -> str:
    texts = [text_of(sample[name], name) for name in names if sample[name] is not None]
    if not texts:
        raise DataError(f'the prompt "{names[0]}" is null')
    return "\n\n".join(filter(None, texts))


def parsed(value: Any) -> Any:
    """Return what JSON text stands for, and anything else as it is."""
    if isinstance(value, str | bytes):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def without_nulls(value: Any) -> Any:
    if isinstance(value, list) and value and type(value[0]) is tuple:
        return dict(value)  # An Arrow map, whose nulls are the data's own.
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def _add(found: Conversation, value: Any, roles: Mapping[str, str]) -> None:
    if isinstance(value, str | bytes) and isinstance(listed := parsed(value), list):
        value, found.literal, found.padded = listed, None, False
    if not isinstance(value, list | tuple) or not value:
        got = "empty" if isinstance(value, list | tuple) else _kind(value)
        hint = ". For a plain answer, name its question in prompt" if isinstance(value, str) else ""
        raise DataError(f"a conversation must be a list of messages, but this one is {got}{hint}")
    for at, each in enumerate(value):
        if not isinstance(each, dict):
            each, found.literal, found.padded = parsed(each), None, False
        # Tables give every message every key, and templates test for keys.
        given = {k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else {}
        literal = given
        if len(given) > 2 and any(_flag(given.get(key)) == off for key, off in _HIDING.items()):
            found.hidden.add(len(found.messages))
        if "role" not in given and isinstance(given.get("from"), str):
            said = given.pop("from")
            literal = {"role": _SHAREGPT.get(said, said)}
            if "value" in given:
                literal["content"] = given.pop("value")
            given = {k: v for k, v in given.items() if k not in _HIDING} | literal
        else:
            said = given.get("role")
        if not isinstance(said, str | int) or _SAYING.isdisjoint(given):
            raise DataError(f'message {at} needs a "role" and a "content"')
        if "content" not in literal and "tool_calls" not in literal:
            found.literal = None
        message = {"content": "", **given}
        if found.literal is not None:
            found.literal.append(message if literal is given else {"content": "", **literal})
        if roles:
            role = roles.get(str(said)) or roles.get(message["role"], message["role"])
            message = {**message, "role": role}
            if said == "function_call" != role:
                message = _calling(message)
        found.messages.append(message)


def _flag(value: Any) -> Any:
    """A table, or a tool that wrote the file, may have turned a boolean into text."""
    return _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value


def _calling(message: Message) -> Message:
    """ShareGPT gives a call, or a list of them, as a message of its own."""
    calls = parsed(message["content"])
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(each, dict) and "name" in each for each in calls):
        return message
    wrapped = [{"type": "function", "function": each} for each in calls]
    return {**message, "content": "", "tool_calls": wrapped}


def _prompt(sample: Mapping[str, Any], options: TokenizeOptions, padded: bool) -> Conversation:
    """Fields of messages come first, and the texts then make one turn of the user."""
    found, texts = Conversation(padded=padded), []
    for name in options.prompts:
        if not holds_messages(value := sample[name]):
            texts += [] if value is None else [name]
        elif value:
            _add(found, _unpaired([value] if isinstance(value, dict) else value), options.roles)
    if texts or not found.messages:
        text = joined_prompt(sample, texts or options.prompts)
        if text or not found.messages:
            _add(found, [{"role": "user", "content": text}], options.roles)
    return found


def _unpaired(value: Any) -> Any:
    """Alpaca's `history` is a list of [question, answer]."""
    if not all(isinstance(each, list | tuple) and len(each) == 2 for each in value):
        return value
    return [
        {"role": role, "content": text}
        for pair in value
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _put_before(found: Conversation, prompt: Conversation) -> None:
    """Many sets of preferences have the prompt in a column, and again in each side."""
    own, new = ([*map(_gist, side.messages)] for side in (found, prompt))
    lead, size = int(own[0][0] == "system" != new[0][0]), len(new)
    # A side that is a whole conversation may have just its last question as the prompt.
    is_whole = lead < len(own) and own[lead][0] == new[0][0]
    places = [lead, *range(len(own) - size - 1, lead, -1)] if is_whole else []
    first = next((at for at in places if own[at : at + size] == new), None)
    if first is None:
        first = lead
        sizes = range(1, min(size, len(own) - lead))
        shared = max((n for n in sizes if own[lead : lead + n] == new[-n:]), default=0)
        _insert(found, lead, prompt.messages[: size - shared])
    found.start = first + size
    found.hidden |= {first + at for at in prompt.hidden}


def _gist(message: Message) -> tuple[Any, Any]:
    content = message["content"]
    if isinstance(content, list) and all(
        isinstance(each, dict) and each.get("type") in TEXTS for each in content
    ):
        content = "".join(str(each.get("text") or "") for each in content) or content
    return message["role"], content.strip() if isinstance(content, str) else content


def _instruct(found: Conversation, text: str, role: str) -> None:
    first = found.messages[0]
    if first["role"] != role or not isinstance(first["content"], str):
        _insert(found, 0, [{"role": role, "content": text}])
        found.start += 1
    elif not _has_sentence(first["content"], text.strip()):
        found.messages[0] = {**first, "content": f"{text}\n\n{first['content']}".rstrip("\n")}


def _has_sentence(whole: str, part: str) -> bool:
    """Words inside another sentence do not say the same."""
    end = "" if part[-1:] in ".!?" else r"[ \t]*([.!?]|$)"
    return re.search(rf"(?m)(^|[.!?]) *{re.escape(part)}{end}", whole) is not None


def _insert(found: Conversation, place: int, messages: list[Message]) -> None:
    found.messages[place:place] = messages
    found.hidden = {at + len(messages) * (at >= place) for at in found.hidden}


def _kind(value: Any) -> str:
    return "null" if value is None else f"of type {type(value).__name__}"
