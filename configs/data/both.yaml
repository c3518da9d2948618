# @package _global_
stages:
  code: {type: megatron, path: code, shuffle: true}
  prose: {type: megatron, path: prose, shuffle: true}
  mix:
    weights: {code: 0.7, prose: 0.3}
