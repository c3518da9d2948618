"""Render a conversation with a chat template, and find what has labels in the text."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from feedline.errors import DataError
from feedline.stages.transforms._tokenizing.chat_checks import ChatChecks
from feedline.stages.transforms._tokenizing.findings import Finding
from feedline.stages.transforms._tokenizing.messages import Conversation, Message
from feedline.stages.transforms._tokenizing.options import TokenizeOptions
from feedline.stages.transforms._tokenizing.spelling import Spelling
from feedline.stages.transforms._tokenizing.template import MARK, Template

Span = tuple[int, int]

# It starts and ends as no text does, and is not taken for the mark of a block.
_OTHER = "\ue000\ue001"


@dataclass
class Rendered:
    text: str
    spans: list[Span]
    """The characters that have labels or, with `train_on: all`, those that have none."""
    findings: list[Finding]
    corrected: bool
    """Whether version 0.1 gave another text, or none."""


class Chat:
    def __init__(
        self,
        source: str,
        options: TokenizeOptions,
        tokens: Mapping[str, str | None],
        guessed: Mapping[str, str],
        specials: Collection[str],
    ) -> None:
        named = {name: token for name, token in {**guessed, **tokens}.items() if token is not None}
        self._template = Template(source, {**named, **options.template_args})
        self._guessed = not self._template.variables.isdisjoint(guessed)
        self._train_on = options.train_on
        self._speakers = {"assistant", options.roles.get("assistant", "assistant")}
        self.spelling = Spelling(self._template)
        known = {*tokens, *guessed, *options.template_args}
        self._checks = ChatChecks(self._template, self.spelling, options, known, specials)
        ends = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        self._ending = re.compile(rf"(\s*({ends}))?" if ends else "")

    def render(self, given: Conversation, compare: bool) -> Rendered:
        """With `compare`, also find out whether the text is a corrected one."""
        found: list[Finding] = []
        messages = [self.spelling.message(each, given.padded, found) for each in given.messages]
        tools = self.spelling.tools(given.tools)
        text, blocks = _unmarked(self._template.marked(messages, tools))
        found += self._checks.of(messages, tools, text)
        said = [at for at, message in enumerate(messages) if message["role"] in self._speakers]
        learnt = [
            at
            for at in (said[-1:] if self._train_on == "last" else said)
            if at >= given.start and at not in given.hidden
        ]
        if self._train_on == "all":
            spans = [self._turn(messages, tools, at, text) for at in given.hidden]
        elif self._template.marks:
            others = {*said, *given.hidden}.difference(learnt)
            hidden = [self._turn(messages, tools, at, text) for at in others]
            spans = [(a, b) for a, b in blocks if not any(a < d and c < b for c, d in hidden)]
        else:
            spans = [self._turn(messages, tools, at, text) for at in learnt]
        literal = given.literal
        corrected = compare and (
            self._guessed
            or literal is None
            or (literal != messages and self._template.attempt(literal) != text)
        )
        return Rendered(text, spans, found, corrected)

    def _turn(self, messages: list[Message], tools: Any, at: int, text: str) -> Span:
        render, role = self._template.text, messages[at]["role"]
        through = ""
        with suppress(DataError):
            before = render(messages[:at], tools, prompt=role in self._speakers)
            through = text if at == len(messages) - 1 else render(messages[: at + 1], tools)
            if at and text.startswith(through) and through.startswith(before):
                return len(before), len(through)
        # The template writes a turn differently once others follow, so see what its content moves.
        other = render(
            [*messages[:at], {"role": role, "content": _OTHER}, *messages[at + 1 :]], tools
        )
        start = _shared(text, other)
        end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
        ending = self._ending.match(text, end)
        end = ending.end() if ending else end
        # Some templates write a tool's result as part of the call, though the model never says it.
        if "tool_calls" in messages[at] and start < len(through) < end and text.startswith(through):
            return start, len(through)
        return start, end


def _unmarked(text: str) -> tuple[str, list[Span]]:
    parts, spans, end = text.split(MARK), [], 0
    for at, part in enumerate(parts):
        end += len(part)
        if at % 2:
            spans.append((end - len(part), end))
    return "".join(parts), spans


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are not paths)
