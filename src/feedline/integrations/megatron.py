"""Feed Megatron-LM's training loop, under `--dataloader-type external`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from feedline.runner import loader as loaders
from feedline.runner.jump import state_after
from feedline.runner.loader import Loader
from feedline.spec.read import SpecLike

__all__ = ["batches", "load"]


def load(spec: SpecLike, overrides: Sequence[str] = (), *, output: str | None = None) -> Loader:
    """Call `feedline.load` with the data-parallel rank of Megatron's parallel state."""
    if (ranks := _data_parallel()) is None:
        raise RuntimeError(
            "Megatron's parallel state is not initialised, so the data-parallel rank is unknown. "
            "Call this in the data set provider, or use feedline.load with rank and world_size."
        )
    return loaders.load(spec, overrides, output=output, rank=ranks[0], world_size=ranks[1])


def batches(
    loader: Loader,
    *,
    consumed_samples: int | None = None,
    eod: int | None = None,
    pad: int | None = None,
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
    eod_mask_loss: bool = False,
    create_attention_mask: bool = True,
) -> Iterator[dict[str, torch.Tensor]]:
    """Return one epoch of a loader of packed rows as the micro-batches of Megatron's GPT data set.

    Each has `tokens`, `labels`, `loss_mask`, `position_ids` and perhaps `attention_mask`. `eod` and
    `pad` are the tokenizer's ids, and the switches are Megatron's own. `consumed_samples` starts
    after that many rows of all ranks; without it the loader goes on from where it is. Nothing is
    read ahead here, so `loader.state_dict()` is always the position after the last batch given.
    """
    if eod is None and (reset_position_ids or reset_attention_mask or eod_mask_loss):
        raise ValueError("resetting or masking at the ends of documents needs eod, their token id")
    if (ranks := _data_parallel()) not in (None, (loader.rank, loader.world_size)):
        raise ValueError(
            f"the loader is rank {loader.rank} of {loader.world_size}, but Megatron's "
            f"data-parallel rank and size are {ranks}. Make it with {__name__}.load."
        )
    layouts = [branch.layout for branch in loader._graph.branches]
    if loader._graph.output.stream.level != "batches" or any(
        not each.overlap or each.labels or each.boundaries or each.function for each in layouts
    ):
        raise ValueError(
            "Megatron takes batches of rows that have one token more than --seq-length. Use a "
            "source with gpt, or pack with overlap: 1, then batch. Leave out labels and boundaries."
        )
    if consumed_samples is not None:
        loader.load_state_dict(state_after(loader._graph, consumed_samples))

    def converted(batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        ids = batch["input_ids"].long()
        tokens, labels = ids[:, :-1].clone(), ids[:, 1:].clone()
        places = torch.arange(tokens.shape[1], device=ids.device)
        # For each token, where its document starts in the row.
        firsts = torch.zeros_like(tokens)
        if reset_position_ids or reset_attention_mask:
            firsts[:, 1:] = ((tokens[:, :-1] == eod) * places[1:]).cummax(1).values
        loss_mask = torch.ones_like(tokens, dtype=torch.float32)
        if eod_mask_loss:
            loss_mask.masked_fill_(tokens == eod, 0)
        if "is_filler" in batch:
            loss_mask.masked_fill_(batch["is_filler"][:, None], 0)
        if pad is not None and pad != eod:
            loss_mask.masked_fill_(labels == pad, 0)
            for each in tokens, labels:
                each.masked_fill_(each == pad, 0)
        found = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask}
        found["position_ids"] = places - firsts * reset_position_ids
        if create_attention_mask:
            # True hides a key from a query.
            earlier = places < (firsts * reset_attention_mask)[:, None, :, None]
            found["attention_mask"] = earlier.logical_or_(places > places[:, None])
        return found

    return map(converted, loader)


def _data_parallel() -> tuple[int, int] | None:
    """Ranks that differ only in tensor, pipeline or context parallelism get the same batches."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.is_initialized():
        return None
    return state.get_data_parallel_rank(), state.get_data_parallel_world_size()
