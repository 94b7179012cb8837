"""Finds out whether a stream can carry the user's language."""

from paddle_trainer.language.choice import current_language

_SIMPLIFIED_CHINESE = "显存"


def encoding_of(stream: object) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def language_for(stream: object) -> str:
    """Return the current language, or English where Chinese would come out as escapes, as in ASCII or cp1252."""
    try:
        _SIMPLIFIED_CHINESE.encode(encoding_of(stream))
    except UnicodeEncodeError:
        return "en"
    return current_language()
