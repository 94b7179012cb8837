"""Advises shorter samples, with a length for a program that has a setting for it."""

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.findings.diagnosis import Advice

_ROWS_OF_TOKENS = 2  # dimensions


def shorten_rows(digest: Digest, shape: tuple[int, ...] | None, key: str = "shorten_rows") -> Advice:
    """Advise half the length of a batch of this shape."""
    return Advice(key, by_setting=cap_length(digest, shape, share=0.5))


def cap_length(digest: Digest, shape: tuple[int, ...] | None, share: float = 1) -> Advice | None:
    """Advise a limit on each sample that keeps a batch's rows within this share of their length."""
    if shape is None or len(shape) != _ROWS_OF_TOKENS:
        return None
    length = shape[-1] * share
    if digest.argument("padding_free"):  # then one row has all the samples of a batch
        length /= max(digest.argument("per_device_train_batch_size"), 1)
    if length < 1:
        return None
    return Advice("cap_length", {"max_seq_len": int(length)})
