"""The cap that holds a program to the open budgets on one device."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator

from paddle_trainer.arguments import outer_settings
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.autograd import gradient_of
from paddle_trainer.compat.device import can_stop_caching
from paddle_trainer.compat.errors import is_out_of_memory, requested_bytes
from paddle_trainer.compat.growing_operators import DemandOf, watch_operators
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.host.disk import folder_on_disk
from paddle_trainer.language import tr
from paddle_trainer.levers.device_errors import CachingOff, caching_after_device_error
from paddle_trainer.levers.memory_errors import has_last_word, last_word
from paddle_trainer.levers.offload.cap import Cap
from paddle_trainer.levers.offload.offloader import Offloader
from paddle_trainer.levers.optimizer_state.offloader import StateOffloader
from paddle_trainer.planning.margin import measure_ceiling
from paddle_trainer.protocols import Call, PaddleLayer

_SMALL_PASS = 1 / 16  # of the free memory. What is saved before the cap wakes cannot move.


class ProgramCap:
    """A `Cap` whose passes follow one another with no gap. `models` may gain more as the program goes on.

    Hooks on saved tensors would slow a small model by several percent. So after a pass that took little of the free
    memory, the cap rests, and calls `hold_saved_tensors(False)`. It wakes before any operator that would take more.
    """

    def __init__(
        self,
        offloader: Offloader,
        state: StateOffloader,
        models: Collection[PaddleLayer],
        hold_saved_tensors: Callable[[bool], None],
    ) -> None:
        recorder = get_recorder()
        self.device = recorder.device
        self.ceiling = measure_ceiling(outer_settings.budgets)
        self.folder = folder_on_disk()
        self.cap = Cap(None, self.ceiling, folder=self.folder, offload_state=state.move_out, on_failure=self._explain)
        self._offloader = offloader
        self._models = models
        self._hold_saved_tensors = hold_saved_tensors
        self._tensor_count = recorder.tensor_count
        self._low_count = -math.inf  # a pass is small while the count of tensors stays below this
        self._is_pass_small = self._is_resting = False
        self._has_ended_a_pass = False
        for model in models:
            self.cap.note_parameters_of(model)
        # The first step makes the gradients and the state. Each gets a chunk of its own, and so pins no larger one.
        self._first_step_uncached = CachingOff(recorder)
        if recorder.reserved and can_stop_caching():
            self._first_step_uncached.start()
        self.cap.begin_pass(offloader, offloads=True, trains=True)
        self._watch = watch_operators(self._on_operator)

    def before_model(self) -> None:
        if self._has_ended_a_pass:
            self._first_step_uncached.stop()

    def next_pass(self) -> None:
        self._has_ended_a_pass = True
        self.cap.end_pass()
        self.cap.begin_pass(self._offloader, offloads=True, trains=True)

    def rest_if_small(self) -> None:
        """Call it after backward alone. A graph may go on growing through any number of predictions."""
        was_small = self._is_pass_small and self._tensor_count() < self._low_count
        self._low_count = self._tensor_count() + _SMALL_PASS * self.cap.spare_bytes()
        self._is_pass_small = True
        self._rest(was_small)

    def _on_operator(self, demand_of: DemandOf, operator: Call, /, *args: object, **kwargs: object) -> object:
        if self._is_pass_small and self._tensor_count() + demand_of(args, kwargs).result >= self._low_count:
            self._is_pass_small = False
            self._rest(False)
        if self._is_resting:
            return operator(*args, **kwargs)
        return self.cap.on_operator(demand_of, operator, *args, **kwargs)

    def _rest(self, is_resting: bool) -> None:
        if is_resting != self._is_resting:
            self._is_resting = is_resting
            self._hold_saved_tensors(not is_resting)

    def stop_watching(self) -> None:
        self._watch.close()

    @contextlib.contextmanager
    def not_watching(self) -> Iterator[None]:
        self.stop_watching()
        try:
            yield
        finally:
            self.stop_watching()  # a call inside this one has put it back
            self._watch = watch_operators(self._on_operator)

    def close(self) -> None:
        self.stop_watching()
        self.cap.end_pass()
        self.cap.close()
        self._first_step_uncached.stop()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Have an error from inside say what would do, and give it back the class that our hook raised it with."""
        try:
            with self.cap.errors.unwrapping(), caching_after_device_error():
                yield
        except Exception as error:
            self._explain(error)
            raise

    def _explain(self, error: Exception) -> None:
        """Add to the error's message. It keeps its class and its words, which a post-mortem reads."""
        if not is_out_of_memory(error) or has_last_word(error):
            return
        least = self.cap.least_budget(requested_bytes(error) or 0, more=self._gradients_to_come())
        explanation = tr(
            "The memory budget cannot help here. {why} The least that leaves room for this operator and its gradient "
            "is a budget of {least:bytes}. A smaller batch or smaller inputs would need less.",
            why=self.cap.explain(),
            least=least,
        )
        error.args = (f"{error}\n\n{last_word(explanation)}",)

    def _gradients_to_come(self) -> int:
        parameters = {id(each): each for model in self._models for each in model.parameters()}.values()
        return sum(bytes_of(each) for each in parameters if not each.stop_gradient and gradient_of(each) is None)
