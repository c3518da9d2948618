# @package _global_
# Documents that fit a row stay whole, and segment_ids keep them apart.
stages:
  rows:
    type: pack
    input: mix
    length: ${vars.length}
    eos: 256
    method: best_fit
    too_long: split
    boundaries: rows
  batches: {type: batch, input: rows, size: "${vars.rows}"}
