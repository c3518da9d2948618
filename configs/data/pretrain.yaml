# The outputs `train` and `valid`. The mixture's file gives the set `used`, and the batching's
# gives the stages `batches_<split>`.
defaults:
  - catalogue
  - _self_

seed: ${seed}

each:
  split:
    train: {slice: [0, 0.98], shuffle: true, on_exhausted: repeat}
    valid: {slice: [0.98, 1], shuffle: false, on_exhausted: continue}

stages:
  <corpus>_<split>:
    type: megatron
    path: <corpus.path>
    slice: <split.slice>
    shuffle: <split.shuffle>
  mix_<split>:
    type: blend
    weights: {<used>_<split>: <used.weight>}
    unit: tokens
    on_exhausted: <split.on_exhausted>
  labelled_<split>: {type: collate, input: batches_<split>, labels: shift}
  <split>: {type: to_device, input: labelled_<split>, device: auto}

output: train

runner:
  outputs:
    valid: {uneven: pad}

expect:
  steps: ${steps}
