# @package _global_
# The data's weights are shares of documents, in Megatron's order.
stages:
  mix: {type: blend, unit: items, on_exhausted: repeat}
