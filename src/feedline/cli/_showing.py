"""Print values from a spec, without their secrets, as text that stays text."""

from __future__ import annotations

import re
from typing import Any

import yaml

from feedline.spec.source import STORAGE_OPTIONS, mask
from feedline.spec.tree import typed

HIDDEN = "***"


def printable(text: str) -> str:
    """Escape what would start a new line or command a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", _escaped, text)


def _escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def without_secrets(data: dict[str, Any]) -> dict[str, Any]:
    """Hide storage options, values with a secret's name, URL secrets, and the `vars` in them."""
    secrets: set[str] = set()

    def hide(value: Any, key: str, hidden: bool) -> Any:
        hidden = hidden or STORAGE_OPTIONS.fullmatch(key) is not None
        if isinstance(value, dict):
            return {name: hide(each, name, hidden) for name, each in value.items()}
        if isinstance(value, list):
            return [hide(each, key, hidden) for each in value]
        text = str(value)
        if hidden or (isinstance(value, str) and mask(f"{key}: x") != f"{key}: x"):
            secrets.add(text)
            return HIDDEN
        if (shown := mask(text)) == text:
            return value
        secrets.update(text[slice(*run.span())] for run in re.finditer(r"\*+", shown))
        return re.sub(r"\*{3,}", HIDDEN, shown)

    def scrub(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: scrub(each) for name, each in value.items()}
        if isinstance(value, list):
            return [scrub(each) for each in value]
        text = str(value)
        return HIDDEN if text in secrets or (len(text) > 3 and text in joined) else value

    shown: dict[str, Any] = hide(data, "", False)
    joined = "\0".join(secrets)
    # A secret may also stand where it was written, for the stages to refer to.
    return {key: scrub(value) if key not in _OWN else value for key, value in shown.items()}


_OWN = ("stages", "seed", "version", "output", "runner", "expect", "plugins", "root")


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # PyYAML's own rule leaves 3e-4 bare, which a spec reads as a number.
        style = "'" if typed(data) != data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_multi_representer(object, lambda dumper, data: dumper.represent_str(str(data)))


def as_yaml(value: Any, *, inline: bool = False) -> str:
    """Write a value so that a spec reads it back the same."""
    text = yaml.dump(
        [value] if inline else value,
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=inline,
        width=2**30,
    )
    return text.strip()[1:-1] if inline else text
