"""Marks an error as our refusal of a job. Its words then go into the trace, which keeps no other error's message."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from paddle_trainer.language import Words

E = TypeVar("E", bound=BaseException)
_WORDS = "_paddle_trainer_refusal"


def as_refusal(error: E, words: str | None = None) -> E:
    """Mark an error. The words, which are its message by default, must quote nothing of the program's data."""
    vars(error)[_WORDS] = words or _message_of(error)
    return error


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Mark what the block raises, if it is of a class of ours."""
    try:
        yield
    except Exception as error:
        if type(error).__module__.startswith(f"{__package__}."):
            as_refusal(error)
        raise


def refusal_in(error: BaseException) -> str | None:
    """Return the words of a refusal, also if the program has raised an error of its own from it."""
    for each in (error, error.__cause__):
        if each is not None and _WORDS in vars(each):
            words: str = vars(each)[_WORDS]
            return words
    return None


def _message_of(error: BaseException) -> str:
    """Like `str`, but the message keeps its phrase."""
    if len(error.args) == 1 and isinstance(error.args[0], Words):
        return error.args[0]
    return str(error)
