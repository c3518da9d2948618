# Chat fine-tuning: whole conversations packed into rows, with labels on the assistant's turns.
# Needs feedline[text].
# `python pipelines/make_data.py` makes its data.

seed: 1234
vars:
  tokenizer: data/tokenizer    # A folder, or a name on the Hugging Face hub.

stages:
  # Each line is {"messages": [{"role": "user", "content": "..."}, ...]}.
  chats: {type: jsonl, path: data/chats.jsonl, shuffle: true}
  ids: {type: tokenize, input: chats, field: messages, tokenizer: "${vars.tokenizer}"}
  # Packing plans with lengths, so tokenize once and keep the result.
  stored: {type: cache, input: ids}

  # `flat` joins a batch into one row with no padding, and marks where each conversation starts.
  rows:
    {type: pack, input: stored, length: 512, method: best_fit, too_long: truncate, boundaries: flat}
  # best_fit gives the rows of the longest conversations first.
  shuffled: {type: shuffle, input: rows}
  batches: {type: batch, input: shuffled, size: 4}
  train: {type: to_device, input: batches}
