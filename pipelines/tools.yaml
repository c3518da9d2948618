# Teaching a model to call tools: its calls and answers have labels. Needs feedline[text].
# `python pipelines/make_data.py` makes its data.

seed: 1234
vars:
  tokenizer: data/tokenizer    # A folder, or a name on the Hugging Face hub.

stages:
  # Each line is {"system": "...", "tools": [SCHEMAS], "messages": [MESSAGES]}.
  chats: {type: jsonl, path: data/calls.jsonl, shuffle: true}
  ids:
    type: tokenize
    input: chats
    tokenizer: ${vars.tokenizer}
    field: messages
    system: system
    tools: tools
    max_length: 1024
    # Schemas are long, so a cut may leave nothing to train on. Stop if it does.
    no_labels: bad
  stored: {type: cache, input: ids}

  rows: {type: pack, input: stored, length: 1024, method: best_fit, boundaries: flat}
  shuffled: {type: shuffle, input: rows}
  batches: {type: batch, input: shuffled, size: 4}
  train: {type: to_device, input: batches}
