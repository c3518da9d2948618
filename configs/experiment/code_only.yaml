# @package _global_
defaults:
  - /train
  - _self_
  - override /data: code
  - override /batching: best_fit

expect:
  padding: {max: 0.05}
