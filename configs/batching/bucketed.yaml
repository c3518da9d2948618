# @package _global_
# One document to a row, with documents of like length in each batch.
stages:
  batches: {type: bucketize, input: mix, budget: 32768, too_long: truncate}
