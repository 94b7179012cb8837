"""The lever `loss_chunk_size`."""

import math
from collections.abc import Sequence

from paddle_trainer.arguments import option
from paddle_trainer.language import tr
from paddle_trainer.levers.base import Context, Lever, Precaution, Target, Value
from paddle_trainer.levers.pricing import LOGIT_COPIES, Effort, Moment, Saving, StepMemory, Workload, logits_bytes
from paddle_trainer.protocols import UpstreamTrainer
from paddle_trainer.units import FLOAT32_BYTES

_SIZES = (1024, 512, 256, 128, 64, 32, 16, 8)  # in tokens. A larger chunk is no faster.
_SIZES_AFTER_OOM = (1024, 256, 64, 16, 4)  # each retry wastes a pass, so these are further apart
_ADVISED_CHUNKS = 8  # more would save little, and take time
_SPARE_ROOM = 4  # a precaution leaves room for so many chunks
# Effort that a pass's allocations do not show. benchmarks/budgets.py checks the picks that follow from these.
_OPERATORS_OF_A_PASS = 200  # to follow the logits from the head to the loss
_OPERATORS_OF_A_CHUNK = 50
_LOGIT_WRITES = 3  # a chunk works in place
_PROBED_CHUNKS = 2
_OPERATORS_OF_A_SLAB = 100
_SLAB_WRITES = 5


class ChunkedLossLever(Lever):
    """Makes a language model's logits a few tokens at a time."""

    setting = "loss_chunk_size"
    advice = "{settings} makes the logits a chunk at a time{saving}."
    is_lighter_when_smaller = True
    has_formula = True
    needs_known_code = False  # it runs nothing twice

    def values(self, work: Workload) -> Sequence[Value]:
        if _can_chunk(work):
            return [None, *_SIZES]
        return [None]

    def applied(self, value: int, target: Target) -> Context:
        from paddle_trainer.levers.chunked_loss.head import can_chunk, chunked_loss

        trainer = target.trainer
        if trainer and target.user_code and option(trainer.args, self.setting) is None and not can_chunk(trainer):
            # The user's code may read the logits, and they did not ask. So it gets them whole wherever they fit.
            return chunked_loss(target.model, value, may_be_whole=lambda size: _logits_fit(size, target))
        return chunked_loss(target.model, value)

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        chunk = logits_bytes(work.model, value)
        in_use = work.in_use.get(self.setting)
        if in_use:
            return Saving(logits_bytes(work.model, in_use) - chunk)
        if memory.uncertainty == math.inf:
            with_softmax = 2 * memory.logits
            return Saving(min(with_softmax - chunk, memory.in_pass))
        in_loss = memory.head_gradient + memory.body + chunk

        def level(moment: Moment) -> float:
            growing = moment.growing
            if not moment.in_block:
                growing = min(growing, memory.body)
            return max(moment.fixed + growing, in_loss)

        return memory.saving(level, uncertainty=chunk / 4)

    def added_effort(self, value: int, work: Workload, plain: Effort) -> Effort:
        if not work.model.words:
            return Effort()
        size = min(value, work.tokens)
        further_chunks = math.ceil(work.tokens / size) - _PROBED_CHUNKS
        logit_rows = _LOGIT_WRITES * work.tokens - _PROBED_CHUNKS * size
        weight_rows = (further_chunks + 1) * work.width * (1 + work.trains_head)
        written = FLOAT32_BYTES * work.model.words * (logit_rows + weight_rows)
        effort = Effort(operators=_OPERATORS_OF_A_PASS + further_chunks * _OPERATORS_OF_A_CHUNK, bytes_written=written)
        if work.trains_head and work.layout.precision != "float32":
            return effort.plus(_effort_of_slabs(size, work))
        return effort

    def check(self, value: int, trainer: UpstreamTrainer) -> None:
        from paddle_trainer.levers.chunked_loss.head import UnchunkableError, chunking_refusal

        reason = chunking_refusal(trainer)
        if reason:
            raise UnchunkableError(tr("Cannot chunk the loss: {reason}. Leave out loss_chunk_size.", reason=reason))

    def has_effect(self, *, trains: bool, needs_logits: bool) -> bool:
        return not needs_logits

    def is_refusal(self, error: Exception) -> bool:
        from paddle_trainer.levers.chunked_loss.head import UnchunkableError

        return isinstance(error, UnchunkableError)

    def value_after_oom(self, work: Workload) -> Value:
        if not _can_chunk(work):
            return None
        tokens = self._tokens_at_once(work, work.tokens)
        return next((size for size in _SIZES_AFTER_OOM if size < tokens), None)

    def is_next_value_cheap(self, work: Workload) -> bool:
        return not work.in_use.get(self.setting)

    def precaution(self, work: Workload, target: Target) -> Precaution | None:
        """Chunk logits that cannot fit even if all else has left the device."""
        from paddle_trainer.levers.chunked_loss.head import can_chunk, chunking_refusal

        trainer = target.trainer
        if trainer is None or work.in_use.get(self.setting) or not work.model.words:
            return None
        if _logits_fit(logits_bytes(work.model, work.tokens), target) or chunking_refusal(trainer):
            return None
        # Ranks in lockstep must run the same operators, so none may decide alone to leave its logits whole.
        if work.layout.communicates_in_passes and not can_chunk(trainer):
            return None
        fitting = (
            size for size in _SIZES_AFTER_OOM if _logits_fit(_SPARE_ROOM * logits_bytes(work.model, size), target)
        )
        return Precaution(next(fitting, _SIZES_AFTER_OOM[-1]), tr("The logits would not fit."))

    def next_value(self, work: Workload) -> Value:
        if not work.shape:
            return None
        return self._advised_for(work, math.prod(work.shape))

    def lightest_value(self, work: Workload) -> Value:
        if not work.shape:
            return None
        return self._advised_for(work, math.prod(work.shape[1:]))

    def _advised_for(self, work: Workload, tokens: int) -> Value:
        size = min(self._tokens_at_once(work, tokens) // _ADVISED_CHUNKS, _SIZES[0])
        if work.needs_logits or work.layout.fleet_model or not work.model.can_chunk or size < 1:
            return None
        return 1 << (size.bit_length() - 1)  # rounded down to a power of two

    def _tokens_at_once(self, work: Workload, tokens: int) -> int:
        return min(work.in_use.get(self.setting) or tokens, tokens)


def _effort_of_slabs(size: int, work: Workload) -> Effort:
    """A head in half precision gets its gradient in backward, from logits that are made again for a slab of words."""
    slabs = math.ceil(2 * (work.tokens + work.width) / size)
    return Effort(
        operators=slabs * _OPERATORS_OF_A_SLAB,
        bytes_written=_SLAB_WRITES * logits_bytes(work.model, work.tokens),
        multiplications=work.tokens * work.model.words * work.width,
    )


def _can_chunk(work: Workload) -> bool:
    return work.model.can_chunk and work.model.words > 0 and not (work.needs_logits or work.layout.fleet_model)


def _logits_fit(size: int, target: Target) -> bool:
    return target.has_room_for(LOGIT_COPIES * size)
