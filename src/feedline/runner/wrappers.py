"""Refuse to run inside a wrapper that would repeat or split a loader's batches, and warn."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Container
from itertools import takewhile

from feedline.errors import FeedlineWarning

DIRECTLY = (
    "Iterate it directly: it has split its batches among ranks, and fetches on threads of its own. "
    "For Lightning and the Hugging Face Trainer, see feedline.integrations."
)
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def refuse_wrappers(world_size: int, ignored: Container[str]) -> None:
    data = sys.modules.get("torch.utils.data")
    # Even one worker would start from its parent's position again in every epoch.
    if data and data.get_worker_info():
        raise RuntimeError(
            "a Feedline loader cannot run in a DataLoader's workers, whose copies of it would "
            f"repeat its batches. {DIRECTLY}"
        )
    if not sys.modules.keys() & {"accelerate.data_loader", *_LIGHTNING}:
        return
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    if world_size > 1 and "accelerate.data_loader" in callers:
        raise RuntimeError(
            "a Feedline loader cannot run in a DataLoader that Accelerate has prepared, which "
            f"would split the data a second time and never train on the rest. {DIRECTLY}"
        )
    for package in _LIGHTNING:
        fetched = {f"{package}.loops.fit_loop", f"{package}.loops.fetchers"} <= callers
        others = {f"{package}.loops.evaluation_loop", "feedline.integrations.lightning"}
        if fetched and not callers & others:
            tell(
                "bare-loader",
                "Lightning trains on a bare loader, so it cuts each epoch to the length of the "
                "first, and its checkpoints may count batches that it has only fetched",
                "Use feedline.integrations.lightning.DataModule.",
                ignored,
            )


def tell(code: str, message: str, help: str, ignored: Container[str]) -> None:
    """Warn of how a loader is used, which no line of the spec is to blame for."""
    if code not in ignored:
        warn(f"warning[{code}] {message}\n  help: {help}")


def warn(found: object) -> None:
    """Warn at the line of the user's code that called Feedline."""
    frames = traceback.walk_stack(sys._getframe())
    callers = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    inside = sum(1 for _ in takewhile(lambda name: name.startswith("feedline."), callers))
    warnings.warn(str(found), FeedlineWarning, stacklevel=inside + 1)
