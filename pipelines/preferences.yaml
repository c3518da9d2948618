# Preference pairs, for DPO or a reward model. Needs feedline[text].
# `python pipelines/make_data.py` makes its data.

seed: 1234
vars:
  tokenizer: data/tokenizer    # A folder, or a name on the Hugging Face hub.

stages:
  # Each line is {"chosen": [MESSAGES], "rejected": [MESSAGES]}, both with the prompt.
  pairs: {type: jsonl, path: data/pairs.jsonl, fields: [chosen, rejected], shuffle: true}
  chosen:
    {type: tokenize, input: pairs, field: chosen, prefix: chosen, tokenizer: "${vars.tokenizer}"}
  rejected:
    {type: tokenize, input: chosen, field: rejected, prefix: rejected, tokenizer: "${vars.tokenizer}"}
  stored: {type: cache, input: rejected}

  # The budget holds for both sides together, padding included.
  batches:
    type: bucketize
    input: stored
    length_field: [chosen_input_ids, rejected_input_ids]
    budget: 2048
    too_long: drop
  train: {type: to_device, input: batches}
