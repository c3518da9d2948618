# @package _global_
# The mix moves evenly from mostly code to mostly prose over the first six million tokens.
defaults:
  - /train
  - _self_

stages:
  mix:
    linear: true
    schedule:
      - {at: 6e6, weights: {code: 0.3, prose: 0.7}}

expect:
  sources:
    prose: {share: {min: 0.45, max: 0.6}}
