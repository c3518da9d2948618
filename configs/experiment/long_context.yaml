# @package _global_
defaults:
  - override /batching: best_fit

rows: 2
model: {context: 4096}
data:
  expect: {padding: {max: 0.05}}
