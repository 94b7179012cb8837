"""What differs between versions of Paddle and of the trainers, their private parts, and every patch of them."""

from paddle_trainer.installation import explained_imports

with explained_imports("paddle"):
    import paddle  # noqa: F401 - so that a missing or broken Paddle is explained, wherever it is first needed
