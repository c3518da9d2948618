# Multi-task training from tensor shards that stay on the device. Each batch holds one task.
# `python pipelines/make_data.py` makes its data.

seed: 1234

stages:
  # Files named TASK_FIRST-LAST.*, each a matrix with the label in its last column.
  shards: {type: tensor_shards, path: data/tasks, shuffle: {blocks: 1}}
  # Tasks take turns in proportion to their rows, so all last to the end of the epoch. On several
  # ranks, set run_length to the world size, and they all train the same task in each step.
  batches: {type: group_batch, input: shards, key: group, size: 64, within_file: true}
  # Only the files being read are on the device. If all of them fit, use `resident: all`.
  train: {type: to_device, input: batches, resident: shard}
