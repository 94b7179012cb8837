"""Takes a trainer's batches through the levers. Start reading at fitter.py."""
