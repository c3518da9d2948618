# A vision-language model: conversations packed into rows, with their images in step.
# Needs feedline[text].
# `python pipelines/make_data.py` makes its data.

seed: 1234

stages:
  # Each line has messages, and the path of an image or null.
  chats: {type: jsonl, path: data/vision/train.jsonl, shuffle: true}
  # Each <image> becomes a placeholder token for each of the 16 patches that the encoder gives.
  marked: {type: map, input: chats, fn: "vision:placeholders", args: {count: 16}, writes: [messages]}
  ids: {type: tokenize, input: marked, field: messages, tokenizer: data/tokenizer}
  stored: {type: cache, input: ids}
  pixels: {type: decode, input: stored, field: image, optional: true, resize: [32, 32]}

  # batch["image"][row] lists the row's images in the order of its conversations, with None for
  # those that have none. Cutting a conversation could cut its placeholders, so long ones are dropped.
  rows:
    type: pack
    input: pixels
    length: 256
    method: best_fit
    too_long: drop
    boundaries: rows
    carry: [image]
  shuffled: {type: shuffle, input: rows}
  batches: {type: batch, input: shuffled, size: 4}
  train: {type: to_device, input: batches}
