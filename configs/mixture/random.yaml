# @package _global_
# Each document's source is drawn by the data's weights.
stages:
  mix: {type: random_mix, on_exhausted: repeat}
