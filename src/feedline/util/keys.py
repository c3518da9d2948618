"""Keys of random sequences, and digests of plain values."""

from __future__ import annotations

import hashlib
import json
from typing import Any

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def random_key(*parts: int | str) -> int:
    """Return a 63-bit key that depends on all the parts, and on nothing else."""
    text = "\0".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def digest(value: Any) -> str:
    """Return 32 hexadecimal digits that stand for a JSON-safe value."""
    return hashlib.blake2b(_canonical(value).encode(), digest_size=16).hexdigest()


def without_args(options: dict[str, Any]) -> dict[str, Any]:
    """Put a digest in place of a function's arguments, which may hold credentials."""
    return {**options, "args": digest(options["args"])} if "args" in options else options
