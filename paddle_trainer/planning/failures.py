"""The boundary between a forecast and the code that it runs, which can fail in any way."""

import contextlib
from collections.abc import Iterator

from paddle_trainer.language import tr
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.log import logger
from paddle_trainer.planning import PlanningError, in_brief


@contextlib.contextmanager
def failures_as(kind: type[Exception], message: str, *, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Raise a `kind` from any error of a model or an optimizer. Its `message` gets the cause in place of `{}`.

    Errors that explain themselves go on as they are: a `kind`, a `PlanningError`, and those that are `passing`. So does
    a device's error, after which nothing else can run.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (kind, PlanningError, *passing)) or is_device_error(error):
            raise
        logger.debug(tr("A probe failed"), exc_info=error)
        raise kind(message.format(in_brief(error))) from error
