# @package _global_
stages:
  prose: {type: megatron, path: prose, shuffle: true}
  mix:
    weights: {prose: 1}
