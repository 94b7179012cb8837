"""`Tracer`: traces whatever Paddle code runs inside it. `paddle-trainer run` keeps one open for a whole process."""

import atexit
import contextlib
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

import paddle
from rich.console import Console

from paddle_trainer import ledger
from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.summary import merge
from paddle_trainer.compat.inference import remember_origins
from paddle_trainer.compat.patching import Role, is_muted
from paddle_trainer.host.high_water import erased_peak
from paddle_trainer.language import tr
from paddle_trainer.log import console, harmless, logger
from paddle_trainer.protocols import Optimizer, PaddleLayer
from paddle_trainer.quantities import positive_number
from paddle_trainer.report.screen import Screen
from paddle_trainer.report.terminal import summary_blocks
from paddle_trainer.runtime.exits import before_system_exit, status_of
from paddle_trainer.runtime.signals import relay_handlers
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.session.advisor import print_run
from paddle_trainer.session.discovery import FoundProgram
from paddle_trainer.session.ending import ending, error_behind
from paddle_trainer.session.failures import note_in_ledger
from paddle_trainer.session.loop import Loop
from paddle_trainer.session.paddle_adapter import PaddleAdapter
from paddle_trainer.session.session import Session

_MOST_TRIAL_CALLS = 100

remember_origins()

_open: list["Tracer"] = []  # the innermost last
_inherited: list[object] = []  # from before a fork. Their finalizers would write to the parent's trace.


class Tracer:
    """`with Tracer("trace"):` traces the block, and shows the summary at its end.

    Models and optimizers are found as they are used. `model` names the one whose layers are measured, and `optimizer`
    one that is not a `paddle.optimizer.Optimizer`'s own, so that its state is counted.
    """

    def __init__(
        self,
        trace_dir: str | os.PathLike[str] = "trace",
        *,
        model: PaddleLayer | None = None,
        optimizer: Optimizer | None = None,
        trace_stall_seconds: float | None = None,
    ) -> None:
        if model is not None and not isinstance(model, paddle.nn.Layer):
            raise TypeError(tr("model must be a paddle.nn.Layer, not {type}", type=type(model).__name__))
        self.trace_dir = Path(trace_dir).expanduser().absolute()
        if trace_stall_seconds is not None:
            trace_stall_seconds = positive_number("trace_stall_seconds", trace_stall_seconds)
        self._given = model, optimizer, trace_stall_seconds
        self._has_met_trainer = False
        self._digest: Digest | None = None
        self._outer = contextlib.ExitStack()

    def __enter__(self) -> "Tracer":
        if self in _open:
            raise RuntimeError(tr("This Tracer is already open"))
        if _open:
            self._outer.enter_context(_open[-1]._standing_aside(for_training=True))
        self._has_met_trainer, self._digest = False, None
        self._subscribe(threading.current_thread())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._outer:
            self._stop(error)
            self._show(has_failed=error_behind(error) is not None)

    def _subscribe(self, thread: threading.Thread) -> None:
        relay_handlers()
        self._adapter = PaddleAdapter(self._new_loop(), thread)
        _open.append(self)

    def _new_loop(self) -> Loop:
        return Loop(FoundProgram(self.trace_dir, *self._given))

    def _stop(self, error: BaseException | None) -> None:
        if self in _open:  # not in a forked child
            _open.remove(self)
            self._adapter.close()
            self._end_run(error)

    @harmless
    def _end_run(self, error: BaseException | None = None) -> None:
        loop, calls = self._adapter.loop, self._adapter.calls
        self._adapter.report_to(self._new_loop())
        cause = error_behind(error)
        if cause is not None:
            calls.note_failure(cause)
        calls.close(has_failed=cause is not None or loop.has_failed)
        if cause is not None:
            self._fail(loop, cause)
        loop.end()
        calls.journal.warn_of_growth()
        has_worked = loop.program.finished_steps or loop.has_failed or calls.journal.count > _MOST_TRIAL_CALLS
        if self._has_met_trainer and not has_worked:
            loop.session.discard_run()  # a trial call of the model must not pass for the latest run
        self._digest = loop.session.digest or self._digest

    def _fail(self, loop: Loop, error: BaseException) -> None:
        """With no stage open, the loop would blame building the model. But a Trainer has had the model since."""
        if loop.session.stages or not self._has_met_trainer:
            loop.fail(error)

    @contextlib.contextmanager
    def _standing_aside(self, *, for_training: bool) -> Iterator[None]:
        """Let another adapter take over. Only evaluation is a pause in a loop that we have been following."""
        self._has_met_trainer = True
        if for_training or not self._adapter.loop.program.finished_steps:
            self._end_run()
        with self._adapter.loop.apart("eval"), self._adapter.as_one_call():
            yield

    def _must_stand_aside(self, trainer_is_traced: bool) -> bool:
        return trainer_is_traced and not self._adapter.is_in_a_call

    def _after_fork(self) -> None:
        """Leave the trace to the parent."""
        _inherited.append(self._adapter.calls)
        self._adapter.close()
        _open.remove(self)

    @harmless
    def _show(self, *, has_failed: bool) -> None:
        """Show the summary, unless a Trainer has shown its own."""
        if not (self._digest or self._has_met_trainer or has_failed):
            logger.warning(tr("Nothing was traced: {reason}.", reason=ledger.NO_MODEL))
        elif self._digest and self._digest.header.rank == 0:
            if Console().is_jupyter:
                sys.modules["IPython.display"].display(self)
            else:
                print_run(self._digest)

    def _repr_html_(self) -> str | None:
        screen = Screen()
        return screen.html(*summary_blocks(merge([self._digest]), screen)) if self._digest else None


class _WholeProcess(Tracer):
    """The tracer of `paddle-trainer run`."""

    def start(self) -> None:
        ending.is_the_job = True
        self._subscribe(threading.main_thread())
        before_system_exit(self._record_exit)
        atexit.register(self._stop_at_exit)
        self._stop_with_child_process()
        multiprocessing.util.register_after_fork(self, _WholeProcess._stop_with_child_process)

    def _must_stand_aside(self, trainer_is_traced: bool) -> bool:
        return not self._adapter.is_in_a_call

    def _after_fork(self) -> None:
        """Trace the child, unless it is a loader's worker or any other helper of a process that runs a model."""
        adapter = self._adapter
        if adapter.is_in_a_call or is_muted(Role.TRACING) or adapter.loop.has_begun or self._has_met_trainer:
            super()._after_fork()
        else:
            _inherited.append(adapter.calls)
            adapter.report_to(self._new_loop())

    def _stop_with_child_process(self) -> None:
        """A child of `multiprocessing` catches its own exception, and may end without the exit handlers."""
        multiprocessing.util.Finalize(None, self._stop_in_child, exitpriority=0)

    def _stop_in_child(self) -> None:
        if multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread():
            self._expect_termination()
        self._stop_at_exit()

    def _expect_termination(self) -> None:
        """A pool terminates a worker that is slow to exit, as we make this one. That may come at any moment now."""
        if ending.exit is None:  # first, since a signal leaves no stack while its handler is being changed
            self._record_exit(sys.exc_info()[1] or SystemExit(0))
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # in place of Paddle's, which would print a fatal error

    @harmless
    def _record_exit(self, error: BaseException) -> None:
        """Record the exception that ends the process now, since it keeps the program's variables alive."""
        cause = error_behind(error)
        if cause is not None and self in _open:
            self._adapter.calls.note_failure(cause)
            self._fail(self._adapter.loop, cause)
            note_in_ledger(cause)
        ending.record(status_of(error), cause)

    def _stop_at_exit(self) -> None:
        if self in _open and not paddle.in_dynamic_mode():
            ledger.note_reason(tr("it uses a static graph, and only dynamic mode and to_static can be traced"))
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if error is not None and ending.exit is None:
            self._record_exit(error)
        self._stop(None)
        ending.record_failure_in_latest_trace()
        erased_peak.put_back()  # its own exit handler has run before the readings above


@harmless
def trace_this_process() -> None:
    console.keep_apart()
    _WholeProcess(ledger.chosen_folder() or ledger.default_folder()).start()


def folder_for_trainers() -> Path | None:
    """The folder for traces that was named from outside the trainer, if any was."""
    if _open and type(_open[-1]) is not _WholeProcess:
        return _open[-1].trace_dir
    return ledger.chosen_folder()


def open_session() -> Session | None:
    """Return the session of the innermost Tracer, if one is open."""
    return _open[-1]._adapter.loop.session if _open else None


def must_stand_aside(*, trainer_is_traced: bool) -> bool:
    """Whether a Tracer must stand aside for a Trainer. Under `run`, one that is not traced was meant not to be."""
    return bool(_open) and _open[-1]._must_stand_aside(trainer_is_traced)


def standing_aside(*, for_training: bool) -> contextlib.AbstractContextManager[None]:
    return _open[-1]._standing_aside(for_training=for_training)


@when_forked
def _after_fork() -> None:
    for tracer in list(_open):
        tracer._after_fork()
