from __future__ import annotations

import pydantic

from feedline.core.registry import register
from feedline.core.stage import InputConfig, Stage


@register("to_device")
class ToDevice(Stage):
    """Deliver batches on a device."""

    class Config(InputConfig):
        device: str = pydantic.Field("auto", description="auto, cpu, cuda or cuda:N.")

    kind = "loader"
    planned = False
