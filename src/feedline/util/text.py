"""Bytes as text: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""

from __future__ import annotations

import json


def encoding_of(head: bytes) -> str:
    """Name the codec for data that starts so. Decoding with it drops the mark."""
    return json.detect_encoding(head)


def decoded(data: bytes, errors: str = "strict") -> str:
    return data.decode(encoding_of(data), errors)
