"""Make the ids and labels of samples: of plain texts, prompts with answers, or conversations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.data import offsets
from feedline.data.offsets import Ints, Mask
from feedline.data.per_token import IGNORE
from feedline.errors import DataError
from feedline.stages.transforms._tokenizing import tokenizer_files
from feedline.stages.transforms._tokenizing.engines import Gigatoken, Tokenizers, flat
from feedline.stages.transforms._tokenizing.findings import Finding, doubled
from feedline.stages.transforms._tokenizing.messages import (
    Conversation,
    holds_messages,
    joined_prompt,
    read_conversation,
    text_of,
)
from feedline.stages.transforms._tokenizing.options import TokenizeOptions
from feedline.util.text import decoded

if TYPE_CHECKING:
    from feedline.stages.transforms._tokenizing.chat import Chat, Span


@dataclass
class Encoded:
    ids: Ints
    lengths: Ints
    texts: list[str]
    labels: Ints | None = None
    conversations: list[Conversation] = field(default_factory=list)
    findings: list[tuple[int, Finding]] = field(default_factory=list)
    """Each with its sample's place."""
    unlabelled: int = 0
    corrected: list[int] = field(default_factory=list)
    """The places of the samples for which version 0.1 gave other ids."""


class Encoder:
    def __init__(
        self, files: Mapping[str, bytes], template: str | None, options: TokenizeOptions, chat: bool
    ) -> None:
        content, special = decoded(files[tokenizer_files.MAIN]), options.add_special_tokens
        self.exact = Tokenizers(
            content, options.max_length, not chat if special is None else special
        )
        self._options = options
        self._plain: Tokenizers | Gigatoken = self.exact
        self._chats: list[Chat] = []
        if not chat and not options.prompt:
            if options.engine == "gigatoken":
                self._plain = Gigatoken(content, self.exact)
            return
        tokens, guessed = tokenizer_files.named_tokens(files, self.exact.specials)
        if chat:
            from feedline.stages.transforms._tokenizing.chat import Chat

            sources = (
                [template] if template else tokenizer_files.templates(files, bool(options.tools))
            )
            self._chats = [Chat(s, options, tokens, guessed, self.exact.specials) for s in sources]
            return
        end = tokens.get("eos_token") or guessed.get("eos_token")
        self._end = end and self.exact.tokenizer.token_to_id(end)
        if self._end is None and not self.exact.last:
            raise DataError(
                "it names no token to end a completion with. Put a tokenizer_config.json beside "
                'it, with {"eos_token": "THE TOKEN"}.'
            )

    @property
    def writes_tools(self) -> bool:
        return bool(self._chats) and bool(self._chats[-1].spelling.schemas)

    def encode(
        self, columns: Mapping[str, list[Any]], name: str, padded: Sequence[bool], compare: bool
    ) -> Encoded:
        """Encode the field `name`. `padded` is needed for conversations only."""
        if self._chats or self._options.prompt:
            rows = zip(*columns.values(), strict=True)
            samples = [dict(zip(columns, row, strict=True)) for row in rows]
            if self._chats:
                made = self._conversations(samples, name, padded, compare)
            else:
                made = self._pairs(samples, name)
            self._check_labels(made)
        else:
            texts = [each if type(each) is str else text_of(each, name) for each in columns[name]]
            made = Encoded(*self._plain.ids(texts), texts)
        for each in columns if self._options.chat is None and not self._chats else ():
            first = (text_of(value, each) for value in columns[each][:1] if value is not None)
            if each != "text" and any(map(holds_messages, first)):
                what = f'"{each}" holds messages as JSON text, which is tokenized as plain text'
                help = "set chat: true to read it as messages, or chat: false to keep this"
                made.findings.append((0, Finding("messages-as-text", what, help)))
        if twice := self.exact.doubled(made.ids, made.lengths):
            help = "set add_special_tokens: false, or remove it from the data"
            made.findings.append((twice[0], doubled(twice[1], "the text", "the tokenizer", help)))
        return made

    def _conversations(
        self, samples: list[dict[str, Any]], name: str, padded: Sequence[bool], compare: bool
    ) -> Encoded:
        pairs = zip(samples, padded, strict=True)
        given = [read_conversation(sample, name, self._options, each) for sample, each in pairs]
        rendered = [self._chats[-1 if each.tools else 0].render(each, compare) for each in given]
        encodings = self.exact.encodings(texts := [each.text for each in rendered])
        made = Encoded(*flat(encodings), texts, conversations=given)
        spans = [each.spans for each in rendered]
        inside = np.concatenate([np.zeros(0, bool), *map(_within, encodings, spans)])
        learnt = ~inside if self._options.train_on == "all" else inside
        made.labels = np.where(learnt, made.ids, IGNORE)
        made.findings = [(at, found) for at, each in enumerate(rendered) for found in each.findings]
        made.corrected = [at for at, each in enumerate(rendered) if each.corrected]
        return made

    def _pairs(self, samples: list[dict[str, Any]], name: str) -> Encoded:
        """The two are one text, since a model meets them so: a token may lie across the border."""
        options, added = self._options, len(self.exact.last)
        prompts = [joined_prompt(sample, options.prompts) for sample in samples]
        answers = [text_of(sample[name], name) for sample in samples]
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        ids: list[int] = []
        masks, lengths = [np.zeros(0, bool)], []
        for encoding, prompt, text in zip(self.exact.encodings(texts), prompts, texts, strict=True):
            own, learnt = encoding.ids, _within(encoding, [(len(prompt), len(text))])
            learnt &= len(text) > len(prompt)
            if added:
                learnt[-added:] = not encoding.overflowing
            elif own[-1:] != [self._end] and len(own) != options.max_length:
                own, learnt = [*own, self._end], np.append(learnt, True)
            ids += own
            masks.append(learnt)
            lengths.append(len(own))
        made = Encoded(np.array(ids, np.int64), np.array(lengths, np.int64), texts)
        learnt = np.concatenate(masks) | (options.train_on == "all")
        made.labels = np.where(learnt, made.ids, IGNORE)
        return made

    def _check_labels(self, made: Encoded) -> None:
        options = self._options
        if options.engine == "gigatoken":
            what = "labels need each token's place in the text, so gigatoken is not used"
            made.findings.append((0, Finding("unused-option", what, "remove engine", "engine")))
        counts = offsets.sums(np.asarray(made.labels) != IGNORE, offsets.from_sizes(made.lengths))
        for row in (counts == 0).nonzero()[0].tolist():
            why, fix = "it has no turn of the assistant to train on", "check its roles and weights"
            if (most := options.max_length) == made.lengths[row]:
                why, fix = f"max_length ({most}) cuts it before them", "raise max_length"
            what = f"a sample has no labels, since {why}"
            if options.no_labels == "bad":
                raise DataError(what)
            help = f"{fix}, or drop such samples with no_labels: bad and runner.on_error: skip"
            made.findings.append((row, Finding("no-labels", what, help)))
            made.unlabelled += 1


def _within(encoding: Any, spans: list[Span]) -> Mask:
    """Mark the tokens that overlap some span's characters."""
    count = len(encoding)
    places = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * count)
    starts, ends = places[::2], places[1::2]
    inside = np.zeros(count, bool)
    for start, end in spans:
        # A tokenizer that trims offsets gives a token of spaces no width, at their end.
        inside |= (ends > start) & ((starts < end) | (ends == end))
    return inside
