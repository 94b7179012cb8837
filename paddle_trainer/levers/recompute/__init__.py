"""`recompute_layers`: gradient checkpointing for any model with repeated blocks."""
