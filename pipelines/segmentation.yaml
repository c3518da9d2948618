# Semantic segmentation: each mask keeps its class numbers, and moves with its image.
# `python pipelines/make_data.py` makes its data.

seed: 1234

stages:
  # Each line has the paths of an image and of its mask.
  scenes: {type: jsonl, path: data/scenes/train.jsonl, shuffle: true}
  pixels:
    type: decode
    input: scenes
    field: image
    masks: [mask]
    random_resized_crop: 32
    scale: [0.5, 1]
    flip: true
  batches: {type: batch, input: pixels, size: 8}
  train:
    type: to_device
    input: batches
    normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
