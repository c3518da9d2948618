# @package _global_
# Documents are joined and cut into full rows. Nothing is padded.
stages:
  rows: {type: pack, input: mix, length: "${vars.length}", eos: 256}
  batches: {type: batch, input: rows, size: "${vars.rows}"}
