"""What our resolver and OmegaConf's share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from feedline.errors import KeyPath
from feedline.spec.tree import Node


@dataclass
class Context:
    """What resolvers may need, besides the tree."""

    launch: Path
    host: Any = None
    """The root of the caller's `DictConfig`, which holds the answers of cached resolvers."""
    casts: dict[KeyPath, Callable[[Any], Any]] = field(default_factory=dict)
    """The conversions of a structured config's typed fields."""
    choices: dict[str, Any] = field(default_factory=dict)
    now: datetime = field(default_factory=datetime.now)


def sound(node: Node) -> Node:
    if node.fault:
        raise node.fault
    return node


def whole(node: Node) -> Any:
    """A resolved value as plain data, or the fault of any part of it."""
    for _, failed in node.unresolved():
        sound(failed)
    return node.plain()
