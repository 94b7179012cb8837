"""The errors that we raise when memory has run out, in a form that code can read in any language."""

from collections import deque

_last_words: deque[str] = deque(maxlen=8)


# no message: Paddle's own wording, from which `compat.errors` reads the device and the size
def memory_error(device: str, why: str, requested: int = 0) -> MemoryError:
    """Frame an explanation as Paddle frames its own."""
    message = f"Out of memory error on {device}: {why}"
    if requested:
        message += f" Cannot allocate {requested} bytes more."
    return MemoryError(message)


def last_word(explanation: str) -> str:
    """Note an explanation to which a budget has nothing to add, and return it."""
    _last_words.append(explanation)
    return explanation


def has_last_word(error: Exception) -> bool:
    """Tell whether an error has such an explanation. Only the text is left of one that was raised in backward."""
    return any(explanation in str(error) for explanation in tuple(_last_words))
