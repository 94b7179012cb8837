"""Phrases that the findings and the reports share."""

from collections.abc import Sequence

from paddle_trainer.analysis.figures import DEVICE, Finding, Headroom
from paddle_trainer.units import format_bytes

_STAGES = {"eval": "evaluation", "test": "prediction"}
_LIMITS = {
    DEVICE: "device memory",
    "physical": "physical memory",
    "cgroup": "cgroup limit",
    "rlimit_as": "address space (ulimit -v)",
    "rlimit_data": "data limit (ulimit -d)",
}
_PHASES = {
    "data": "while loading data",
    "forward_backward": "in forward or backward",
    "optimizer": "in the optimizer",
    "other": "between phases",
    "log": "while logging",
    "save": "while saving",
    "callback": "in a callback",
}


def limit_name(kind: str) -> str:
    return _LIMITS.get(kind, kind)


def stage_name(stage: str) -> str:
    return _STAGES.get(stage, stage)


def describe_place(stage: str, step: int, phase: str) -> str:
    if phase == "load":
        return f"while loading {f'the best checkpoint, after step {step:,}' if step else 'a checkpoint to resume'}"
    if stage == "init":
        return "while loading the first batch" if phase == "data" else "while building or loading the model"
    if stage == "train" and not step:
        return "before the first step" + ", in a callback" * (phase == "callback")
    within = _PHASES.get(phase, f"in {phase}")
    if stage == "train":
        return f"at step {step:,}, {within}"
    return f"during {stage_name(stage)}{f' after step {step:,}' if step else ''}, {within}"


def describe_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def describe_logits(shape: Sequence[int], words: int, size: int) -> str:
    return f"The logits, {describe_shape(shape)} x {words:,}, take {format_bytes(size)}, and the loss holds two copies."


def describe_room(room: Headroom) -> str:
    return f"{format_bytes(room.free_bytes)} free of {format_bytes(room.limit_bytes)} {limit_name(room.kind)}"


def in_words(identifier: str) -> str:
    return identifier.replace("_", " ")


def advice_after(earlier: Sequence[Finding], finding: Finding) -> str:
    """One cause can raise several findings, and its remedy is worth reading only once."""
    said = {remedy.text: in_words(other.id) for other in reversed(earlier) for remedy in other.remedies}
    texts = (f"Follow the advice for {said[one.text]}." if one.text in said else one.text for one in finding.remedies)
    return " ".join(dict.fromkeys(texts))


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
