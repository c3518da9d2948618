"""Signs that a CSV file was meant otherwise than it is read. They change no row."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from feedline.formats.tables.rows import Doubt

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

OTHER_HEADER = Doubt(
    "doubtful-header",
    "its header shares no name with those of the files before it",
    "if the files have no header, name their columns, as in header: [x, y]; if they have, set "
    "header: 1",
)

_QUOTES_HELP = (
    "if quotes are ordinary characters in this file, set quotes: false; if not, set quotes: true"
)


def of_header(names: Sequence[str], rows: Sequence[Sequence[str]], line: int) -> Iterator[Doubt]:
    """Doubt a header in which a name looks like the values below it."""
    rows = [row for row in rows if len(row) == len(names)]
    for name, column in zip(names, zip(*rows, strict=True), strict=False):
        values = list(filter(None, column))
        if not values:
            continue
        if NUMBER.fullmatch(name) and all(map(NUMBER.fullmatch, values)):
            cause = "is a number, as the values below it are"
        elif "0" in _form(name) and {_form(name)} == set(map(_form, values)):
            cause = "has the form of the values below it"
        elif name in values and len(set(values)) <= (len(values) + 2) // 2:
            cause = "is also a value below it"
        else:
            continue
        yield Doubt(
            "doubtful-header",
            f"line {line} is taken for the header, but the name {name[:40]!r} {cause}",
            "if the file has no header, name its columns, as in header: [x, y]; if it has, set "
            f"header: {line}",
        )
        return


def of_title(line: int) -> Doubt:
    message = f"the header is taken from line {line}, and the lines above it are left out"
    return Doubt("title-rows", message, f"if that is right, set header: {line}")


def of_late_numbers(name: str) -> Doubt:
    return Doubt(
        "text-among-numbers",
        f'"{name}" is empty in the first block of the stream, so its numbers stay text',
        f"for numbers, set types: {{{name}: float}}; for text, set types: {{{name}: text}}",
    )


def _form(value: str) -> str:
    """Dates, times and numbered file names each have one."""
    return re.sub(r"\d+", "0", value)


def of_quotes(run: bytes, line: int, separator: str, width: int) -> Doubt | None:
    """Doubt the quotes in whole records, the first of which is on `line`.

    Files with tabs or bars are often written with no quoting, so that a sentence's own quotes pass
    for it. A comma is too common in text for either sign below to mean anything.
    """
    if separator not in "\t|" or width < 2:
        return None
    sep, first, inside = separator.encode(), None, 0
    for match in re.finditer(rb'"(?<![^\n%b]")[^"]*+(?:""[^"]*+)*+"' % sep, run):
        first, inside = first or match, inside + match[0].count(b'"')
        if b"\n" in match[0] and sep in match[0]:
            start = run.rfind(b"\n", 0, match.start()) + 1
            spanned = run[start : run.index(b"\n", match.end())].split(b"\n")
            if all(each.count(sep) == width - 1 for each in spanned if each.strip()):
                line += run.count(b"\n", 0, start)
                message = (
                    f"quotes make one row of lines {line} to {line + len(spanned) - 1}, though "
                    "each has the values of a whole row"
                )
                return Doubt("doubtful-quotes", message, _QUOTES_HELP)
    if first is None or inside == run.count(b'"'):
        return None
    line += run.count(b"\n", 0, first.start())
    message = f"a value on line {line} loses its quotes, though other values keep theirs"
    return Doubt("doubtful-quotes", message, _QUOTES_HELP)
