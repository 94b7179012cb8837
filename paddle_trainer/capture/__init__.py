"""Measures memory and time. It knows Paddle, but no trainer."""

from paddle_trainer.installation import explained_imports

with explained_imports("paddle"):
    import paddle  # noqa: F401 - so that a missing or broken Paddle is explained once, for the whole package
