"""The boundary between a forecast and the code that it runs, which can fail in any way."""

import contextlib
from collections.abc import Iterator

from paddle_trainer.language import Phrase
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.log import logger
from paddle_trainer.planning import PlanningError, in_brief


@contextlib.contextmanager
def failures_as(kind: type[Exception], message: Phrase, *, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Raise a `kind` from any error of a model or an optimizer. Its `message` gets the figure `cause`.

    Errors that explain themselves go on as they are: a `kind`, a `PlanningError`, and those that are `passing`. So does
    a device's error, after which nothing else can run.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (kind, PlanningError, *passing)) or is_device_error(error):
            raise
        logger.debug("A probe failed", exc_info=error)
        raise kind(message.with_figures(cause=in_brief(error)).say()) from error
