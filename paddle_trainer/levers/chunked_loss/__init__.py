"""`loss_chunk_size`: a language model makes its logits a few tokens at a time."""
