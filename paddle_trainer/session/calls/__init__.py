"""Measures a program whose unit is a call: of a Paddle Inference predictor, or of a layer that only predicts."""
