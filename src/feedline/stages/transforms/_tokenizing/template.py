"""Run a chat template in Jinja's sandbox, as `transformers` does."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from feedline.errors import DataError

# No text can hold the mark, since it is new in each process. It never reaches the tokenizer.
MARK = f"\ue000{os.urandom(12).hex()}\ue001"
# Today's date would make the tokens differ from run to run.
_DATE = datetime(2025, 1, 1)


class _Generation(Extension):
    """The tag with which some templates mark what the assistant says."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return f"{MARK}{caller()}{MARK}"


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        known = {"raise_exception": _refuse, "strftime_now": _DATE.strftime, "documents": None}
        try:
            tree = sandbox.parse(source)
            names = [each for each in tree.find_all(nodes.Name) if each.ctx == "load"]
            self.variables = {each.name for each in names}
            self.words = {each.attr for each in tree.find_all(nodes.Getattr)} | {
                each.value for each in tree.find_all(nodes.Const) if isinstance(each.value, str)
            }
            """The keys and roles that it spells out."""
            self._compiled = sandbox.from_string(tree, {**known, **variables})
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"line {error.lineno} of the chat template: {error}") from None
        self.marks = bool(re.search(r"\{%[-+]?\s*generation\b", source))

    def marked(self, messages: Sequence[Any], tools: Any = None, prompt: bool = False) -> str:
        """Return the text, with `MARK` at both ends of each generation block."""
        try:
            return self._compiled.render(
                messages=messages, tools=tools, add_generation_prompt=prompt
            )
        except Exception as error:
            raise DataError(f"the chat template failed: {error}") from error

    def text(self, messages: Sequence[Any], tools: Any = None, prompt: bool = False) -> str:
        text = self.marked(messages, tools, prompt)
        return text.replace(MARK, "") if self.marks else text

    def attempt(self, messages: Sequence[Any], tools: Any = None) -> str | None:
        """Return the text of a made-up conversation, or None if the template refuses it."""
        try:
            return self.text(messages, tools)
        except DataError:
            return None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    known = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **known)
