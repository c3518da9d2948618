"""The choices that `feedline export` and `feedline index` offer."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class FormatName(StrEnum):
    megatron = "megatron"
    webdataset = "webdataset"
    parquet = "parquet"
    tensor_shards = "tensor_shards"
    paddle = "paddle"


class EngineName(StrEnum):
    local = "local"
    ray = "ray"


ROWS_PER_FILE = {
    "megatron": 1_000_000,
    "webdataset": 10_000,
    "parquet": 100_000,
    "tensor_shards": 100_000,
    "paddle": 50_000,
}
IMAGE_SIZE = 224


@dataclass(frozen=True)
class Settings:
    """All that decides the bytes of an export, apart from the spec and its data."""

    format: str
    outputs: tuple[str, ...]
    rows_per_file: int
    image_size: int | None = None
