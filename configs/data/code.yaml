# @package _global_
stages:
  code: {type: megatron, path: code, shuffle: true}
  mix:
    weights: {code: 1}
