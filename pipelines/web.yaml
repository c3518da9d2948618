# Web text, filtered by a quality score and mixed by language. Needs feedline[text].
# `python pipelines/make_data.py` makes its data.

seed: 1234

stages:
  pages: {type: jsonl, path: data/crawl.jsonl, shuffle: true}
  good: {type: filter, input: pages, where: "score >= 2.5"}
  ids: {type: tokenize, input: good, tokenizer: data/tokenizer}
  stored: {type: cache, input: ids}
  # Each language's share goes by the square root of its number of pages.
  mix: {type: blend_by, input: stored, key: language, temperature: 2, on_exhausted: repeat}
  rows: {type: pack, input: mix, length: 128, eos: 256}
  batches: {type: batch, input: rows, size: 8}
  epoch: {type: take, input: batches, count: 40}
  labelled: {type: collate, input: epoch, labels: shift}
  train: {type: to_device, input: labelled}
