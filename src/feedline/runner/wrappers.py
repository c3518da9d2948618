"""Refuse to run inside a wrapper that would repeat or split a loader's batches."""

from __future__ import annotations

import sys
import traceback

DIRECTLY = (
    "Iterate it directly: it has split its batches among ranks, and fetches on threads of its own. "
    "For Lightning and the Hugging Face Trainer, see feedline.integrations."
)


def refuse_wrappers(world_size: int) -> None:
    data = sys.modules.get("torch.utils.data")
    # Even one worker would start from its parent's position again in every epoch.
    if data and data.get_worker_info():
        raise RuntimeError(
            "a Feedline loader cannot run in a DataLoader's workers, whose copies of it would "
            f"repeat its batches. {DIRECTLY}"
        )
    if world_size > 1 and "accelerate.data_loader" in sys.modules:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "accelerate.data_loader" in callers:
            raise RuntimeError(
                "a Feedline loader cannot run in a DataLoader that Accelerate has prepared, which "
                f"would split the data a second time and never train on the rest. {DIRECTLY}"
            )
