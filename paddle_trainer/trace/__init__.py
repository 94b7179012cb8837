"""The trace file: its records, its writer and its reader. Nothing here imports Paddle."""
