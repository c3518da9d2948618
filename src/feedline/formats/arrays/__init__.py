"""Arrays, tensors and pickled batches."""
