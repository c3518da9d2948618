"""Read masks that the batch does not hold, since `pack` or `keep` has left them out.

They are read from the samples, and cut as the references say. No stage in between sees them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from feedline.contract.stage import Stage
from feedline.contract.upstream import Node, read
from feedline.data import columns
from feedline.data.chunk import LENGTH, START, Chunk
from feedline.data.columns import Spans, Table
from feedline.data.fields import INTEGERS, TOKENS, Fields, find
from feedline.data.offsets import Ints, Mask
from feedline.data.per_token import flags, hidden
from feedline.data.values import sequences, sizes_of
from feedline.errors import DataError


class DropsPadding:
    """For a stage that may leave out a stored `attention_mask`."""

    def drops_padding(self) -> bool:
        """Whether a row that it has given may have had a 0 there. Else no mask is looked for."""
        raise NotImplementedError


def made_labels(
    stage: Stage, chunk: Chunk, table: Table, prefix: str, droppers: Sequence[DropsPadding]
) -> Spans:
    """Make labels of the ids in a table that `stage` gave, apart from any stored padding."""
    name, padding = f"{prefix}input_ids", f"{prefix}attention_mask"
    ids, mask = sequences(table[name], name), flags(table.get(padding))
    if padding not in table and any(each.drops_padding() for each in droppers):
        mask = lost_mask(stage, chunk, name, ids.lengths, chunk.extras.get("bad"), [padding])
    return hidden(ids.cast("int64") if ids.field.dtype in INTEGERS else ids, mask)


def fields_within_reach(stage: Stage) -> Iterator[Fields]:
    """Yield the fields of all the stages that `lost_mask` may read."""
    yield stage.stream.fields
    if _passes_on(stage) or any(field.clash for field in stage.stream.fields.values()):
        for each in stage.inputs:
            yield from fields_within_reach(each)


def lost_mask(
    stage: Stage, chunk: Chunk, ids: str, lengths: Ints, unread: Mask | None,
    names: Sequence[str], strict: bool = False, needed: bool = False,
) -> Spans | None:  # fmt: skip
    """Return the first there is of the named masks, for a stage's rows of these `lengths`.

    It is 1 for an end token, in `unread` references, and in samples that have no such mask. See
    `sample_masks` for `strict` and `needed`. Unless `strict`, a mask with no 0 gives None.
    """
    samples = chunk.lowered("samples")
    places = np.arange(len(samples)) if unread is None else (~unread).nonzero()[0]
    sound = samples if len(places) == len(samples) else samples.take(places)
    masks = sample_masks(stage, sound, names, ids, strict, needed)
    if not strict:
        # Most stored attention masks are all ones, and this finds that out in their narrow type.
        spans = sound.refs[:, START], sound.refs[:, LENGTH]
        values = (masks if chunk.packs is None else masks.crop(*spans)).flat()
        if np.count_nonzero(values) == len(values):
            return None
    masks = masks.cast("int64")
    if len(places) < len(samples):
        order = np.full(len(samples), len(places))
        order[places] = np.arange(len(places))
        masks = _joined([masks, _empty(1)], order)
    masks = masks.followed_by(Spans.made(TOKENS, 1, np.full(len(samples), 1 << 31)))
    if chunk.packs is None:
        return masks.crop(0, lengths)
    masks = masks.crop(chunk.refs[:, START], chunk.refs[:, LENGTH]).merged(chunk.packs)
    if (moved := masks.lengths != lengths).any() and not masks.crop(0, moved << 31).flat().all():
        raise DataError(
            f'a transform after pack changed the length of "{ids}", so "{names[-1]}" no longer '
            "shows which labels to hide. Move the transform before pack."
        )
    return masks


def sample_masks(
    stage: Stage, samples: Chunk, names: Sequence[str], ids: str,
    strict: bool = False, needed: bool = False,
) -> Spans:  # fmt: skip
    """Return each whole sample's mask, as integers. It is empty where it is not as long as the ids.

    That is an error if `strict`. If it is `needed`, so is an input with no such field.
    """
    fields = stage.stream.fields
    declared = next((name for name in names if name in fields), "")
    field = fields.get(declared)
    typed = field is not None and field.kind == "array"
    if not len(samples):
        return _empty(0)
    if (
        (field and field.clash)
        or (stage.inputs and stage.stream.level != "samples")
        or (_passes_on(stage) and not typed)
    ):
        if (stage.stream.level, stage.upstream.level) == ("rows", "samples"):
            ids = next(iter(stage.asks()), ids)
        parts, places = stage.upstream.split(samples)
        found = [sample_masks(each, part, names, ids, strict, needed) for each, part in parts]  # type: ignore[arg-type]
        return found[0] if places is None else _joined(found, places)
    table = {}
    if find(fields, declared) and find(fields, ids):
        table = read(stage, samples, [ids, declared] if typed else None)
    name = next((name for name in names if name in table), "")
    if not name or ids not in table:
        if needed:
            raise DataError(f'the sample has no field "{names[-1]}" to hide labels by')
        return _empty(len(samples))
    mask, lengths = flags(table[name]) or _empty(len(samples)), sizes_of(table[ids], ids)
    if strict:
        check_mask(name, mask, ids, lengths)
    if "float" in mask.field.dtype:
        mask = Spans.of(mask.flat() != 0, mask.lengths)
    same = mask.lengths == lengths
    return mask if same.all() else mask.crop(0, mask.lengths * same)


def check_mask(name: str, mask: Spans | None, other: str, lengths: Ints) -> None:
    """Refuse a mask that was asked for by name, unless it has a value for each token."""
    found = 0 * lengths if mask is None else mask.lengths
    if len(odd := (found != lengths).nonzero()[0]):
        raise DataError(
            f'the mask "{name}" must have one number for each of "{other}", but they have '
            f"{found[odd[0]]} and {lengths[odd[0]]} values"
        )


def _passes_on(stage: Stage) -> bool:
    """Whether the samples that a stage gives are those of its inputs, perhaps with fewer fields."""
    plain = type(stage).read is Node.read or stage.type_name == "collate"
    return bool(stage.inputs) and (plain or stage.stream.level != "samples")


def _empty(count: int) -> Spans:
    return Spans.made(TOKENS, 1, np.zeros(count, np.int64))


def _joined(parts: Sequence[Spans], places: Ints) -> Spans:
    joined = columns.concat([each.cast("int64") for each in parts])
    assert isinstance(joined, Spans)
    return joined.take(places)
