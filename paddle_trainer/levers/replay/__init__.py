"""Runs a block again in backward, as it ran in forward."""
