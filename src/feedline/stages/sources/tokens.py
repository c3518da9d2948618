from __future__ import annotations

from typing import Literal

import numpy as np
import pydantic

from feedline.contract import IndexedSource, Natural, register
from feedline.data.fields import TOKENS, Field, Fields
from feedline.formats.compressed import SUFFIXES
from feedline.formats.tokens.flat import document_ends, find_tokens, refuse_compressed
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import IndexWriter, InFile


@register("tokens")
class Tokens(IndexedSource):
    """Flat files of token ids, as nanoGPT, llm.c, OLMo and `numpy.save` write them.

    A file is one document, in `input_ids`, unless `eos` splits it.
    """

    class Config(IndexedSource.Config):
        dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = (
            pydantic.Field(None, description="The type of the ids, where a file has no header.")
        )
        eos: Natural | None = pydantic.Field(
            None, description="The id that ends a document. It stays in the document."
        )

    fields: Fields = {"input_ids": TOKENS}
    suffixes = (".bin", ".npy", ".tokens")

    def units(self) -> list[Unit]:
        units = super().units()
        # Not only in `scan`: the cache may hold an index that took such bytes for ids.
        for file in (unit.files[0] for unit in units):
            if file.encoded or file.path.lower().endswith(SUFFIXES):
                refuse_compressed(file, file.read(0, 16))
        return units

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        file, eos = unit.files[0], self.config.eos
        tokens = find_tokens(file, self.config.dtype)
        field, size = Field("array", tokens.dtype, (None,)), np.dtype(tokens.dtype).itemsize
        if eos is None or not tokens.count:
            out.add(min(tokens.count, 1), {"input_ids": InFile(field, tokens.start, tokens.count)})
            return
        done = 0
        for ends in document_ends(file, tokens, eos):
            starts = np.concatenate([[done], ends[:-1]])
            out.add(
                len(ends), {"input_ids": InFile(field, tokens.start + starts * size, ends - starts)}
            )
            done = ends[-1]
