"""Phrases that the findings and the reports share."""

from collections.abc import Sequence

from paddle_trainer.analysis.figures import Finding, Headroom
from paddle_trainer.analysis.headroom import limit_name
from paddle_trainer.units import format_bytes

_STAGES = {"eval": "evaluation", "test": "prediction"}
_PHASES = {
    "data": "while loading data",
    "forward_backward": "in forward or backward",
    "optimizer": "in the optimizer",
    "other": "between phases",
    "log": "while logging",
    "save": "while saving",
}


def stage_name(stage: str) -> str:
    return _STAGES.get(stage, stage)


def describe_place(stage: str, step: int, phase: str) -> str:
    if stage == "init" or (stage == "train" and not step):
        return "before the first step"
    within = _PHASES.get(phase, f"in {phase}")
    if stage == "train":
        return f"at step {step:,}, {within}"
    return f"during {stage_name(stage)}{f' after step {step:,}' if step else ''}, {within}"


def describe_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def describe_room(room: Headroom) -> str:
    return f"{format_bytes(room.free_bytes)} free of {format_bytes(room.limit_bytes)} {limit_name(room.kind)}"


def advice_after(earlier: Sequence[Finding], finding: Finding) -> str:
    """One cause can raise several findings, and its remedy is worth reading only once."""
    first = next((other for other in earlier if other.advice and other.advice in finding.advice), None)
    return finding.advice.replace(first.advice, f"Follow the advice for {first.id}.") if first else finding.advice


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
