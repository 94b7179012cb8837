"""Runs a trainer's batches as micro-batches. The splitting and the weights come from `paddle_trainer.microbatch`."""
