"""Feed PyTorch training from one YAML file."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from feedline.errors import DataError, FeedlineError, FeedlineWarning, SpecError, StateError

if TYPE_CHECKING:
    from feedline.core.chunk import Chunk
    from feedline.core.plan import Step
    from feedline.core.registry import register
    from feedline.core.stage import Stage
    from feedline.runner.loader import Loader, load
    from feedline.stages.mixers._base import Mixer
    from feedline.stages.permuters._windowed import Windowed
    from feedline.stages.sources._base import Source
    from feedline.stages.transforms._base import Transform

__all__ = [
    "Chunk",
    "DataError",
    "FeedlineError",
    "FeedlineWarning",
    "Loader",
    "Mixer",
    "Source",
    "SpecError",
    "Stage",
    "StateError",
    "Step",
    "Transform",
    "Windowed",
    "load",
    "register",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "Chunk": "core.chunk",
    "Loader": "runner.loader",
    "Mixer": "stages.mixers._base",
    "Source": "stages.sources._base",
    "Stage": "core.stage",
    "Step": "core.plan",
    "Transform": "stages.transforms._base",
    "Windowed": "stages.permuters._windowed",
    "load": "runner.loader",
    "register": "core.registry",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("feedline")
    if name not in _HOMES:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"feedline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
