"""Turns traces into summaries and findings. Nothing here imports Paddle."""
