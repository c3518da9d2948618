# @package _global_
# The data's weights are shares of tokens, and hold at every point of the run.
stages:
  mix: {type: blend, unit: tokens, on_exhausted: repeat}
