"""Forecasts a step's memory from a few small probes. It knows Paddle, but no trainer."""

import paddle_trainer.capture  # noqa: F401 - explains a missing or broken Paddle
