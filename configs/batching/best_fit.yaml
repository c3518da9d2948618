# @package data
# Documents that fit a row stay whole.
stages:
  rows_<split>:
    type: pack
    input: mix_<split>
    length: ${model.context}
    eos: 256
    method: best_fit
    too_long: split
  batches_<split>: {type: batch, input: rows_<split>, size: "${rows}"}
