"""Which part of a recording or video a sample means: its offset, duration and channel."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.contract import Source, Stage
from feedline.contract.blocks import BlockSource
from feedline.data.columns import Table, to_list
from feedline.data.fields import ANY
from feedline.errors import DataError
from feedline.formats.media.segment import Segment
from feedline.stages.sources._tables import TableSource

if TYPE_CHECKING:
    from feedline.formats.media.audio import Wanted


def segment_fields(stage: Stage) -> list[str] | None:
    """Name the fields that say it, or None where only the samples can tell."""
    config, known = stage.config, stage.inputs[0].stream.fields
    if ANY in known and not (config.offset and config.duration):
        return None
    offset = config.offset or ("offset" if "offset" in known else None)
    duration = config.duration or ("duration" if offset and "duration" in known else None)
    channel = "channel" in known and any(map(_has_channels, _sources(stage)))
    return [name for name in (offset, duration, "channel" * channel) if name]


def segments(stage: Stage, table: Table, count: int) -> list[Segment]:
    config = stage.config
    for name in filter(None, (config.offset, config.duration)):
        if name not in table:
            raise DataError(f'the sample has no field "{name}"')
    offsets = _numbers(table, config.offset or "offset", count)
    durations = _numbers(table, config.duration or "duration", count)
    return [
        Segment(offset, duration if config.duration or offset is not None else None)
        for offset, duration in zip(offsets, durations, strict=True)
    ]


def sounds_wanted(stage: Stage, table: Table, sources: list[Source]) -> list[Wanted]:
    """Return what is wanted of each row, given the rows' sources."""
    from feedline.formats.media.audio import Wanted

    config, found, count = stage.config, [], len(sources)
    columns = segments(stage, table, count), _numbers(table, "channel", count)
    for source, part, channel in zip(sources, *columns, strict=True):
        chosen = isinstance(channel, int) and channel >= 0 and _has_channels(source)
        channel = channel if chosen else None
        found.append(Wanted(part.offset, part.duration, channel, config.mono, config.sample_rate))
    return found


def warn_of_lost_fields(stage: Stage) -> None:
    """Tell when a source lists segments, but what cuts them does not reach the stage."""
    chosen, known = stage.config.model_fields_set, stage.inputs[0].stream.fields
    for source in () if ANY in known else _sources(stage):
        has = _stored_names(source)
        cut = "offset" in has and "offset" not in chosen
        needed = ["offset", "duration"] * cut + ["channel"] * _has_channels(source)
        if lost := [n for n in needed if n in has and n not in known and n not in chosen]:
            message = (
                f'gives more than the segments of "{source.name}", since its input lacks their '
                + " and ".join(f'"{name}"' for name in lost)
            )
            help = f"add {', '.join(lost)} to the source's fields"
            whole = "; or set offset: null, if whole files are meant" * ("offset" in lost)
            stage.warn("uncut-segments", message, help + whole)


def plain_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _numbers(table: Table, name: str, count: int) -> list[Any]:
    return list(map(plain_number, to_list(table[name]))) if name in table else [None] * count


def _stored_names(source: Source) -> Collection[str]:
    if isinstance(source, BlockSource) and source.stream.streamed:
        return source.first_names
    return source.all_names() if isinstance(source, TableSource) else source.fields.keys()


def _sources(stage: Stage) -> list[Source]:
    return [stage.context.sources[each] for each in stage.source_ids]


def _has_channels(source: Source) -> bool:
    """Elsewhere, a field of that name may be anything, such as who published a video."""
    field = source.fields.get("channel")
    return source.type_name == "kaldi" and field is not None and field.is_number
