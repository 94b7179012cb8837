"""The library's logger, and the guard that keeps a fault of tracing away from training."""

import functools
import logging
import os
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
RAISE_FAULTS = "PADDLE_TRAINER_RAISE_FAULTS"  # the tests set it


class _FallbackHandler(logging.Handler):
    """Writes to standard error, unless the application has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers:
            return
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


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


def report_fault(error: Exception, where: str) -> None:
    """Warn once for each line that raises: a fault that repeats at every step, through several callers, is one."""
    if os.environ.get(RAISE_FAULTS):
        raise error
    kind = type(error).__qualname__
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    logger.debug("Fault in %s", where, exc_info=error)
    if (fault := (kind, frame.f_code, line)) not in _reported:
        _reported.add(fault)
        logger.warning("Tracing failed in %s (%s: %s). Training goes on; some figures are missing.", where, kind, error)


def harmless(function: Callable[P, R]) -> Callable[P, R | None]:
    """Turn an exception in `function` into one warning and a result of None."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            report_fault(error, function.__qualname__)
            return None

    return guarded
