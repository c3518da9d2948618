"""The choices that `feedline export` and `feedline index` offer."""

from __future__ import annotations

from enum import StrEnum


class EngineName(StrEnum):
    local = "local"
    ray = "ray"


IMAGE_SIZE = 224
