"""`paddle-trainer run` puts this folder on PYTHONPATH, so that each Python process of the job finds `sitecustomize`."""

import os
import zlib  # noqa: F401  Paddle 2.6 crashes the process unless zlib is loaded before it.
from importlib import import_module
from types import ModuleType

from paddle_trainer import ledger
from paddle_trainer.language import tr
from paddle_trainer.runtime.signals import relay_handlers, with_handlers_held_back


def before_paddle() -> None:
    """Arrange for tracing to start as soon as Paddle has been imported."""
    if _can_import("wrapt"):
        from wrapt import register_post_import_hook

        register_post_import_hook(_after_paddle, "paddle")


def _after_paddle(_: ModuleType) -> None:
    relay_handlers()
    with_handlers_held_back(_start_tracing)
    _start_budget()


def _start_tracing() -> None:
    if _can_import("paddle_trainer.session.tracer", "paddle_trainer.training.retrofit"):
        from paddle_trainer.session.tracer import trace_this_process
        from paddle_trainer.training.retrofit import trace_upstream_trainers

        ledger.note_reason(ledger.NO_MODEL)
        trace_upstream_trainers()
        trace_this_process()


def _start_budget() -> None:
    """Unlike tracing, a budget that cannot start stops the program: it was asked for because the job may not fit."""
    budget, layers = os.environ.get(ledger.MEMORY_BUDGET), os.environ.get(ledger.RECOMPUTE_LAYERS)
    if budget or layers:
        from paddle_trainer.budget.memory_budget import MemoryBudget

        MemoryBudget(budget or "100%", int(layers) if layers else None).__enter__()


def _can_import(*modules: str) -> bool:
    """Import the modules, or note in the ledger why that fails.

    The job's Python may have other versions than ours of anything, and its `import paddle` must not fail for it.
    """
    try:
        for module in modules:
            import_module(module)
    except ImportError as error:
        ledger.note_reason(
            tr("the job's Python cannot import {module}. Install paddle-trainer there", module=error.name)
        )
        return False
    except Exception as error:
        kind, text = type(error).__name__, str(error)
        ledger.note_reason(
            tr("paddle-trainer does not load in the job's Python ({kind}: {text})", kind=kind, text=text)
        )
        return False
    return True
