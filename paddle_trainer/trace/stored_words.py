"""The few sentences that a trace holds. They are stored the same way in any language, and read in the reader's.

A note is stored in English, which is also its key in the catalogue. A refusal is stored as its template and figures.
"""

from numbers import Integral, Real
from typing import Any

from paddle_trainer.language import Phrase, Words, current_language, speaking, translate
from paddle_trainer.trace.records import Failure, Note

NO_LAYERS_UNDER_TO_STATIC = Phrase(
    "Layers are not measured under to_static, which would compile the hooks into the program."
)
NO_LAYERS_IN_MIXED_SCHEDULE = Phrase(
    "Layers are not measured under a pipeline parallel schedule that mixes forward and backward."
)
NO_LAYERS_WITHOUT_COUNTERS = Phrase("Layers are not measured, because Paddle does not count this device's memory.")
NO_LAYERS_WHILE_OFFLOADING = Phrase("Layers are not measured, because tensors were offloaded in that step.")
NO_LAYERS_CALLED = Phrase("Layers are not measured, because the step called none of the model's with gradients on.")
NO_LINES_UNDER_DEBUGGER = Phrase("Lines are not measured while a debugger, a profiler or coverage is tracing.")
NO_LINES_AFTER_INTERRUPTION = Phrase("Lines are not measured in a pass that a debugger or a signal has interrupted.")
NO_LINES_IN_LONG_PASS = Phrase("Lines are not measured in a pass that runs too many of them.")
ONLY_IN_FORMAT_1_0 = (  # they stand here so that the catalogue keeps them
    Phrase("Layers are not measured, because the training step called none of the model's."),
    Phrase(
        "Layers are not measured under pipeline parallel, where waiting for the device in the middle of a pass could "
        "block the ranks."
    ),
    Phrase("Layers are not measured under sharding stage 3, whose gathered parameters would pass for activations."),
)
_LONGEST_NOTE_IN_A_SLOT = 128
_LONGEST_REFUSAL = 10_000  # a damaged trace must not make a template that fills the memory


def note_of(topic: str, phrase: Phrase) -> Note:
    return Note(topic=topic, message=in_english(phrase))


def note_that_writing_stopped(reason: str | None) -> Note:
    return Note(topic="trace", message=in_english(_writing_stopped(reason))[:_LONGEST_NOTE_IN_A_SLOT])


def note_of_zeros(size: int) -> Note:
    return Note(topic="zeros", message=in_english(_zeros(size)), bytes=size)


def note_in_words(note: Note) -> str:
    """Say a note in the current language. One that this release does not know stays in English."""
    if note.topic == "zeros" and note.bytes:
        return str(_zeros(note.bytes))
    before_the_reason = in_english(_writing_stopped(None))
    if note.message.startswith(before_the_reason):
        return str(_writing_stopped(note.message.removeprefix(before_the_reason)))
    return note.message and translate(note.message)  # for "", gettext gives the catalogue's header


def _writing_stopped(reason: str | None) -> Phrase:
    return Phrase("Writing stopped while the run went on: {reason}", reason=reason)


def _zeros(size: int) -> Phrase:
    return Phrase("{size:bytes} of the trace are zeros, as after a crash on NFS. Their records are missing.", size=size)


def in_english(phrase: Phrase) -> str:
    """Word a phrase for a trace, which is the same whatever the language."""
    with speaking("en"):
        return str(phrase)


def stored_refusal(words: str) -> tuple[str, dict[str, Any] | None]:
    """Return a `Failure`'s `refusal` and `refusal_phrase`."""
    if isinstance(words, Words):
        return in_english(words.phrase), _as_data(words)
    return words, None


def refusal_in_words(failure: Failure) -> str | None:
    """Say a failure's refusal in the current language."""
    if failure.refusal_phrase is None or current_language() == "en":
        return failure.refusal
    try:
        return str(_from_data(failure.refusal_phrase))
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):  # damaged, or of a later release
        return failure.refusal


def _as_data(figure: object) -> Any:
    match figure:
        case Words():
            return _as_data(figure.phrase)
        case Phrase():
            figures = {name: _as_data(value) for name, value in figure.figures.items()}
            return {"template": figure.template, "figures": figures}
        case list() | tuple():
            return [_as_data(item) for item in figure]
        case None | bool():
            return figure
        case Integral():
            return int(figure)
        case Real():
            return float(figure)
    return str(figure)


def _from_data(data: Any) -> object:
    if isinstance(data, list):
        return [_from_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    template = data["template"]
    figures = {name: _from_data(value) for name, value in dict(data["figures"]).items()}
    if len(str(template)) + len(str(figures)) > _LONGEST_REFUSAL:
        raise ValueError(template)
    if not isinstance(template, str):
        singular, plural = template
        template = singular, plural
    return str(Phrase(template, **figures))
