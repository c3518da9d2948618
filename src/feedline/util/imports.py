"""Import the code that a spec names."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator


def _check(text: str) -> str:
    module, _, name = text.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ValueError("write it as module:name, such as my_project.data:clean")
    return text


Target = Annotated[str, AfterValidator(_check)]


def load(target: str, folders: Iterable[Path]) -> Any:
    """Return `module` or `module:name`. Modules in `folders` are found if no other has the name."""
    module, _, name = target.partition(":")
    # They stay on the path, for the module's later imports and for worker processes.
    sys.path += [str(folder) for folder in dict.fromkeys(folders) if str(folder) not in sys.path]
    importlib.invalidate_caches()
    return reduce(getattr, name.split(".") if name else (), importlib.import_module(module))
