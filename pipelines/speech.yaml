# Speech recognition: recordings of like duration, up to 30 seconds a batch. Needs feedline[audio].
# `python pipelines/make_data.py` makes its data.

seed: 1234

stages:
  # A NeMo manifest: each line has audio_filepath, duration and text.
  clips: {type: jsonl, path: data/speech/manifest.jsonl, shuffle: true}
  # These two plan with the manifest's durations, and open no recording.
  usable: {type: filter, input: clips, field: duration, min: 0.5, max: 20}
  batches: {type: bucketize, input: usable, length_field: duration, budget: 30}
  sound: {type: decode, input: batches, field: audio_filepath, to: audio, sample_rate: 16000}
  train: {type: to_device, input: sound}

expect:
  padding: {max: 0.2}
