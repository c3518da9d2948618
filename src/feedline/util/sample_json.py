"""The JSON of samples, with the values that Python's `json` gives.

pydantic does the work: as measured on chats, it reads and writes five times as fast. Python takes
what it refuses, which is half a surrogate pair, NaN, very deep values, and errors to be worded.
"""

from __future__ import annotations

import json
from typing import Any

from pydantic_core import from_json, to_json


def parse(data: bytes, errors: str = "strict") -> Any:
    try:
        # Python's parser gives one object for every NaN, so samples that hold one compare equal.
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        return json.loads(data.decode("utf-8", errors))


def dump(value: Any) -> bytes:
    """Write what `parse` gave. The bytes may differ between versions, so put them in no digest."""
    try:
        return to_json(value)
    except ValueError:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="surrogatepass")
