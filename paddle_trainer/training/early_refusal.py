"""Checks a new trainer's arguments. A refusal leaves a trace, or its folder would show an earlier run instead."""

import contextlib

from paddle_trainer.refusals import refusal_in
from paddle_trainer.session.tracer import standing_aside
from paddle_trainer.training.adapter import TrainerAdapter


def check_arguments(adapter: TrainerAdapter) -> None:
    try:
        adapter.fitter.check()
    except Exception as error:
        if refusal_in(error) and not adapter.trainer.args.skip_memory_metrics:
            _record(adapter, error)
        raise


def _record(adapter: TrainerAdapter, error: Exception) -> None:
    with contextlib.ExitStack() as contexts:
        if adapter.takeover.is_on:
            contexts.enter_context(standing_aside(for_training=True))
        contexts.enter_context(adapter.tracker.holding("train"))
        adapter.session.fail(error)
