# @package data
# Documents are joined and cut into full rows.
stages:
  rows_<split>: {type: pack, input: mix_<split>, length: "${model.context}", eos: 256, overlap: 1}
  batches_<split>: {type: batch, input: rows_<split>, size: "${rows}"}
