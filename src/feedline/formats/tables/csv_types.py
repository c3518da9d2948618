"""Turn columns of text into numbers, where that loses nothing or where the spec says so."""

from __future__ import annotations

import json
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.offsets import Mask
from feedline.formats.tables.blobs import too_deep
from feedline.storage.index.writer import Parsed

# Inference leaves alone a leading zero or plus sign, which codes and phone numbers have.
_WHOLE = r"^(0|-?[1-9][0-9]*)$"
_REAL = r"^-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?$|^-?(nan|NaN|inf|Infinity)$"
_DECLARED = {
    "int": r"^[-+]?[0-9]+(\.0*)?$",
    "float": r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$|^[-+]?(?i:nan|inf|infinity)$",
}
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def inferred(cells: Any, decimal: str) -> Any:
    """Return a column for the index. Among `cells`, a null is an empty cell without quotes."""
    text = cells.fill_null("")
    if cells.null_count == len(cells):
        return Parsed(pa.nulls(len(cells)), text)
    # Most text is told by its first values, which saves a pass over all of it.
    if _numbers(cells.slice(0, 64), decimal) is None or (found := _numbers(cells, decimal)) is None:
        return text
    return Parsed(found, text)


def one_by_one(text: Any, decimal: str) -> list[Any]:
    """Return each cell as a number where that loses nothing, and an empty one as None."""
    spelled = _spelled(text, decimal)
    real = pc.match_substring_regex(spelled, _REAL).to_numpy(zero_copy_only=False)
    values, written = [each or None for each in text.to_pylist()], spelled.to_pylist()
    for at in np.flatnonzero(real).tolist():
        if (cell := written[at]).lstrip("-").isdigit() and len(cell) <= 20:
            values[at] = int(cell)
        elif (len(cell) <= 15 and "e" not in cell.lower()) or _survives(cell, float(cell)):
            values[at] = float(cell)
    return values


def _numbers(cells: Any, decimal: str) -> Any:
    spelled = _spelled(cells, decimal)
    whole = pc.match_substring_regex(spelled, _WHOLE)
    try:
        if pc.all(whole, min_count=0).as_py():
            return spelled.cast(pa.int64())
        if not pc.all(pc.match_substring_regex(spelled, _REAL)).as_py():
            return None
        numbers = spelled.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    # Fifteen digits always survive, unless the exponent is out of range.
    risky = pc.or_(
        pc.greater(pc.binary_length(spelled), pc.if_else(whole, 15, 19)),
        pc.match_substring_regex(spelled, "[eE][-+]?[0-9]{3}"),
    )
    pairs = zip(spelled.filter(risky).to_pylist(), numbers.filter(risky).to_pylist(), strict=True)
    return numbers if all(_survives(*pair) for pair in pairs) else None


def _survives(text: str, number: float) -> bool:
    if text == repr(number):
        return True
    try:
        written = Decimal(text)
    except ArithmeticError:
        return False
    if text.lstrip("-").isdigit():
        return abs(written) <= 2**53
    digits = len(written.as_tuple().digits)
    return written in (Decimal(repr(number)), Decimal(f"{number:.{min(digits, 800) - 1}e}"))


def _spelled(cells: Any, decimal: str) -> Any:
    cells = pc.ascii_trim_whitespace(cells)
    if decimal == ".":
        return cells
    # A point would be a separator of thousands, so it must not pass for a number.
    return pc.replace_substring(pc.replace_substring(cells, ".", "'"), decimal, ".")


def declared(cells: Any, kind: str, decimal: str) -> tuple[list[Any] | Any, Mask]:
    """Return the values as this type, and which cells are not of it."""
    if kind == "text":
        return cells.fill_null(""), np.zeros(len(cells), bool)
    spelled = _spelled(cells, decimal if kind in _DECLARED else ".")
    spelled = pc.if_else(
        pc.is_in(spelled, pa.array(MISSING)), pa.scalar(None, spelled.type), spelled
    )
    if kind in _DECLARED:
        valid = pc.match_substring_regex(spelled, _DECLARED[kind])
        wrong = ~valid.fill_null(True).to_numpy(zero_copy_only=False)
        spelled = pc.if_else(valid, spelled, pa.scalar(None, spelled.type))
        if kind == "float":
            return spelled.cast(pa.float64()), wrong
        spelled = pc.replace_substring_regex(spelled, r"^\+|\.0*$", "")
        try:
            return spelled.cast(pa.int64()), wrong
        except pa.ArrowInvalid:
            pass  # Too large for a tensor, but Python can hold it.
    else:
        wrong = np.zeros(len(cells), bool)
    values = spelled.to_pylist()
    for at, cell in enumerate(values):
        try:
            values[at] = None if cell is None else _value(cell, kind)
        except (ValueError, KeyError, RecursionError):
            wrong[at] = True
    return values, wrong


def _value(cell: str, kind: str) -> Any:
    if kind == "json":
        if too_deep(value := json.loads(cell)):
            raise RecursionError
        return value
    return int(cell) if kind == "int" else _TRUTH[cell.lower()]
