"""Runs a batch as micro-batches with the same gradient. Knows Paddle, but no trainer."""
