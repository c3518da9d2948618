"""Print values from a spec, without their secrets, as text that stays text."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import yaml

from feedline.builder import Blueprint
from feedline.spec.model import Spec
from feedline.spec.source import STORAGE_OPTIONS, mask
from feedline.spec.tree import typed

HIDDEN = "***"


def without_secrets(blueprint: Blueprint) -> dict[str, Any]:
    """Return a spec less storage options, values with a secret's name, and URLs' secrets."""
    secrets: set[str] = set()

    def hide(value: Any, keys: tuple[str, ...]) -> Any:
        text = str(value)
        named = isinstance(value, str) and mask(f"{keys[-1]}: x") != f"{keys[-1]}: x"
        if named or any(map(STORAGE_OPTIONS.fullmatch, keys)):
            secrets.add(text)
            return HIDDEN
        if not isinstance(value, str):
            return value
        if (shown := mask(text)) != text:
            secrets.update(text[slice(*run.span())] for run in re.finditer(r"\*+", shown))
        return blueprint.hidden(re.sub(r"\*{3,}", HIDDEN, shown))

    def hide_source(value: Any, keys: tuple[str, ...]) -> Any:
        """A secret also stands where it was written, for the stages to refer to."""
        text, free = str(value), keys[0] == "vars" or keys[0] not in Spec.model_fields
        return HIDDEN if free and (text in secrets or (len(text) > 3 and text in joined)) else value

    shown = _leaves(blueprint.document.data, (), hide)
    joined = "\0".join(secrets)
    return dict(_leaves(shown, (), hide_source))


def escaped(text: str) -> str:
    """Escape what only looks like an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def literal(data: dict[str, Any]) -> dict[str, Any]:
    """Escape all text in a spec that is fully resolved."""
    return dict(_leaves(data, (), lambda each, _: escaped(each) if isinstance(each, str) else each))


def _leaves(
    value: Any, keys: tuple[str, ...], change: Callable[[Any, tuple[str, ...]], Any]
) -> Any:
    if isinstance(value, dict):
        return {key: _leaves(each, (*keys, key), change) for key, each in value.items()}
    if isinstance(value, list):
        return [_leaves(each, keys, change) for each in value]
    return change(value, keys)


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
