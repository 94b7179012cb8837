"""Forecasts the memory of a model too large to load, from its configuration alone."""
