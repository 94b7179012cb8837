"""`block_chunk_size`."""
