# Speech in ten languages, from one NeMo manifest over tars. Needs feedline[audio].
# `python pipelines/make_data.py` makes its data.

seed: 1234

stages:
  manifest: {type: jsonl, path: data/languages/manifest.jsonl, shuffle: true}
  tars: {type: webdataset, path: "data/languages/audio_{0..3}.tar"}
  # The name 0_1.wav finds the sample 0_1. Only delivered recordings are read.
  clips: {type: join, input: manifest, other: tars, key: audio_filepath, other_key: __key__}
  usable: {type: filter, input: clips, field: duration, min: 0.5}
  # Equal seconds for each language. Add `weights` or `temperature` for another mix.
  mix: {type: blend_by, input: usable, key: lang, unit: tokens, length_field: duration,
        on_exhausted: repeat}
  batches: {type: bucketize, input: mix, length_field: duration, budget: 16, window: 100}
  epoch: {type: take, input: batches, count: 40}
  sound: {type: decode, input: epoch, field: wav, to: audio, sample_rate: 16000}
  train: {type: to_device, input: sound}
