"""Feed PyTorch training from one YAML file."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from feedline.errors import DataError, FeedlineError, FeedlineWarning, SpecError, StateError
from feedline.util.garbage import uncollected

if TYPE_CHECKING:
    from feedline.contract.file_source import FileSource
    from feedline.contract.mixer import Mixer
    from feedline.contract.registry import register
    from feedline.contract.source import Source
    from feedline.contract.stage import Stage
    from feedline.contract.transform import Transform
    from feedline.contract.windowed import Windowed
    from feedline.contract.writer import Writer
    from feedline.data.chunk import Chunk
    from feedline.data.fields import Field
    from feedline.plan.codec import merge_states
    from feedline.plan.step import Step
    from feedline.reports.validation import validate
    from feedline.runner.loader import Loader, load

__all__ = [
    "Chunk",
    "DataError",
    "FeedlineError",
    "FeedlineWarning",
    "Field",
    "FileSource",
    "Loader",
    "Mixer",
    "Source",
    "SpecError",
    "Stage",
    "StateError",
    "Step",
    "Transform",
    "Windowed",
    "Writer",
    "load",
    "merge_states",
    "register",
    "validate",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "Chunk": "data.chunk",
    "Field": "data.fields",
    "FileSource": "contract.file_source",
    "Loader": "runner.loader",
    "Mixer": "contract.mixer",
    "Source": "contract.source",
    "Stage": "contract.stage",
    "Step": "plan.step",
    "Transform": "contract.transform",
    "Windowed": "contract.windowed",
    "Writer": "contract.writer",
    "load": "runner.loader",
    "merge_states": "plan.codec",
    "register": "contract.registry",
    "validate": "reports.validation",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("feedline")
    if name not in _HOMES:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    with uncollected():
        return getattr(importlib.import_module(f"feedline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
