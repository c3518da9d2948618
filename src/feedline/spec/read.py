"""Turn a path, a dict or a `DictConfig`, with overrides, into a `Document`."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from feedline.spec.document import Document

SpecLike = str | os.PathLike[str] | Mapping[Any, Any]


def read(
    spec: SpecLike, overrides: Sequence[str] = (), *, key: str | None = None, offline: bool = False
) -> Document:
    if isinstance(spec, Mapping):
        return Document(copy.deepcopy(dict(spec)), Path.cwd(), Path.cwd())
    path = Path(spec).absolute()
    return Document(yaml.safe_load(path.read_text()), path.parent, Path.cwd())
