vocab_size: 257
width: 128
context: 1024
