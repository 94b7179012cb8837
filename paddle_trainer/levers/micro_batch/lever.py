"""The lever `micro_batch_size`."""

import contextlib
import math
from collections.abc import Sequence

from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.base import Context, Lever, Target, Value
from paddle_trainer.levers.pricing import Effort, Saving, StepMemory, Workload
from paddle_trainer.protocols import UpstreamTrainer

_SECOND_FORWARD = 1 / 3  # of forward and backward together
_OPERATORS_OF_A_PART = 50  # to cut it out and weigh its loss


class MicroBatchLever(Lever):
    """Runs a batch a few samples at a time."""

    setting = "micro_batch_size"
    advice = "{settings} runs the same batch in parts{saving}."
    is_lighter_when_smaller = True
    has_formula = True
    needs_known_code = False  # inside the user's code, a backbone is split

    def values(self, work: Workload) -> Sequence[Value]:
        """List the least size for each number of parts."""
        if not work.can_split:
            return [None]
        sizes = {math.ceil(work.samples / parts) for parts in range(1, work.samples + 1)}
        return sorted(sizes, reverse=True)

    def applied(self, value: int, target: Target) -> Context:
        """Patch nothing. A context cannot run a step several times, so whoever holds the batch cuts it."""
        return contextlib.nullcontext()

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        share = value / work.samples
        if not work.can_split_loss:
            # The loss still sees the whole batch, and the replay may hold a second copy of the gradients.
            return Saving(memory.body * (1 - share))
        saving = memory.saving_of_fewer_samples(share)
        buckets = min(memory.buckets, saving.bytes)
        return Saving(saving.bytes + buckets, saving.uncertainty + buckets)

    def added_effort(self, value: int, work: Workload, plain: Effort) -> Effort:
        """Each part is priced as a pass of its own. A backbone in parts also runs forward twice."""
        if work.splitting != "backbone":
            return Effort(operators=_OPERATORS_OF_A_PART)
        return plain.times(_SECOND_FORWARD)

    def check(self, value: int, trainer: UpstreamTrainer) -> None:
        from paddle_trainer.levers.micro_batch.splitting import UnsplittableError

        mode = Layout.of_trainer(trainer).micro_batch_refusal
        if mode:
            raise UnsplittableError(
                tr(
                    "Micro-batches do not work with {mode}. Leave out micro_batch_size and auto_micro_batch. "
                    "To split a batch, lower per_device_train_batch_size and raise gradient_accumulation_steps.",
                    mode=mode,
                )
            )

    def has_effect(self, *, trains: bool, needs_logits: bool) -> bool:
        return True

    def may_change(self, asked: Value) -> bool:
        """The user's size is only the most that a part may have."""
        return True

    def value_after_oom(self, work: Workload) -> Value:
        if work.can_split and work.samples > 1:
            return math.ceil(work.samples / 2)
        return None

    def is_next_value_cheap(self, work: Workload) -> bool:
        return True

    def equally_fast(self, value: int, values: Sequence[Value]) -> Sequence[int]:
        """These give as many parts. Evaluation's batches, and an epoch's last, may need fewer with them."""
        larger = [size for size in values if size and size > value]
        return range(value + 1, min(larger, default=value))

    def next_value(self, work: Workload) -> Value:
        if work.trains and work.can_split and work.samples > 1:
            return work.samples // 2
        return None

    def lightest_value(self, work: Workload) -> Value:
        if work.trains and work.can_split_loss and work.samples > 1:
            return 1
        return None
