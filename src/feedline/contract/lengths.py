"""Warn where the length of a value is not that of the recording or image that it stands for."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from feedline.contract.bad_samples import where
from feedline.contract.neighbours import later
from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.data.columns import to_list
from feedline.data.fields import find, holds_ids
from feedline.errors import DataError

_LOOKED_AT = 8
_HELP = (
    "use a field that holds the size, such as duration; or decode first, with a cache stage "
    "after that"
)


def check_path(stage: Stage, name: str, *option: str) -> None:
    """Call this in `describe`, for a field whose length the stage goes by."""
    field = find(stage.inputs[0].stream.fields, name)
    if field and field.kind == "text" and (decoder := _decoder(stage, name)):
        message = f'counts the characters of "{name}", a path that "{decoder}" decodes only later'
        stage.warn("not-a-length", message, _HELP, *option)


def check_values(stage: Stage, chunk: Chunk, name: str, *option: str) -> None:
    """Call this once with samples, since only they tell what a field with no type holds."""
    field = find(stage.inputs[0].stream.fields, name)
    if not field or field.kind not in ("object", "unknown") or holds_ids(name):
        return
    for at in range(min(len(chunk), _LOOKED_AT) if chunk.bounds is None else 0):
        sample, value = chunk[at : at + 1], None
        with suppress(DataError):
            value = to_list(stage.upstream.read(sample, [name])[name])[0]
        if isinstance(value, Mapping):
            what = f'the keys of "{name}" ({", ".join(map(str, list(value)[:4]))})'
        elif isinstance(value, str) and (decoder := _decoder(stage, name)):
            what = f'the characters of "{name}", a path that "{decoder}" decodes only later,'
        elif value is None:
            continue
        else:
            return
        stage.warn("not-a-length", f"counts {what} in {where(stage, sample)}", _HELP, *option)
        return


def _decoder(stage: Stage, name: str) -> str | None:
    for each in later(stage):
        if each.type_name == "rename":
            name = each.config.fields.get(name, name)
        elif each.type_name == "decode":
            fields = each.config.field
            if name in ([fields] if isinstance(fields, str) else fields):
                return each.name
    return None
