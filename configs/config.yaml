# A training run, with its data pipeline under `data`. From the top of the repository:
#
#   feedline init demo
#   python configs/train.py mixture=code_only +experiment=long_context
#   feedline plan configs/config.yaml --key data +experiment=anneal
defaults:
  - model: tiny
  - data: pretrain
  - mixture: balanced
  - batching: packed
  - cluster: laptop
  - _self_

seed: 1234
steps: 100
rows: 16
lr: 3e-3
