"""The phrases that several findings and the reports share."""

from paddle_trainer.analysis.figures import Headroom
from paddle_trainer.analysis.wording import Message, say
from paddle_trainer.trace.records import Frame

_PHASES_WITH_A_PHRASE = ("data", "forward_backward", "optimizer", "other", "log", "save", "callback")


def place_phrase(stage: str, step: int, phase: str) -> Message:
    """Say where in a run something happened, as in "at step 7, in backward"."""
    if phase == "load" and step:
        return Message("place.loading_best", step=step)
    if phase == "load":
        return Message("place.resuming")
    if stage == "init" and phase == "data":
        return Message("place.first_batch")
    if stage == "init":
        return Message("place.building")
    return _place_in_stage(stage, step, phase)


def _place_in_stage(stage: str, step: int, phase: str) -> Message:
    if stage == "test" and phase == "other" and not step:  # most calls of a service leave no position
        return Message("place.predicting")
    within = Message("phase", phase=phase)
    if phase in _PHASES_WITH_A_PHRASE:
        within = Message(f"phase.{phase}")
    if stage != "train" and step:
        return Message("place.stage_after_step", stage=stage, step=step, within=within)
    if stage != "train":
        return Message("place.stage", stage=stage, within=within)
    if step:
        return Message("place.step", step=step, within=within)
    if phase == "callback":
        return Message("place.callback_before_training")
    return Message("place.before_training")


def line_phrase(line: Frame | None, *, after_comma: bool) -> Message | None:
    """Say on which line something happened, if that is known."""
    if line is None:
        return None
    if after_comma:
        return Message("then_in_line", line=line)
    return Message("in_line", line=line)


def room_phrase(room: Headroom) -> Message:
    return Message("room", free=room.free_bytes, limit=room.limit_bytes, kind=room.kind)


def describe_place(stage: str, step: int, phase: str) -> str:
    return say(place_phrase(stage, step, phase))


def limit_name(kind: str) -> str:
    return say(Message("limit", kind=kind))
