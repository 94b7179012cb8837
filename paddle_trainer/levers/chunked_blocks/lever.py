"""The lever `block_chunk_size`."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.base import Context, Lever, Precaution, Target, Value
from paddle_trainer.levers.pricing import Effort, Saving, StepMemory, Workload
from paddle_trainer.protocols import UpstreamTrainer
from paddle_trainer.spelling import spelled
from paddle_trainer.units import FLOAT32_BYTES

_LONGEST_SHORT_ROW = 512  # tokens. Up to here, the other levers leave little of a block's own.
_SIZES = (1024, 512, 256, 128, 64, 32, 16)  # in tokens. A larger chunk is no faster.
_SIZES_AFTER_OOM = (256, 64, 16)
_ADVISED_CHUNKS = 8  # more would save little, and take time
_SPARE_ROOM = 4  # a precaution leaves room for so many chunks
_COPIES = 4  # of the scores, and of the MLP's wide tensor, that backward holds at once
_WHOLE_WIDTHS = 4  # a chunk that takes less than so many hidden states is a small part of its block's peak
_WRITES = 12  # of the scores, and of the MLP's wide tensor, in two forward passes and one backward
_OPERATORS_OF_A_CHUNK = 150  # in one block

# By `model_type`. parts.py has their classes.
_WITH_ATTENTION = {"ernie4_5", "gemma", "gemma3_text", "gpt", "llama", "phi3", "qwen2", "qwen3"}
_WITH_MLP = {"mistral", "qwen", *_WITH_ATTENTION} - {"gpt"}


class _BlockSizes(NamedTuple):
    """One rank's share of a block. A part that cannot run in chunks counts as 0."""

    width: int
    heads: int
    inner: int

    @classmethod
    def of(cls, work: Workload) -> "_BlockSizes":
        config = work.model.config
        sizes = {name: value for name, value in config.items() if isinstance(value, int)}
        width, heads, inner = sizes.get("hidden_size", 0), 0, 0
        if work.layout.fleet_model:  # it has the same `model_type`, and other classes
            return cls(width, heads, inner)
        if config.get("model_type") in _WITH_ATTENTION and not config.get("use_flash_attention"):
            heads = sizes.get("num_attention_heads", 0)
        if config.get("model_type") in _WITH_MLP and work.layout.sharding_stage != 3:
            inner = sizes.get("intermediate_size", 3 * width)
        return cls(width, heads // work.layout.tensor_degree, inner // work.layout.tensor_degree)


class ChunkedBlocksLever(Lever):
    """Runs the MLP and the attention of upstream's blocks on a few tokens at a time.

    It goes by `Workload.model.config`, and offers nothing without it. A trace has that, and `blocks.block_config` reads
    it from a live model.

    A chunk has `n = max(value // samples, 1)` positions of each sample. `n` sizes a chunk's tensors, in forward and in
    backward: `samples * n` times a width of the model's, `samples * n * length` times the heads or 1 (the scores and
    the mask), and the mask's pieces, which are `n` by `n`, by the keys before the chunk, or by those after it. Every
    chunk runs the same operators, except that the first and last lack such a piece. A result is joined from the chunks'
    results, and so is an input's gradient, so each is there twice for a moment. A row of at most `n` runs whole.
    `blocks.BlockChunks.of` decides the chunks, and a probe may override it with any ranges that cover the row.
    """

    setting = "block_chunk_size"
    advice = "{settings} runs each block's MLP and attention on that many tokens at a time{saving}."
    is_lighter_when_smaller = True
    has_formula = True
    shrinks_a_block = True
    needs_known_code = False  # a part that holds the user's code runs whole

    def values(self, work: Workload) -> Sequence[Value]:
        if not _is_long(work):
            return [None]
        return [None, *(size for size in _SIZES if size < _length(work))]

    def applied(self, value: int, target: Target) -> Context:
        from paddle_trainer.levers.chunked_blocks.blocks import BlockChunking, BlockChunks
        from paddle_trainer.levers.known_code.provenance import may_keep_its_graph

        if target.trainer and may_keep_its_graph(target.trainer):
            target.warn(
                tr("block_chunk_size leaves the blocks whole: your step mentions retain_graph or create_graph.")
            )
            return contextlib.nullcontext()
        return BlockChunking(target.model, BlockChunks(value), target.warn).applied()

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        """Count only the block in hand. What the others keep is for `recompute_layers` to save."""
        return Saving(_own_bytes(work, self._tokens_at_once(work)) - _own_bytes(work, value))

    def added_effort(self, value: int, work: Workload, plain: Effort) -> Effort:
        """The chunks run forward a second time, and each makes a gradient for all of the MLP's weights and all keys."""
        width, heads, inner = _BlockSizes.of(work)
        chunks = math.ceil(work.tokens / value)
        weights, pairs = 3 * width * inner, min(heads, 1) * _length(work)
        of_tokens = _WRITES * work.tokens * (heads * pairs + inner)
        of_chunks = 2 * chunks * (weights + 2 * work.samples * pairs * width)
        blocks = len(work.model.blocks)
        return Effort(
            operators=blocks * chunks * _OPERATORS_OF_A_CHUNK,
            bytes_written=blocks * FLOAT32_BYTES * (of_tokens + of_chunks),
            multiplications=blocks * work.tokens * (weights + 2 * pairs * width),
        )

    def check(self, value: int, trainer: UpstreamTrainer) -> None:
        from paddle_trainer.levers.chunked_blocks.blocks import BlockChunkError, block_chunking_refusal

        reason = block_chunking_refusal(trainer.model)
        if reason and Layout.of_trainer(trainer).pipeline_degree == 1:  # a stage need not have a block
            raise BlockChunkError(
                tr("Cannot use {setting}: {reason}.", setting=spelled(self.setting, value), reason=reason)
            )

    def has_effect(self, *, trains: bool, needs_logits: bool) -> bool:
        return True

    def is_refusal(self, error: Exception) -> bool:
        from paddle_trainer.levers.chunked_blocks.blocks import BlockChunkError

        return isinstance(error, BlockChunkError)

    def value_after_oom(self, work: Workload) -> Value:
        if not self._stands_in_the_way(work):
            return None
        return next((size for size in _SIZES_AFTER_OOM if size < self._tokens_at_once(work)), None)

    def precaution(self, work: Workload, target: Target) -> Precaution | None:
        """Chunk a block whose own tensors cannot fit even if all else has left the device."""
        if work.in_use.get(self.setting) or not _is_long(work) or target.has_room_for(_own_bytes(work, work.tokens)):
            return None
        if work.layout.tensor_degree > 1:  # each chunk has a collective, so no rank may decide alone
            return None
        fitting = (size for size in _SIZES_AFTER_OOM if target.has_room_for(_SPARE_ROOM * _own_bytes(work, size)))
        return Precaution(next(fitting, _SIZES_AFTER_OOM[-1]), tr("One block's own tensors would not fit."))

    def next_value(self, work: Workload) -> Value:
        if not self._stands_in_the_way(work):
            return None
        most = min(self._tokens_at_once(work), _length(work)) // _ADVISED_CHUNKS
        return next((size for size in _SIZES if size <= most), None)

    def _tokens_at_once(self, work: Workload) -> int:
        return min(work.in_use.get(self.setting) or work.tokens, work.tokens)

    def _stands_in_the_way(self, work: Workload) -> bool:
        """Tell whether smaller chunks would take much off a block's peak."""
        whole = _WHOLE_WIDTHS * work.tokens * _BlockSizes.of(work).width * FLOAT32_BYTES
        return _is_long(work) and _own_bytes(work, self._tokens_at_once(work)) > whole


def _length(work: Workload) -> int:
    return work.tokens // max(work.samples, 1)


def _is_long(work: Workload) -> bool:
    return _length(work) > _LONGEST_SHORT_ROW and _own_bytes(work, 1) > 0


def _own_bytes(work: Workload, tokens: int) -> int:
    """Return the most that a block's attention or its MLP holds for so many tokens."""
    _, heads, inner = _BlockSizes.of(work)
    return _COPIES * FLOAT32_BYTES * min(tokens, work.tokens) * max(heads * _length(work), inner)
