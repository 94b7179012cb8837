"""`micro_batch_size`: a batch runs a few samples at a time."""
