"""Shows a summary to people. Nothing here imports Paddle."""
