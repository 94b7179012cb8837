"""`paddle-trainer run` puts this folder on PYTHONPATH, so that each Python process of the job finds `sitecustomize`."""

import zlib  # noqa: F401  Paddle 2.6 crashes the process unless zlib is loaded before it.
from types import ModuleType

from paddle_trainer import ledger
from paddle_trainer.runtime.signals import relay_handlers, with_handlers_held_back


def before_paddle() -> None:
    try:
        from wrapt import register_post_import_hook
    except Exception as error:
        _give_up(error)
    else:
        register_post_import_hook(_after_paddle, "paddle")


def _after_paddle(_: ModuleType) -> None:
    relay_handlers()
    with_handlers_held_back(_start_tracing)


def _start_tracing() -> None:
    try:
        from paddle_trainer.session.tracer import trace_this_process
        from paddle_trainer.training.retrofit import trace_upstream_trainers
    except Exception as error:
        _give_up(error)
    else:
        ledger.note_reason(ledger.NO_MODEL)
        trace_upstream_trainers()
        trace_this_process()


def _give_up(error: Exception) -> None:
    """The job's Python may have other versions than ours of anything, and its `import paddle` must not fail for it."""
    if isinstance(error, ImportError):
        ledger.note_reason(f"the job's Python cannot import {error.name}. Install paddle-trainer there")
    else:
        ledger.note_reason(f"paddle-trainer does not load in the job's Python ({type(error).__name__}: {error})")
