"""The parts of the `tokenize` stage."""
