"""Hugging Face's streaming at its best: whole columns go to the tokenizer, with no `map`."""

import itertools

import numpy as np
from datasets import load_dataset
from datasets.data_files import DataFilesList
from datasets.distributed import split_dataset_by_node
from tokenizers import Tokenizer

DOCUMENTS_AT_ONCE = 256, 1000, 4000
LENGTH, BATCH, EOS = 2048, 8, 50256


def batches(kind, urls, tokenizer, rank, ranks, documents):
    encode, held = Tokenizer.from_file(tokenizer).encode_batch_fast, np.empty(0, np.int64)
    kind = {"jsonl": "json"}.get(kind, kind)
    # Marked as found, or it would first start a download of each file to see that it exists.
    files = {"train": DataFilesList(urls, [(url,) for url in urls])}
    whole = load_dataset(kind, data_files=files, split="train", streaming=True).with_format("arrow")
    # Another rank's files on each pass, as under lanes.
    for turn in itertools.count(rank):
        for table in split_dataset_by_node(whole, turn % ranks, ranks).iter(documents):
            ids = held.tolist()
            for each in encode(table["text"].to_pylist()):
                ids += each.ids
                ids.append(EOS)
            ids = np.fromiter(ids, np.int64, len(ids))
            full, held = np.split(ids, [len(ids) - len(ids) % (BATCH * LENGTH)])
            yield from full.reshape(-1, BATCH, LENGTH)
