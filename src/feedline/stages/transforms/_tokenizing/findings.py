"""What `tokenize` warns of, and the fields that it would leave out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from feedline.errors import DataError
from feedline.stages.transforms._tokenizing.messages import Conversation, parsed, read_tools
from feedline.stages.transforms._tokenizing.options import TokenizeOptions

_OPTIONS = {
    **dict.fromkeys(["history", "prompt", "instruction", "input"], "prompt"),
    **dict.fromkeys(["system", "system_prompt"], "system"),
    **dict.fromkeys(["tools", "functions"], "tools"),
}
_ANSWERS = ("chosen", "rejected", "completion", "response", "output")


class Finding(NamedTuple):
    code: str
    what: str
    help: str
    option: str | None = None


def left_out(what: str, otherwise: str = "") -> Finding:
    help = f"give a template that writes it in chat_template, {otherwise or 'or change the data'}"
    return Finding("unwritten-content", f"the chat template leaves out {what}", help)


def doubled(token: str, holder: str, adder: str, help: str) -> Finding:
    what = f"{token} comes twice in a row, since {holder} has it and {adder} adds it"
    return Finding("double-token", what, help)


def suspects(options: TokenizeOptions, field: str, chat: bool) -> list[str]:
    """Name the fields that would most likely belong in the tokens, were they in the sample."""
    names = [name for name, option in _OPTIONS.items() if not getattr(options, option)]
    if "instruction" in options.prompts:
        names = ["history", "input", *names]
    elif not (chat or options.prompt or field in _ANSWERS):
        return []
    return [name for name in names if name != field and name not in options.beside]


def worth_reading(names: Collection[str], conversations: list[Conversation]) -> list[str]:
    """Pass over the fields of a prompt where every conversation has a question of its own."""
    asked = conversations and all(not each.start and _asks(each) for each in conversations)
    return [name for name in names if not (asked and _OPTIONS[name] == "prompt")]


def unused(
    others: Mapping[str, Any],
    conversation: Conversation | None,
    text: str,
    options: TokenizeOptions,
    writes_tools: bool,
) -> list[Finding]:
    """Look for the values of a sample's `suspects` in its text."""
    lost: dict[str, list[str]] = {}
    for name, value in others.items():
        option = _OPTIONS[name]
        if not isinstance(value, str | list) or not value:
            continue
        if option == "tools":
            missed = writes_tools and not all(each in text for each in _tool_names(value))
        elif option == "prompt" and conversation and not options.prompt:
            missed = not _asks(conversation)
        else:
            missed = value.strip() not in text if isinstance(value, str) else _are_turns(value)
        if missed:
            lost.setdefault(option, []).append(name)
    if not lost:
        return []
    names = ", ".join(f'"{name}"' for each in lost.values() for name in each)
    if "prompt" in lost:
        given = [*options.prompts, *lost["prompt"]]
        if "instruction" in given and "input" in others:
            given.append("input")
        order = {"history": -1, "input": 1}
        lost["prompt"] = sorted(dict.fromkeys(given), key=lambda name: order.get(name, 0))
    wanted = [
        f"{option}: [{', '.join(each)}]"
        if option == "prompt" and each[1:]
        else f"{option}: {each[0]}"
        for option, each in lost.items()
    ]
    help = f"set {' and '.join(wanted)}. If that is not wanted, leave it out of the source's fields"
    return [Finding("unused-field", f"the tokens leave out {names}", help)]


def _asks(conversation: Conversation) -> bool:
    first = next((each for each in conversation.messages if each["role"] != "system"), None)
    return first is not None and first["role"] != "assistant"


def _are_turns(value: list[Any]) -> bool:
    return isinstance(value[0], dict | list)


def _tool_names(value: Any) -> list[str]:
    try:
        tools = [each.get("function") or each for each in read_tools(value, "", False) or ()]
    except DataError:
        return []
    return [str(each.get("name")) for each in map(parsed, tools) if isinstance(each, dict)]
