"""Fit a loader's batches to the model that the Hugging Face Trainer calls with them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from feedline.batching.branches import branches
from feedline.runner.loader import Loader
from feedline.runner.wrappers import tell

_COPY = "Write labels: copy in the spec."


@contextmanager
def without_filler_flag(model: Any) -> Iterator[None]:
    """Keep `is_filler` from a `forward` that cannot take it. A `compute_loss` still sees it."""

    def strip(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {key: value for key, value in kwargs.items() if key != "is_filler"}

    if _takes(_inner(model), "is_filler"):
        yield
    else:
        with model.register_forward_pre_hook(strip, with_kwargs=True):
            yield


def needs_shift_labels(trainer: Any, loader: Loader) -> bool:
    """Return whether the model must be told that the loader has shifted the labels already."""
    layouts = [each.layout for each in branches(loader._graph.output)]
    if trainer.args.n_gpu > 1 and any(each.boundaries == "flat" for each in layouts):
        raise ValueError(
            "with several GPUs in one process, DataParallel would cut a flat batch's boundaries "
            "apart from its tokens. Start one process for each GPU, with torchrun."
        )
    shifted = {each.labels == "shift" for each in layouts}
    if True not in shifted:
        return False
    model = _inner(trainer.model)
    name, listed = type(model).__name__, set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    twice = "the spec has labels: shift, and {} would shift them a second time. " + _COPY
    if trainer.label_smoother is not None and not trainer.compute_loss_func and name in listed:
        raise ValueError(twice.format("label_smoothing_factor"))
    own_loss = (
        trainer.compute_loss_func
        or type(trainer).compute_loss is not transformers.Trainer.compute_loss
    )
    if not _has_causal_loss(model):
        if not own_loss and (name in listed or name.endswith(("CausalLM", "LMHeadModel"))):
            message = f"the spec has labels: shift, and {name} works out its loss in its own way"
            help = f"Most models shift labels themselves. If so: {_COPY}"
            tell("shifted-labels", message, help, loader._graph.blueprint.ignored)
        return False
    fits = shifted == {True} and _takes(model, "shift_labels")
    if not (fits or own_loss):
        raise ValueError(twice.format(name))
    return fits


def with_shift_labels(batch: Any) -> Any:
    """Transformers' causal loss, its count of tokens and context parallelism all read this key."""
    if "labels" not in batch:
        return batch
    # A copy, since context parallelism cuts each of the two in place.
    return {"shift_labels": batch["labels"].clone(), **batch}


def _inner(model: Any) -> Any:
    """Look through torch.compile and PEFT, which pass on whatever they are given."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _takes(model: Any, key: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return key in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _has_causal_loss(model: Any) -> bool:
    if not isinstance(model, transformers.PreTrainedModel) or model.config.is_encoder_decoder:
        return False
    # Every model has a `loss_function`, but some never call it, and do not shift.
    forwards = [vars(each)["forward"] for each in type(model).__mro__ if "forward" in vars(each)]
    called = any("loss_function" in inspect.unwrap(each).__code__.co_names for each in forwards)
    return called and model.loss_function is ForCausalLMLoss
