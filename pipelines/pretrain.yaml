# LLM pretraining: a scheduled blend, shuffled rows, a validation split and loss by source.
# pretrain.py trains on it.
# `python pipelines/make_data.py` makes its data.

seed: 1234
vars: {length: 128, eos: 256}

stages:
  # The last 2% of each corpus is held out.
  web:  {type: megatron, path: data/web, slice: [0, 0.98], shuffle: true}
  code: {type: megatron, path: data/code, slice: [0, 0.98], shuffle: true}
  math: {type: megatron, path: data/math, slice: [0, 0.98], shuffle: true}

  # Shares of tokens, which move from web to math between the last two entries.
  # `at` counts tokens on all ranks. A corpus that runs out starts again, so the mix never ends.
  mix:
    type: blend
    unit: tokens
    on_exhausted: repeat
    linear: true
    schedule:
      - {at: 0, weights: {web: 0.7, code: 0.2, math: 0.1}}
      - {at: 100_000, weights: {web: 0.7, code: 0.2, math: 0.1}}
      - {at: 150_000, weights: {web: 0.3, code: 0.3, math: 0.4}}

  # With the overlap, every position has a next token for its label.
  rows: {type: pack, input: mix, length: "${vars.length}", eos: "${vars.eos}", overlap: 1}
  # This parts the rows of a long document. Keep the window short beside the schedule's steps.
  shuffled: {type: shuffle, input: rows, window: 128}
  batches: {type: batch, input: shuffled, size: 8}
  labelled: {type: collate, input: batches, labels: shift, source_ids: true}
  train: {type: to_device, input: labelled}

  valid_web:  {type: megatron, path: "${stages.web.path}", slice: [0.98, 1]}
  valid_code: {type: megatron, path: "${stages.code.path}", slice: [0.98, 1]}
  valid_math: {type: megatron, path: "${stages.math.path}", slice: [0.98, 1]}
  valid_mix: {type: concat, inputs: [valid_web, valid_code, valid_math]}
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
