# A spec made of three choices. From the top of the repository, after `feedline init demo`:
#
#   feedline run configs/train.yaml data=code batching=best_fit vars.length=512
defaults:
  - data: both
  - mixture: by_tokens
  - batching: packed
  - _self_

seed: 1234
# From the launch folder, so that it is the same for experiments and inside @hydra.main.
root: ${hydra:runtime.cwd}/demo/data

vars:
  length: 2048
  rows: 16
  steps: 200

stages:
  epoch: {type: take, input: batches, count: "${vars.steps}"}
  train: {type: to_device, input: epoch, device: auto}

output: train
