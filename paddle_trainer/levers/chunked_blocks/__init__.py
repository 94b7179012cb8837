"""`block_chunk_size`: the MLP and the attention of upstream's blocks, a few tokens at a time."""
