"""What the operating system knows: resident memory, limits, workers, processes. Nothing here imports Paddle."""
