"""What a record may say of the program's own text."""

from typing import TypeVar

from paddle_trainer.trace.records import Record

R = TypeVar("R", bound=Record)


def redacted(record: R) -> R:
    """Every record passes here before any sink sees it."""
    return record
