"""Figures of single records, any of which may be missing."""

from msgspec.structs import astuple

from paddle_trainer.trace.records import Step, Usage


def peak_of(usage: Usage | None) -> int | None:
    return usage.peak if usage else None


def step_wall(step: Step) -> int | None:
    return sum(astuple(step.times)) if step.times else step.wall


def step_peak(step: Step) -> int | None:
    return max(astuple(step.peaks)) if step.peaks else None


def highest(*sizes: int | None) -> int | None:
    return max((size for size in sizes if size is not None), default=None)
