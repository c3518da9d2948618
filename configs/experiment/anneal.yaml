# @package _global_
# The mix moves evenly from mostly code to mostly prose.
defaults:
  - override /mixture: balanced

data:
  stages:
    mix_train:
      linear: true
      schedule:
        - {at: 400_000, weights: {code_train: 0.3, prose_train: 0.7}}
