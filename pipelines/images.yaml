# Image classification on skewed classes, with equally many of each class in every batch.
# `python pipelines/make_data.py` makes its data.

seed: 1234
vars:
  batch_size: 24    # A multiple of the number of classes.
  classes: [circle, square, triangle]
  normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

stages:
  photos: {type: image_folder, path: data/shapes/train, classes: "${vars.classes}"}
  # It shuffles within each class, and repeats the small ones until the largest is spent.
  balanced:
    type: stratify
    input: photos
    key: label
    mode: equal
    on_exhausted: repeat
    batch_size: ${vars.batch_size}
  pixels:
    {type: decode, input: balanced, field: image, random_resized_crop: 32, scale: [0.5, 1], flip: true}
  batches: {type: batch, input: pixels, size: "${vars.batch_size}"}
  # Pixels cross to the device as bytes, and become floats there.
  train: {type: to_device, input: batches, normalize: "${vars.normalize}"}

  valid_photos: {type: image_folder, path: data/shapes/valid, classes: "${vars.classes}"}
  valid_pixels: {type: decode, input: valid_photos, field: image, resize: 36, center_crop: 32}
  valid_batches: {type: batch, input: valid_pixels, size: "${vars.batch_size}"}
  valid: {type: to_device, input: valid_batches, normalize: "${vars.normalize}"}

output: train

runner:
  outputs:
    valid: {uneven: pad}
