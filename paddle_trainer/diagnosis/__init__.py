"""Proves the figures on the user's own hardware, for `paddle-trainer doctor`."""
