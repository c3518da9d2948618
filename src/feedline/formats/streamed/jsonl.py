"""JSON objects in blocks.

Where they ignore lines, as in one array, the content is the characters up to an object's end. A
bookmark is then a row's number, and all before it is scanned again.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial

from feedline.data.offsets import Ints
from feedline.formats import lines
from feedline.formats.streamed import lines as streamed
from feedline.formats.streamed.cuts import Cut, Request, digest_of
from feedline.formats.tables import jsonl
from feedline.storage.passing import Passing


def by_line(file: Passing, encoding: str | None) -> bool:
    text = streamed.in_place(file, encoding)
    return text is not None and not jsonl.is_spread(text.head)


def cuts(
    request: Request, encoding: str | None, starts_of: Callable[[bytes], Ints]
) -> Iterator[Cut]:
    text = None if request.section.by_line else streamed.open_text(request.file, encoding)
    if text and jsonl.is_spread(text.head):
        yield from _spread(request, text)
    else:
        parse = partial(jsonl.parse_lines, request.file, fields=request.fields)
        yield from streamed.cuts(request, text, parse, starts_of)


def _spread(request: Request, text: lines.Text) -> Iterator[Cut]:
    file, first = request.file, request.bookmark or 0
    for parsed in jsonl.Scanner(file, text).runs(request.size, skip=first):
        digest = digest_of([json.dumps([value for _, value in parsed], default=repr).encode()])
        rows = jsonl.as_rows(file, parsed, request.fields)
        yield Cut([rows], first, digest, first + len(parsed), file.window.reached)
        first += len(parsed)
