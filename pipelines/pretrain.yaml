# LLM pretraining: a scheduled blend, shuffled rows, a validation split and loss by source.
# pretrain.py trains on it.
# `python pipelines/make_data.py` makes its data.

seed: 1234
vars: {length: 128, eos: 256, cut: 0.98}

# A stage with <corpus> in its name is written once for each corpus.
each:
  corpus:
    web:  {path: data/web, start: 0.7, end: 0.3}
    code: {path: data/code, start: 0.2, end: 0.3}
    math: {path: data/math, start: 0.1, end: 0.4}

stages:
  # The last 2% of each corpus is held out.
  <corpus>: {type: megatron, path: <corpus.path>, slice: [0, "${vars.cut}"], shuffle: true}
  valid_<corpus>: {type: megatron, path: <corpus.path>, slice: ["${vars.cut}", 1]}

  # Shares of tokens, which move from web to math between the last two entries.
  # `at` counts tokens on all ranks. A corpus that runs out starts again, so the mix never ends.
  mix:
    type: blend
    unit: tokens
    on_exhausted: repeat
    linear: true
    schedule:
      - {at: 0, weights: {<corpus>: <corpus.start>}}
      - {at: 100_000, weights: {<corpus>: <corpus.start>}}
      - {at: 150_000, weights: {<corpus>: <corpus.end>}}

  # With the overlap, every position has a next token for its label.
  rows: {type: pack, input: mix, length: "${vars.length}", eos: "${vars.eos}", overlap: 1}
  # This parts the rows of a long document. Keep the window short beside the schedule's steps.
  shuffled: {type: shuffle, input: rows, window: 128}
  batches: {type: batch, input: shuffled, size: 8}
  labelled: {type: collate, input: batches, labels: shift, source_ids: true}
  train: {type: to_device, input: labelled}

  valid_mix: {type: concat, inputs: [valid_<corpus>]}
  valid_rows: {type: pack, input: valid_mix, length: "${vars.length}", eos: "${vars.eos}", overlap: 1}
  valid_batches: {type: batch, input: valid_rows, size: 8}
  valid_labelled: {type: collate, input: valid_batches, labels: shift, source_ids: true}
  valid: {type: to_device, input: valid_labelled}

output: train

runner:
  outputs:
    valid: {uneven: pad}    # Every row counts once, on any number of ranks.

# `feedline plan` goes this far, and fails if an edit repeats a corpus too often.
expect:
  steps: 200
  sources:
    math: {passes: {max: 4}}
