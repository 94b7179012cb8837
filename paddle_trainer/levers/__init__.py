"""The ways to make a step fit in memory with the same gradient. Each has a folder."""
