# @package _global_
defaults:
  - /train
  - _self_

vars: {length: 16384, rows: 2}

expect:
  tokens: {min: 6e6}
