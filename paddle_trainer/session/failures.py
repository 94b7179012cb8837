"""What is said of an error beyond its class: a refusal in the trace, and the cause in `paddle-trainer run`'s ledger."""

import os
import textwrap

from paddle_trainer import ledger
from paddle_trainer.analysis.wording import Message, say
from paddle_trainer.compat import errors
from paddle_trainer.language import tr
from paddle_trainer.levers import LEVERS
from paddle_trainer.log import harmless
from paddle_trainer.refusals import refusal_in
from paddle_trainer.runtime.exits import status_of
from paddle_trainer.trace.stored_words import stored_refusal

_LONGEST_MESSAGE = 600


@harmless
def describe_refusal(error: BaseException) -> tuple[str, dict[str, object] | None] | None:
    """Return what a trace may say of an error, if it is our refusal."""
    words = refusal_in(error)
    if words:
        return stored_refusal(words)
    # Asking each lever would import them all, and memory may have run out.
    for lever in LEVERS:
        if _package_of(error) == _package_of(lever):
            # In the middle of a pass, its message may name a layer or a field that was made of data.
            return stored_refusal(Message("refusal.of_lever", setting=lever.setting).say())
    return None


def _package_of(thing: object) -> str:
    return type(thing).__module__.rpartition(".")[0] or type(thing).__qualname__


@harmless
def note_in_ledger(error: BaseException) -> None:
    """Note the error that ends this process."""
    if isinstance(error, KeyboardInterrupt):
        return
    cause = errors.root_cause(error)
    kind, _ = errors.cause_of(cause)
    refusal = refusal_in(error)
    is_first_cause = bool(refusal) or kind in ("out_of_memory", "worker_died")
    rank = os.environ.get("PADDLE_TRAINER_ID")  # the launcher's name for it. The ranks may not have met yet.
    log = ledger.own_log()
    words = ""
    if rank is not None and log is not None:  # or else the user has the traceback before them
        words = refusal or _in_one_line(cause)
    ledger.note_failure(ledger.FailedProcess(_name_of(cause), words, is_first_cause, rank, log))


def _name_of(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return tr("exit status {status}", status=status_of(error))
    return type(error).__name__


def _in_one_line(error: BaseException) -> str:
    if errors.is_out_of_memory(error):  # Paddle's own message runs to pages
        return say(Message("ledger.out_of_memory"))
    try:
        message = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
    except Exception:  # the program's own class may fail at anything
        message = ""
    return textwrap.shorten(f"{type(error).__name__}: {message}", _LONGEST_MESSAGE, placeholder=" ...")
