# Images with captions, from two sets of WebDataset shards on a disk or a server.
# `python pipelines/make_data.py` makes its data.

seed: 1234
vars:
  base: data/tars    # Or a URL: https://..., s3://...

stages:
  # Shards come in a new order on each pass, and the samples of four at a time are shuffled.
  crawled: {type: webdataset, path: "${vars.base}/crawled-{000..005}.tar", shuffle: {blocks: 4}}
  curated: {type: webdataset, path: "${vars.base}/curated-{000..001}.tar", shuffle: {blocks: 4}}

  # One sample in three is curated, however small that set is. `take` ends the epoch.
  mix: {type: blend, weights: {crawled: 2, curated: 1}, on_exhausted: repeat}
  images: {type: decode, input: mix, field: jpg, to: image, resize: 32, center_crop: 32}
  captions: {type: decode, input: images, field: txt, to: caption}
  batches: {type: batch, input: captions, size: 24}
  epoch: {type: take, input: batches, count: 15}
  train: {type: to_device, input: epoch}

runner:
  on_error: skip      # A broken image becomes filler, which `is_filler` marks.
  cache_limit: 10GB   # For downloads.
