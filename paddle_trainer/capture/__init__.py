"""Measures memory and time. It knows Paddle, but no trainer."""

import paddle_trainer.compat  # noqa: F401 - explains a missing or broken Paddle
