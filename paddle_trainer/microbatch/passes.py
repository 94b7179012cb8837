"""Extra forward passes over some rows of a batch. They leave no mark on the model or on Paddle's random state."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ProgramTranslator

from paddle_trainer.capture.layers import is_static
from paddle_trainer.microbatch.means import Mean, MeanWatch, Site
from paddle_trainer.microbatch.random_state import preserved_paddle_random_state
from paddle_trainer.microbatch.splitting import Rows, Splitter


class Passes:
    """`loss_of` takes a batch and returns its loss."""

    def __init__(self, model: Any, loss_of: Callable[[Any], Any]) -> None:
        self.model = model
        self.loss_of = loss_of
        self._static = is_static(model)

    def watching(self, watch: MeanWatch) -> contextlib.AbstractContextManager[None]:
        """A compiled model's means cannot be seen, so those of its eager passes must not be relied on either."""
        return _keeping_gradients(self.model) if self._static else watch.watching()

    @contextlib.contextmanager
    def eager(self) -> Iterator[None]:
        translator = ProgramTranslator()
        before, translator.enable_to_static = translator.enable_to_static, False
        try:
            yield
        finally:
            translator.enable_to_static = before

    def measure(self, splitter: Splitter, parts: Sequence[Rows]) -> list[dict[Site, float]]:
        """The denominators that the parts will have when they next run, dropout and all."""
        with preserved_paddle_random_state():
            return [self.denominators(splitter, rows, self._means(splitter, rows)) for rows in parts]

    def denominators(self, splitter: Splitter, rows: Rows, means: dict[Site, Mean]) -> dict[Site, float]:
        found = {site: mean.denominator for site, mean in means.items()}
        if doubtful := [site for site, mean in means.items() if mean.doubtful]:
            # With every row twice, a true count of one doubles. A guard against dividing by zero does not.
            with preserved_paddle_random_state():
                doubled = self._means(splitter, [*rows, *rows])
            found |= {site: 0 for site in doubtful if site in doubled and doubled[site].denominator == 1}
        return found

    def _means(self, splitter: Splitter, rows: Rows) -> dict[Site, Mean]:
        batch, watch = splitter.take(rows), MeanWatch(splitter.fillers(rows))
        with paddle.no_grad(), self.watching(watch):
            self.loss_of(batch)
        return watch.means


@contextlib.contextmanager
def _keeping_gradients(model: Any) -> Iterator[None]:
    """Compiling for a new shape, such as that of a short last micro-batch, drops the gradients added up so far."""
    held = [(parameter, parameter.grad.detach()) for parameter in model.parameters() if parameter.grad is not None]
    yield
    for parameter, gradient in held:
        if parameter.grad is None:
            parameter._set_grad_ivar(gradient)
