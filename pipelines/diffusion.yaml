# Text to image: captioned images in aspect buckets, so that each batch has one shape.
# `python pipelines/make_data.py` makes its data.

seed: 1234

stages:
  shards: {type: webdataset, path: data/tars/*.tar, shuffle: true}
  # Reads each image's header once, and stores width, height and the nearest shape.
  sized: {type: measure, input: shards, field: jpg, shapes: [[32, 32], [28, 36], [36, 28]]}
  large: {type: filter, input: sized, field: width, min: 42}
  batches: {type: group_batch, input: large, key: shape, size: 16}
  pixels: {type: decode, input: batches, field: jpg, to: image, fit: shape}
  words: {type: decode, input: pixels, field: txt, to: caption}
  # From -1 to 1, as most autoencoders expect.
  train: {type: to_device, input: words, normalize: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}}
