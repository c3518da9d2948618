"""Turn texts into ids, with `tokenizers` or with `gigatoken`."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np

from feedline.data import offsets
from feedline.data.offsets import Ints, Mask
from feedline.errors import DataError
from feedline.util.threads import new_lock

_PROBES = (
    "",
    " ",
    "a",
    " a",
    "\n",
    "a  b   c \n",
    "\n\n\ta\r\n\r\n  b\t \n \n",
    "\0\x1c\x7f\x85\xa0 a",
    "Hello, World! I'm sure they'LL say it's 1234567.89, don\u2019t camelCaseHTTPServer...",
    "def f(x_1):\n        return {'a': [x ** 2]}  # <b>/path/to</b>\n/\n",
    "na\xefve e\u0301 \ufb01 \uff21\u212b \u0130\xdf",
    "\u0416\u0443\u043a \u0645\u0631\u062d\u0628\u0627",
    "\u65e5\u672c\u8a9e\u306e\u3000\ud55c\uae00",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0663\xbd \u2581a",
    "\U0001f642\U0001f468\u200d\U0001f469 \ufeff\u2028\ufffd" + " " * 70 + "=" * 70 + "a" * 300,
)
_CHECK_EVERY = 1 << 20
# It remembers every word that it has seen, so it is replaced after this many characters.
_RENEW_EVERY = 1 << 29
_PLANES = 0x20000


class Mismatch(Exception):
    """The engines do not agree on a tokenizer."""


class Tokenizers:
    def __init__(self, content: str, max_length: int | None, add_special: bool) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = tokenizer = Tokenizer.from_str(content)
        # Some files ask for both, and would cut documents short without a word.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = tokenizer.get_added_tokens_decoder().values()
        self.added: list[str] = [each.content for each in added]
        self.specials: list[str] = [each.content for each in added if each.special]
        self.add_special, self.max_length = add_special, max_length
        self.first: list[int] = []
        self.last: list[int] = []
        """The ids that are put around every text."""
        # A small vocabulary may have no token for the probe, and none for unknown text.
        with suppress(Exception):
            (probe,) = self.encodings([self.specials[0] if self.specials else "a"])
            own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
            self.first, self.last = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        if max_length:
            tokenizer.enable_truncation(max_length)

    def encodings(self, texts: list[str]) -> list[Any]:
        """Return the tokens with their places in the text."""
        return self._call(self.tokenizer.encode_batch, texts)

    def ids(self, texts: list[str]) -> tuple[Ints, Ints]:
        """Return the ids end to end, and each text's count."""
        return flat(self._call(self.tokenizer.encode_batch_fast, texts))

    def doubled(self, ids: Ints, lengths: Ints) -> tuple[int, str] | None:
        """Return a text that had a token of its own where the tokenizer added the same."""
        if not (self.first or self.last):
            return None
        rows = (lengths > len(self.first) + len(self.last)).nonzero()[0]
        bounds = offsets.from_sizes(lengths)
        for token, places in (
            (self.first[-1:], bounds[rows] + len(self.first)),
            (self.last[:1], bounds[rows + 1] - len(self.last) - 1),
        ):
            if token and len(found := rows[ids[places] == token[0]]):
                return int(found[0]), str(self.tokenizer.id_to_token(token[0]))
        return None

    def _call(self, encode: Callable[..., Any], texts: list[str]) -> list[Any]:
        try:
            return list(encode(texts, add_special_tokens=self.add_special))
        except (TypeError, UnicodeError):
            try:
                "".join(texts).encode()
            except UnicodeEncodeError:
                raise DataError(
                    "the text has a lone surrogate, so it is not valid Unicode"
                ) from None
            raise


class Gigatoken:
    """Gives what `exact` gives: it is compared on made-up texts, and now and then on the data."""

    def __init__(self, content: str, exact: Tokenizers) -> None:
        import gigatoken

        self._make = partial(gigatoken.Tokenizer.from_json, content)
        self._exact, self._lock = exact, new_lock()
        self._seen, self._next_check = 0, 0
        try:
            self._fast = self._make()
        except Exception as error:
            raise Mismatch(f"gigatoken cannot load it: {str(error).splitlines()[0]}") from None
        around = [f"{each} a {each}\n b{each}{each}c" for each in exact.added]
        probes = [*_PROBES, *around]
        # Under a small max_length, only the start of each is compared.
        self._compare(
            probes + ([w for p in probes for w in p.split(" ")] if exact.max_length else [])
        )

    def ids(self, texts: list[str]) -> tuple[Ints, Ints]:
        with self._lock:
            check = texts and self._seen >= self._next_check
            self._seen += sum(map(len, texts))
            if self._seen > _RENEW_EVERY:
                self._fast, self._seen, self._next_check = self._make(), 0, 0
            elif check:
                self._next_check = self._seen + _CHECK_EVERY
        if check:
            self._compare([texts[0][:1024]])
        return self._ids(texts)

    def _compare(self, texts: list[str]) -> None:
        if not all(map(np.array_equal, self._ids(texts), self._exact.ids(texts))):
            if len(texts) == 1:
                raise Mismatch(f"gigatoken gives other ids than tokenizers for {texts[0][:60]!r}")
            for text in texts:
                self._compare([text])

    def _ids(self, texts: list[str]) -> tuple[Ints, Ints]:
        exact = self._exact
        slow = [at for at, text in enumerate(texts) if not text.isascii() and _has_recent(text)]
        rest = list(texts)
        for at in slow:
            rest[at] = ""
        layout = self._fast.encode_batch(rest).layout
        ids, bounds = np.asarray(layout.content.data, np.int64), np.asarray(layout.offsets.data)
        if not (slow or exact.first or exact.last or exact.max_length):
            return ids, offsets.sizes(bounds)
        first, last = np.array(exact.first, np.int64), np.array(exact.last, np.int64)
        room = exact.max_length and max(exact.max_length - len(first) - len(last), 0)
        rows = [(first, each[:room], last) for each in np.split(ids, bounds[1:-1])[: len(texts)]]
        if slow:
            found, counts = exact.ids([texts[at] for at in slow])
            for at, each in zip(slow, np.split(found, counts.cumsum()[:-1]), strict=True):
                rows[at] = (first[:0], each, last[:0])
        lengths = np.array([sum(map(len, row)) for row in rows], np.int64)
        return np.concatenate([ids[:0], *chain.from_iterable(rows)]), lengths


def flat(encodings: list[Any]) -> tuple[Ints, Ints]:
    lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
    ids = chain.from_iterable(each.ids for each in encodings)
    return np.fromiter(ids, np.int64, lengths.sum()), lengths


def _has_recent(text: str) -> bool:
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    return bool(_recent().take(points, mode="clip").any())


@cache
def _recent() -> Mask:
    """Mark the characters that the libraries may class differently, as their Unicode differs.

    Those are all that have changed since Unicode 3.2, apart from plain symbols such as emoji.
    """
    marks = np.ones(_PLANES + 1, bool)
    for point in range(_PLANES):
        now = unicodedata.category(char := chr(point))
        same = now == unicodedata.ucd_3_2_0.category(char) and now not in ("Cn", "Cs")
        marks[point] = not (same or (now[0] in "SP" and not unicodedata.decomposition(char)))
    return marks
