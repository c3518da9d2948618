from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pydantic

from feedline.contract import Chunk, Count, Stream, Transform, register
from feedline.data import offsets
from feedline.data.columns import Spans, Table, to_list
from feedline.data.fields import TOKENS, Fields, find, prefix_of
from feedline.errors import DataError
from feedline.formats.tables import blobs
from feedline.stages.transforms._tokenizer import MAIN, TokenizerFiles
from feedline.util.keys import digest
from feedline.util.text import decoded, encoding_of
from feedline.util.threads import new_lock

if TYPE_CHECKING:
    from feedline.stages.transforms._chat import Chat, Span

_VERSION = 1
_CHAT_FIELDS = ("messages", "conversation", "conversations")


@register("tokenize")
class Tokenize(Transform):
    """Replace text by `input_ids`, with a Hugging Face tokenizer.

    A list of messages goes through the chat template, and also gives `labels`, which are -100
    outside the assistant's turns. Put a `cache` after it if `pack` or `bucketize` follows.
    """

    class Config(Transform.Config):
        tokenizer: str = pydantic.Field(
            min_length=1, description="A tokenizer.json, a folder with one, or a name on the hub."
        )
        revision: str | None = pydantic.Field(
            None, description="The branch, tag or commit on the hub."
        )
        field: str | None = pydantic.Field(
            None, description="The field to replace. Default: text, or messages with chat."
        )
        to: str = pydantic.Field("input_ids", min_length=1, description="The name of the ids.")
        prefix: str | None = pydantic.Field(
            None,
            min_length=1,
            description="Put before the results' names: chosen gives chosen_input_ids.",
        )
        chat: bool | None = pydantic.Field(
            None, description="Whether the field holds messages. Default: as its values show."
        )
        chat_template: str | None = pydantic.Field(
            None, description="A Jinja template, or its file, in place of the tokenizer's own."
        )
        add_special_tokens: bool | None = pydantic.Field(
            None,
            description="Let the tokenizer add its first and last tokens. Default: for plain "
            "text, but not after a chat template.",
        )
        max_length: Count | None = pydantic.Field(
            None, description="Cut each sample to this many tokens, keeping its special ones."
        )

        @pydantic.model_validator(mode="after")
        def _check_chat(self) -> Self:
            if self.chat is False and self.chat_template:
                raise ValueError("chat_template would do nothing with chat: false")
            return self

    # Their content stands for them, so the files may move.
    incidental = frozenset({"tokenizer", "revision", "chat_template"})

    _seen_chat: bool | None = None
    _loaded: tuple[Any, Chat | None] | None = None

    def reads(self) -> Collection[str]:
        return [self._field]

    def removes(self) -> Collection[str]:
        return [self._field]

    def writes(self) -> Fields:
        (ids, labels), chat = self._names, self._is_chat
        # Until the data tells, later stages may name labels, but the input's own must not vanish.
        unsure = chat is None and find(self.inputs[0].stream.fields, labels) is None
        return dict.fromkeys([ids, labels] if chat or unsure else [ids], TOKENS)

    def fingerprint(self) -> Any:
        return digest([_VERSION, self._files.digest, self._is_chat, self._template])

    def describe(self) -> Stream:
        field = self.need(self._field, *["field"][: self.config.field is not None])
        if field.kind == "array":
            message = f'cannot tokenize "{self._field}", which is {field} and not text'
            raise self.fault("bad-field", message, "set field to the one with the text", "field")
        if field.kind in ("text", "bytes"):
            self._seen_chat = False
        return super().describe()

    def open(self) -> None:
        config = self.config
        if self._is_chat is None:
            self._seen_chat = self._holds_lists()
        self._lock, self._template = new_lock(), config.chat_template
        with self._setting_up("chat_template"):
            if self._template and "{" not in self._template:
                path = self.context.folder(("stages", self.name, "chat_template")) / self._template
                path = path.expanduser()
                self._template = path.read_text(encoding_of(path.read_bytes()))
        with self._setting_up("tokenizer"):
            folder = self.context.folder(("stages", self.name, "tokenizer"))
            chat = bool(self._is_chat)
            self._files = TokenizerFiles(config.tokenizer, config.revision, folder, chat)

    def compute(self, table: Table, chunk: Chunk) -> Table:
        tokenizer, chat = self._load()
        values, special = to_list(table[self._field]), self.config.add_special_tokens
        if chat is None:
            texts = [each if type(each) is str else self._text(each) for each in values]
            found = _encode(tokenizer.encode_batch_fast, texts, special is not False)
        else:
            rendered = [chat.render(each) for each in values]
            found = _encode(tokenizer.encode_batch, [text for text, _ in rendered], bool(special))
        lengths = np.fromiter(map(len, found), np.int64, len(found))
        ids = np.fromiter(chain.from_iterable(each.ids for each in found), np.int64, lengths.sum())
        made: Table = {self._names[0]: Spans.of(ids, lengths)}
        if chat is not None:
            labels, starts = np.full(len(ids), -100), offsets.from_sizes(lengths).tolist()
            for start, encoding, (_, turns) in zip(starts, found, rendered, strict=False):
                learnt = _within(encoding, turns) + start
                labels[learnt] = ids[learnt]
            made[self._names[1]] = Spans.of(labels, lengths)
        return made

    @cached_property
    def vocabulary(self) -> int:
        """How many different ids the tokenizer can give."""
        return int(self._load()[0].get_vocab_size())

    @property
    def _field(self) -> str:
        config = self.config
        return str(config.field or ("messages" if config.chat or config.chat_template else "text"))

    @property
    def _names(self) -> list[str]:
        prefix = self.config.prefix
        ids = f"{prefix.removesuffix('_')}_{self.config.to}" if prefix else self.config.to
        own = prefix_of(ids, "input_ids")
        return [ids, f"{ids.removesuffix(self.config.to) if own is None else own}labels"]

    @property
    def _is_chat(self) -> bool | None:
        """None until the data has told."""
        if self.config.chat is not None or self.config.chat_template:
            return self.config.chat is not False
        if self._seen_chat is None and self._field in ("text", *_CHAT_FIELDS):
            return self._field != "text"
        return self._seen_chat

    def _holds_lists(self) -> bool:
        first = next(self.upstream.candidates(), Chunk.empty())
        for at in range(min(len(first), 32)):
            with suppress(DataError):
                table = self.upstream.read(first[at : at + 1], [self._field])
                if isinstance(value := to_list(table[self._field])[0], list | str | bytes):
                    return isinstance(value, list)
        return False

    def _text(self, value: Any) -> str:
        if isinstance(value, str):
            return str(value)
        if isinstance(value, bytes):
            try:
                return blobs.text(value)
            except DataError as error:
                raise DataError(f'cannot read "{self._field}": {error}') from None
        got = "null" if value is None else f"of type {type(value).__name__}"
        hint = ". For messages, set chat: true" if isinstance(value, list) else ""
        raise DataError(f'"{self._field}" must be text, but is {got}{hint}')

    def _load(self) -> tuple[Any, Chat | None]:
        """Load on first use, which never comes once a cache holds the tokens."""
        with self._lock, self._setting_up("tokenizer"):
            if self._loaded is None:
                from tokenizers import Tokenizer

                files, chat = self._files.read(), None
                tokenizer = Tokenizer.from_str(decoded(files[MAIN]))
                # Some files ask for both, and would cut documents short without a word.
                tokenizer.no_padding()
                tokenizer.no_truncation()
                if self.config.max_length:
                    tokenizer.enable_truncation(self.config.max_length)
                if self._is_chat:
                    from feedline.stages.transforms._chat import Chat

                    added = tokenizer.get_added_tokens_decoder().values()
                    chat = Chat(files, self._template, [t.content for t in added if t.special])
                self._loaded = tokenizer, chat
            return self._loaded

    @contextmanager
    def _setting_up(self, option: str) -> Iterator[None]:
        """A fault here is the spec's, so that no sample is blamed or skipped for it."""
        try:
            yield
        except ImportError as error:
            help = 'pip install "feedline[text]"'
            raise self.fault("missing-extra", f"needs {error.name}", help) from error
        except Exception as error:
            message = f"cannot use its {option}: {error}"
            raise self.fault("bad-tokenizer", message, "", option) from error.__cause__


def _encode(encode: Any, texts: list[str], special: bool) -> list[Any]:
    try:
        return list(encode(texts, add_special_tokens=special))
    except (TypeError, UnicodeError):
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise DataError("the text has a lone surrogate, so it is not valid Unicode") from None
        raise


def _within(encoding: Any, turns: list[Span]) -> offsets.Ints:
    """Return the positions of the tokens that overlap some turn's characters."""
    count = len(encoding)
    places = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * count)
    starts, ends = places[::2], places[1::2]
    inside = np.zeros(count, bool)
    for start, end in turns:
        # A tokenizer that trims offsets gives a token of spaces no width, at their end.
        inside |= (ends > start) & ((starts < end) | (ends == end))
    return inside.nonzero()[0]
