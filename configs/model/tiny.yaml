vocab_size: 257
width: 32
context: 256
