# Pretraining on raw text, which is read, tokenized and packed as the run goes.
# `pretrain.py --spec pipelines/stream.yaml` trains on it.
# `python pipelines/make_data.py` makes its data.

seed: 1234
vars:
  base: data/crawl    # Or a URL: https://..., s3://..., hf://datasets/...
  tokenizer: data/tokenizer
  length: 128
  eos: 256

stages:
  # Files come in a new order on each pass, and the next blocks of two of them are shuffled together.
  web: {type: jsonl, path: "${vars.base}/train-{00..23}.jsonl.gz", fields: [text], stream: true, shuffle: {blocks: 2}}
  again: {type: repeat, input: web}    # Lanes need an endless input.
  ids: {type: tokenize, input: again, tokenizer: "${vars.tokenizer}"}
  rows: {type: pack, input: ids, length: "${vars.length}", eos: "${vars.eos}", overlap: 1}
  shuffled: {type: shuffle, input: rows, window: 32}
  batches: {type: batch, input: shuffled, size: 8}
  labelled: {type: collate, input: batches, labels: shift, source_ids: true}
  # On 1, 2, 3 or 6 ranks, no text is tokenized by two of them.
  lanes: {type: lanes, input: labelled, count: 6}
  train: {type: to_device, input: lanes}

  # Validation has a small file of its own, which is indexed, and tokenized once.
  valid_web: {type: jsonl, path: "${vars.base}/valid.jsonl.gz", fields: [text]}
  valid_ids: {type: tokenize, input: valid_web, tokenizer: "${vars.tokenizer}"}
  valid_cached: {type: cache, input: valid_ids}
  valid_rows: {type: pack, input: valid_cached, length: "${vars.length}", eos: "${vars.eos}", overlap: 1}
  valid_batches: {type: batch, input: valid_rows, size: 8}
  valid_labelled: {type: collate, input: valid_batches, labels: shift, source_ids: true}
  valid: {type: to_device, input: valid_labelled}

output: train

runner:
  outputs:
    valid: {uneven: pad}    # Every row counts once, on any number of ranks.

expect:
  steps: 60    # How far `feedline plan` goes.
