"""The library's logger, and the guard that keeps a fault of tracing away from training."""

import contextlib
import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TextIO, TypeVar

from paddle_trainer.language import Phrase, tr
from paddle_trainer.runtime.descriptors import file_behind_standard_error
from paddle_trainer.runtime.signals import run_waiting_handlers, this_thread

P = ParamSpec("P")
R = TypeVar("R")
RAISE_FAULTS = "PADDLE_TRAINER_RAISE_FAULTS"  # the tests set it


class _Console:
    """Where our own lines go."""

    def __init__(self) -> None:
        self._is_apart = False
        self._file_at_start = ""

    def keep_apart(self) -> None:
        """For a program that knows nothing of us. Our lines stay out of its logging, and of streams that it sets up."""
        self._is_apart, self._file_at_start = True, file_behind_standard_error()
        logger.propagate = False

    def stream(self) -> TextIO | None:
        if not self._is_apart:
            return sys.stderr
        return sys.__stderr__ if file_behind_standard_error() == self._file_at_start else None


console = _Console()


class _FallbackHandler(logging.Handler):
    """Writes to standard error, unless the line goes to logging that the application has set up."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = console.stream()
        if stream is None or (logger.propagate and logging.root.handlers):
            return
        with contextlib.suppress(OSError, ValueError):  # it is closed, so nobody would see a complaint either
            print(self.format(record), file=stream, flush=True)


def _make_logger() -> logging.Logger:
    handler = _FallbackHandler()
    handler.setFormatter(logging.Formatter("[%(asctime)s] [%(levelname)8s] - %(message)s"))
    made = logging.getLogger("paddle_trainer")
    made.addHandler(handler)
    if made.level == logging.NOTSET:
        made.setLevel(logging.INFO)
    return made


logger = _make_logger()
_reported: set[tuple[object, ...]] = set()


class FeatureOffError(RuntimeError):
    """A feature needs a private name that the installed Paddle, or trainer, does not have."""

    def __init__(self, feature: Phrase | str, name: str) -> None:
        super().__init__(feature, name)
        self.feature = feature
        self.name = name

    def __str__(self) -> str:
        return tr(
            "{feature:capital} is off: the installed version has no {name}.", feature=self.feature, name=self.name
        )


def report_fault(error: Exception, where: str) -> None:
    """Warn once for each line that raises: a fault that repeats at every step, through several callers, is one."""
    if isinstance(error, FeatureOffError):
        if (str(error.feature),) not in _reported:
            _reported.add((str(error.feature),))
            logger.warning("%s", str(error))
        return
    if os.environ.get(RAISE_FAULTS):
        raise error
    kind = type(error).__qualname__
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    logger.debug("Fault in %s", where, exc_info=error)
    fault = kind, frame.f_code, line
    if fault not in _reported:
        _reported.add(fault)
        # Its line, since its message may quote the program's data.
        logger.warning(
            tr(
                "Tracing failed in {where} ({error} at {file}:{line}). Training goes on; some figures are missing.",
                where=where,
                error=kind,
                file=Path(frame.f_code.co_filename).name,
                line=line,
            )
        )


def harmless(function: Callable[P, R]) -> Callable[P, R | None]:
    """Turn an exception in `function` into one warning and a result of None. Signal handlers wait until it returns."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R | None:
        # This is `with_handlers_held_back` written out, since a step comes here dozens of times.
        is_nested = this_thread.is_in_our_code
        this_thread.is_in_our_code = True
        try:
            return function(*args, **kwargs)
        except Exception as error:
            report_fault(error, function.__qualname__)
            return None
        finally:
            if not is_nested:
                this_thread.is_in_our_code = False
                if this_thread.waiting:
                    run_waiting_handlers()

    return guarded
