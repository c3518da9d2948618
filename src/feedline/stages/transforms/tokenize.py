from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

from feedline.contract import Chunk, Stream, Transform, register
from feedline.contract.early import distinct
from feedline.contract.hooks import CorrectedOrder, Counts
from feedline.contract.order import feeding
from feedline.data.columns import Spans, Table, to_list
from feedline.data.fields import ANY, TOKENS, Field, Fields, find, prefix_of
from feedline.errors import DataError, SpecError
from feedline.stages.transforms._tokenizing import findings
from feedline.stages.transforms._tokenizing.encoder import Encoded, Encoder
from feedline.stages.transforms._tokenizing.engines import Mismatch
from feedline.stages.transforms._tokenizing.options import TokenizeOptions
from feedline.stages.transforms._tokenizing.tokenizer_files import TokenizerFiles
from feedline.stages.transforms._tokenizing.watch import FIRST_ROWS, Watch
from feedline.util.keys import digest
from feedline.util.text import encoding_of
from feedline.util.threads import new_lock

_VERSION = 1
_CHAT_FIELDS = ("messages", "conversation", "conversations")
_ARROW = ("parquet", "arrow")
# Samples for which version 0.1 gave other ids, or may have given other labels.
_CORRECTED, _RELABELLED = "corrected", "relabelled"


@register("tokenize")
class Tokenize(Transform, CorrectedOrder, Counts):
    """Replace text by `input_ids`, with a Hugging Face tokenizer.

    A list of messages goes through the chat template, and also gives `labels`, which are -100
    outside the assistant's turns. So does a text with a `prompt`, which has no labels itself. Put a
    `cache` after it if `pack` or `bucketize` follows.
    """

    class Config(TokenizeOptions):
        pass

    config: Config

    # The content of the files stands for them, so they may move.
    incidental = frozenset({"tokenizer", "revision", "chat_template", "engine"})

    _seen_chat: bool | None = None
    _loaded: Encoder | None = None
    _unlabelled = 0
    _looked = False
    _tokenized_later: frozenset[str] = frozenset()

    def reads(self) -> Collection[str]:
        return list(dict.fromkeys([self._field, *self.config.beside]))

    def removes(self) -> Collection[str]:
        return [self._field]

    def writes(self) -> Fields:
        (ids, labels), chat = self._names, self._is_chat
        # Until the data tells, later stages may name labels, but the input's own must not vanish.
        unsure = chat is None and find(self.inputs[0].stream.fields, labels) is None
        labelled = chat or unsure or self.config.prompt
        return dict.fromkeys([ids, labels] if labelled else [ids], TOKENS)

    def fingerprint(self) -> Any:
        return digest([_VERSION, self._files.digest, self._is_chat, self._template])

    def describe(self) -> Stream:
        config = self.config
        options = {self._field: "field", config.system: "system", config.tools: "tools"}
        for name in self.reads():
            option = options.get(name, "prompt")
            field = self.need(name, *[option][: getattr(config, option) is not None])
            # A column in which every list is empty has no type of its own.
            if field.kind == "array" and (option == "field" or field.is_number):
                message = f'cannot tokenize "{name}", which is {field} and not text'
                raise self.fault(
                    "bad-field", message, f"set {option} to the one with the text", option
                )
            if field.kind in ("text", "bytes") and option == "field" and not config.prompt:
                self._seen_chat = False
        if isinstance(last := self.inputs[0], Tokenize) and last._names[0] == self._names[0]:
            message = f'writes "{self._names[0]}" over what "{last.name}" made'
            self.warn("unused-field", message, "give each of the two stages its own prefix")
        for earlier in feeding(last):
            if isinstance(earlier, Tokenize):
                earlier._tokenized_later |= {self._field}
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
            chat, tools = bool(self._is_chat or config.prompt), bool(config.tools)
            self._files = TokenizerFiles(config.tokenizer, config.revision, folder, chat, tools)
        self._watch = Watch(self)
        self._watch.look(self._look)

    def compute(self, table: Table, chunk: Chunk) -> Table:
        made = self._encode(table, chunk)
        # Reading a computed field again would run its transform twice.
        stream = self.inputs[0].stream
        fields = stream.fields
        stored = [n for n in self._suspects if n in fields and not fields[n].computed_by]
        if names := findings.worth_reading(stored, made.conversations):
            with suppress(DataError):
                self._check_unused(self.upstream.read(chunk, names), made, chunk)
        elif ANY in fields and stream.unsized and self._suspects and not self._looked:
            # An iterable can't be looked at in advance, and only a sample tells its fields.
            self._looked = True
            with suppress(DataError):
                self._look(chunk[:1])
        with self._lock:
            self._unlabelled += made.unlabelled
        columns = zip(self._names, (made.ids, made.labels), strict=True)
        return {name: Spans.of(each, made.lengths) for name, each in columns if each is not None}

    def corrections(self) -> dict[int, str]:
        fault = "it misread parts, tool calls, reasoning and weights, and could omit eos_token"
        return {1: fault} if self._is_chat else {}

    def touched(self, held: Sequence[Chunk], asked: Collection[str]) -> str | None:
        for chunk in (each.lowered("samples") for each in held):
            if len(own := chunk.take(np.isin(chunk.source, self.source_ids).nonzero()[0])):
                with suppress(DataError):
                    self._look(distinct(own)[0])
        seen, by_labels = self._watch.seen, ANY in asked or self._names[1] in asked
        return seen.get(_CORRECTED) or (seen.get(_RELABELLED) if by_labels else None)

    def counts(self) -> dict[str, int]:
        return {"no_labels": self._unlabelled} if self._unlabelled else {}

    @cached_property
    def vocabulary(self) -> int:
        """How many different ids the tokenizer can give."""
        return int(self._load().exact.tokenizer.get_vocab_size())

    @property
    def _field(self) -> str:
        return self.config.field or ("messages" if self.config.says_chat else "text")

    @property
    def _names(self) -> list[str]:
        prefix = self.config.prefix
        ids = f"{prefix.removesuffix('_')}_{self.config.to}" if prefix else self.config.to
        own = prefix_of(ids, "input_ids")
        return [ids, f"{ids.removesuffix(self.config.to) if own is None else own}labels"]

    @property
    def _is_chat(self) -> bool | None:
        """None until the data has told."""
        if self.config.says_chat is not None:
            return self.config.says_chat
        named = self._field in ("text", *_CHAT_FIELDS) and not self.config.prompt
        return self._field != "text" if named and self._seen_chat is None else self._seen_chat

    @property
    def _suspects(self) -> list[str]:
        """The fields that may be left out by mistake, for as long as that has not been said."""
        if "unused-field" in self._watch.seen:
            return []
        fields = self.inputs[0].stream.fields
        names = findings.suspects(self.config, self._field, bool(self._is_chat))
        found = {name: find(fields, name) for name in names if name not in self._tokenized_later}
        return [name for name, field in found.items() if field and not field.clash]

    def _holds_lists(self) -> bool:
        first, prompts = next(self.upstream.candidates(), Chunk.empty()), self.config.prompts
        names, fields = [self._field, *prompts], self.inputs[0].stream.fields
        for at in range(min(len(first), FIRST_ROWS)):
            with suppress(DataError):
                table = self.upstream.read(first[at : at + 1], names)
                value, *others = (to_list(table[name])[0] for name in names)
                if prompts and value is not None:
                    # Not JSON text, which one answer may be by chance.
                    return any(isinstance(each, list | tuple | dict) for each in [value, *others])
                if isinstance(value, list | str | bytes):
                    return isinstance(value, list)
        kinds = {fields.get(name, Field()).kind for name in names}
        return bool(prompts) and ("object" in kinds or self._field in _CHAT_FIELDS)

    def _look(self, chunk: Chunk) -> None:
        if not self._files.at_hand:
            raise DataError("a run whose tokens are cached must not wait for the hub")
        suspects, unknown = self._suspects, ANY in self.inputs[0].stream.fields
        table = self.upstream.read(chunk, None if unknown else [*self.reads(), *suspects])
        made = self._encode({name: table[name] for name in self.reads()}, chunk)
        self._check_unused({name: table[name] for name in suspects if name in table}, made, chunk)

    def _encode(self, table: Table, chunk: Chunk) -> Encoded:
        columns = {name: to_list(column) for name, column in table.items()}
        for name in self.config.beside:
            if isinstance(table[name], Spans):  # Its lists are all empty, or it is no text at all.
                columns[name] = [np.asarray(each).tolist() for each in columns[name]]
        padded, watch = [], self._watch
        if self._is_chat:
            rows, sources = chunk.lowered("rows"), self.context.sources
            padded = [sources[at].type_name in _ARROW for at in rows.firsts(rows.source).tolist()]
        try:
            made = self._load().encode(columns, self._field, padded, _CORRECTED not in watch.seen)
        except Mismatch as error:
            raise self._refusal(error) from None
        for at, finding in made.findings:
            watch.tell(chunk, at, finding)
        for at in made.corrected:
            watch.saw(_CORRECTED, chunk, at)
        for at, each in enumerate(made.conversations):
            if each.hidden or any("tool_calls" in message for message in each.messages):
                watch.saw(_RELABELLED, chunk, at)
        return made

    def _check_unused(self, table: Table, made: Encoded, chunk: Chunk) -> None:
        writes_tools = self._load().writes_tools
        for at, row in enumerate(zip(*map(to_list, table.values()), strict=True)):
            others = dict(zip(table, row, strict=True))
            conversation = made.conversations[at] if made.conversations else None
            for each in findings.unused(
                others, conversation, made.texts[at], self.config, writes_tools
            ):
                self._watch.tell(chunk, at, each)

    def _load(self) -> Encoder:
        """Load on first use, which never comes once a cache holds the tokens."""
        with self._lock, self._setting_up("tokenizer"):
            if self._loaded is None:
                chat = bool(self._is_chat)
                self._loaded = Encoder(self._files.read(), self._template, self.config, chat)
            return self._loaded

    @contextmanager
    def _setting_up(self, option: str) -> Iterator[None]:
        """A fault here is the spec's, so that no sample is blamed or skipped for it."""
        try:
            yield
        except ImportError as error:
            extra = "gigatoken" if self.config.engine == "gigatoken" else "text"
            help = f'pip install "feedline[{extra}]"'
            raise self.fault("missing-extra", f"needs {error.name}", help) from error
        except Mismatch as error:
            raise self._refusal(error) from None
        except Exception as error:
            message = f"cannot use its {option}: {error}"
            raise self.fault("bad-tokenizer", message, "", option) from error.__cause__

    def _refusal(self, error: Mismatch) -> SpecError:
        message = f"cannot use this engine with its tokenizer: {error}"
        return self.fault("bad-tokenizer", message, "remove engine", "engine")
