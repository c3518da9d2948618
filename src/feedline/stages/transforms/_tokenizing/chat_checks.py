"""Find what a template would get wrong, or leave out, without a word."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from feedline.stages.transforms._tokenizing.findings import Finding, doubled, left_out
from feedline.stages.transforms._tokenizing.messages import REASONING, Message
from feedline.stages.transforms._tokenizing.options import TokenizeOptions
from feedline.stages.transforms._tokenizing.spelling import PROBE, Spelling
from feedline.stages.transforms._tokenizing.template import Template

_STANDARD = ("system", "developer", "user", "assistant", "tool")
_LIKELY = {
    **{role: role for role in _STANDARD},
    **dict.fromkeys(["human", "prompter", "customer"], "user"),
    **dict.fromkeys(["gpt", "bot", "model", "ai", "chatbot", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
}
_WRITTEN = ("tool_calls", *REASONING)
_MOST_SHAPES = 4096


class ChatChecks:
    """A template is asked once about each shape of message, so the checks cost next to nothing."""

    def __init__(
        self,
        template: Template,
        spelling: Spelling,
        options: TokenizeOptions,
        variables: Collection[str],
        specials: Collection[str],
    ) -> None:
        self._template, self._spelling = template, spelling
        self._roles = {*_STANDARD, *options.roles.values()}
        self._specials = tuple(specials)
        self._firsts, self._lasts = ({each[at] for each in specials} for at in (0, -1))
        self._shapes: dict[tuple[Any, ...], list[Finding]] = {}
        self._always: list[Finding] = []
        if lacking := ({"bos_token", "eos_token"} & template.variables) - set(variables):
            name = max(lacking)
            what = f"the template uses {name}, but the tokenizer's files do not name that token"
            help = f'set template_args: {{{name}: "THE TOKEN"}}, or "" for none'
            self._always.append(Finding("missing-token", what, help, "tokenizer"))
        if unused := options.template_args.keys() - template.variables:
            what = f'the template has no variable "{min(unused)}"'
            help = "correct its spelling in template_args, or remove it"
            self._always.append(Finding("unused-option", what, help, "template_args"))

    def of(self, messages: list[Message], tools: Any, text: str) -> list[Finding]:
        found, before, last = list(self._always), None, len(messages) - 1
        if tools and not self._spelling.schemas:
            found.append(left_out("the tools"))
        for at, message in enumerate(messages):
            role, content = message["role"], message["content"]
            more = len(message) > 2 and [key for key in _WRITTEN if message.get(key)]
            shape = before, role, at == last, not content, type(content), not tools, *(more or ())
            if (known := self._shapes.get(shape)) is None:
                known = [*self._role(role), *self._lost(messages, tools, at)]
                if len(self._shapes) < _MOST_SHAPES:
                    self._shapes[shape] = known
            found += known
            if type(content) is str and (
                content[:1] in self._firsts or content[-1:] in self._lasts
            ):
                found += self._doubled(content, text)
            if message.get("weight", 1) not in (0, 1):
                what = f"a message has the weight {message['weight']!r}, which is taken as 1"
                found.append(Finding("unused-weight", what, "give it the weight 0 or 1"))
            before = role
        return found

    def _role(self, role: str) -> list[Finding]:
        likely, template = _LIKELY.get(str(role).strip().lower()), self._template
        # Only generation blocks give labels to a role of the template's own.
        if role in self._roles or (
            role in template.words and (template.marks or likely != "assistant")
        ):
            return []
        what = f'the role "{role}" is not a standard one, so its turns have no labels, or vanish'
        mapped = f"{role}: {likely or 'assistant'}"
        if role in ("function_call", "observation"):
            mapped = "function_call: assistant, observation: tool"
        help = f"set roles: {{{mapped}}}, or map it to itself to keep it"
        return [Finding("unknown-role", what, help)]

    def _lost(self, messages: list[Message], tools: Any, at: int) -> list[Finding]:
        def dropped(change: Message) -> bool:
            changed = [*messages[:at], message | change, *messages[at + 1 :]]
            return PROBE not in (self._template.attempt(changed, tools) or PROBE)

        message, found = messages[at], []
        role, content = message["role"], message["content"]
        probe = [{"type": "text", "text": PROBE}] if isinstance(content, list) else PROBE
        if content and not isinstance(content, dict) and dropped({"content": probe}):
            beside = ", beside its tool calls" if message.get("tool_calls") else ""
            help = "" if beside else "or map the role onto one that it writes, with roles"
            found.append(left_out(f'the content of message {at} (role "{role}"){beside}', help))
        if message.get("tool_calls") and not self._spelling.calls:
            found.append(left_out(f"the tool calls of message {at}"))
        thoughts = {key: PROBE for key in REASONING if message.get(key)}
        # Many templates drop the reasoning of earlier turns on purpose.
        known = not self._template.words.isdisjoint(REASONING)
        if thoughts and (at == len(messages) - 1 or not known) and dropped(thoughts):
            found.append(left_out(f'"{min(thoughts)}" of message {at}'))
        return found

    def _doubled(self, content: str, text: str) -> list[Finding]:
        if not (content.startswith(self._specials) or content.endswith(self._specials)):
            return []
        return [
            doubled(token, "a message", "the template", "remove it from the data")
            for token in self._specials
            if (content.startswith(token) and token + content in text)
            or (content.endswith(token) and content + token in text)
        ]
