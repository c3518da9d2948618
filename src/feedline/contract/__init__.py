"""All that a stage imports."""

import importlib
from typing import Any

_HOMES = {
    "data.chunk": "Chunk",
    "data.stream": "Layout Stream",
    "plan.planner": "Step",
    "contract.registry": "register",
    "contract.stage": "InputConfig Stage StageConfig State",
    "contract.source": "Source",
    "contract.file_source": "FileSource",
    "contract.mixer": "Mixer",
    "contract.windowed": "Window Windowed",
    "contract.transform": "Transform",
    "spec.model": "Count Natural Options Size",
    "util.imports": "Target",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"feedline.{home}"), name)
    raise AttributeError(name)
