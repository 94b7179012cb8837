"""What other settings would take off training's peak.

Lowering the peak only uncovers the next highest moment of the step. So the measured pass is kept as a list of moments:
the end of forward, and each layer's backward. A setting changes each of them, and the highest is the new peak.
"""

import math
from collections.abc import Callable
from itertools import accumulate, takewhile
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import HighestPeak, Parts
from paddle_trainer.trace.records import Layer, Model

LOGIT_BYTES = 4  # the loss takes them in float32
_COPIES_OF_LOGITS = 2  # with their softmax, or that with its gradient
_ALIGNMENT = 256  # a device rounds each tensor up to it, so small ones do not shrink
_MOST_DOUBT = 0.05  # of a saving that is stated


class Saving(NamedTuple):
    bytes: float
    doubt: float = math.inf  # what it may be off by, for reasons that the trace shows

    @property
    def stated(self) -> int | None:
        return round(self.bytes) if self.doubt < _MOST_DOUBT * self.bytes else None


class _Moment(NamedTuple):
    """Bytes above those that stay between steps."""

    fixed: float  # weights' gradients on their way to their buffers
    growing: float  # with the rows
    recomputable: float  # of those, what the repeated blocks keep, apart from the one in hand
    unmade: float  # gradients that backward has not reached
    in_a_block: bool = False


def logits_bytes(model: Model, shape: tuple[int, ...] | None) -> int:
    """One copy, for a batch of token ids. 0 for a model with no head for words."""
    return math.prod(shape) * model.words * LOGIT_BYTES if shape else 0


class Savings:
    """Without the layers' figures each saving is only a guess, fit to put remedies in order."""

    def __init__(self, digest: Digest, peak: HighestPeak, parts: Parts) -> None:
        self._digest, self._parts, self._peak = digest, parts, peak.tensor_bytes or 0
        self._rest = self._peak - parts.activations - parts.temporaries
        self._logits = logits_bytes(digest.header.model, peak.batch_shape)
        self._doubt = math.inf
        self._head_gradient = 0
        self._body = float(max(parts.activations - self._logits, 0))  # the activations that are no logits
        count = max(len(digest.header.model.blocks), 1)
        self._moments = [_Moment(0, self._peak - self._rest, self._body * (1 - 1 / count), parts.gradients)]
        root = digest.layers.get("")
        is_one_pass = digest.layout.pipeline_degree == 1 and digest.splitting.get("train") != "backbone"
        if (
            is_one_pass
            and root
            and root.shape
            and root.backward_peak
            and peak.batch_shape
            and digest.rest_before_layers
        ):
            tokens = math.prod(peak.batch_shape) / max(math.prod(root.shape), 1)
            self._follow_layers(root, tokens, digest.rest_before_layers)

    def of_fewer_rows(self, share: float) -> Saving:
        layout = self._digest.layout
        # Under AMP O1 a pass keeps a half-precision copy of each weight, however few its rows.
        copies = self._parts.parameters / 2 if layout.precision != "float32" and not layout.casts_parameters else 0
        chunk = self._digest.lever("loss_chunk_size") * self._digest.header.model.words * LOGIT_BYTES
        steady = copies + (chunk and chunk + self._head_gradient)
        return self._saving(lambda at: at.fixed + share * at.growing, doubt=steady * (1 - share))

    def of_micro_batches(self, share: float) -> Saving:
        """They also do without the buckets that data parallelism keeps, which double the gradients."""
        digest, saving = self._digest, self.of_fewer_rows(share)
        has_buckets = digest.layout.may_shard and not digest.splits_batches
        model = digest.header.model
        trained = model.parameter_bytes * model.trainable_parameters / max(model.parameters, 1)
        buckets = min(max(self._parts.gradients - trained, 0), saving.bytes) if has_buckets else 0
        return Saving(saving.bytes + buckets, saving.doubt + buckets)

    @property
    def logits(self) -> int:
        """One copy, if the logits and their softmax are most of what the pass holds."""
        held = self._peak - self._rest
        is_whole = self._body < self._parts.activations and not self._digest.lever("loss_chunk_size")
        return self._logits if is_whole and held / 2 < _COPIES_OF_LOGITS * self._logits < 2 * held else 0

    def of_split_backbone(self, rows: int) -> Saving:
        """The loss still sees the whole batch, and the replay may hold a second copy of the gradients."""
        return Saving(self._body * (1 - rows // 2 / rows))

    def of_recompute(self) -> Saving:
        return self._saving(lambda at: at.fixed + max(at.growing - at.recomputable, 0))

    def of_loss_chunks(self, share: float) -> Saving:
        chunk = self._logits * share
        in_the_loss = self._head_gradient + self._body + chunk
        if in_use := self._digest.lever("loss_chunk_size"):
            return Saving(in_use * self._digest.header.model.words * LOGIT_BYTES - chunk)
        if self._doubt == math.inf:
            return Saving(min(_COPIES_OF_LOGITS * self._logits - chunk, self._peak - self._rest))

        def level(at: _Moment) -> float:
            return max(at.fixed + (at.growing if at.in_a_block else min(at.growing, self._body)), in_the_loss)

        return self._saving(level, doubt=chunk / 4)

    def of_releasing_gradients(self) -> Saving:
        return self._saving(lambda at: at.fixed + at.growing - at.unmade)

    def _saving(self, level: Callable[[_Moment], float], doubt: float = 0) -> Saving:
        digest = self._digest
        between_passes = max(digest.steps.phase_peak(phase) for phase in ("data", "optimizer", "other"))
        after = max(self._rest + max(map(level, self._moments)), between_passes)
        # Evaluation may hold the new peak, or shrink too.
        elsewhere = max((peak.bytes for peak in digest.peaks.values() if peak.stage != "train"), default=0)
        return Saving(self._peak - after, self._doubt + doubt + max(elsewhere - after, 0))

    def _follow_layers(self, root: Layer, tokens: float, rest: int) -> None:
        """The peak's batch has `tokens` times those of the measured one, which began with `rest` bytes alive."""
        digest, parts = self._digest, self._parts
        layers = list(digest.layers.values())
        blocks = [digest.layers[name] for name in digest.header.model.blocks if name in digest.layers]
        in_blocks = sum(block.activations for block in blocks)
        # Attention grows faster than the tokens, so the blocks get whatever the rest leaves of the peak's activations.
        growth = (parts.activations - tokens * (root.activations - in_blocks)) / in_blocks if in_blocks > 0 else tokens
        freed = (max(growth * block.activations - tokens * block.output_bytes, 0) for block in blocks)
        freed_before = [0, *accumulate(freed)]
        numbers = {block.name: number for number, block in enumerate(blocks)}
        place = {layer.name: _block_of(layer.name, numbers) for layer in layers}
        outside = [layer for layer in layers if place[layer.name] is None]
        leading = takewhile(lambda layer: place[layer.name] is None, layers if blocks else [])
        below = {layer.name for layer in leading if layer.own_trained_bytes and layer.type.endswith("Embedding")}
        self._head_gradient = max(layer.own_trained_bytes for layer in outside)
        logits = [size for layer in outside if 3 * (size := tokens * layer.own_activations) > self._logits > 0]
        self._body = parts.activations - sum(logits)
        # The first gradient of a tied weight waits for its second.
        tied = sum(layer.own_trained_bytes for layer in layers if layer.own_trained_bytes > layer.parameter_bytes)
        at_the_loss = digest.steps.phase_peak("forward") - self._rest
        self._moments = [_Moment(0, at_the_loss, freed_before[-1], parts.gradients)]
        for layer, unmade in zip(layers, accumulate(layer.own_trained_bytes for layer in layers), strict=True):
            if layer.backward_peak:
                above, block = layer.backward_peak - rest, place[layer.name]
                fixed = min(min(layer.own_trained_bytes, layer.parameter_bytes) + tied, above)
                if layer.name in below:  # backward ends here, and data parallelism then fills its last buckets
                    fixed = max(fixed, above - layer.activations - 2 * layer.output_bytes)
                of_blocks = above - fixed if block is not None else min(above - fixed, in_blocks)
                growing = growth * of_blocks + tokens * (above - fixed - of_blocks)
                recomputable = freed_before[-1 if block is None else block]
                self._moments.append(_Moment(fixed, growing, recomputable, unmade, in_a_block=block is not None))
        self._doubt = abs(self._rest + max(at.fixed + at.growing for at in self._moments) - self._peak)
        if digest.header.device != "cpu":
            self._doubt += _ALIGNMENT * len(layers)
        # Gradients that are made anew in each backward, and gathered weights, pass for memory that grows with the rows.
        if digest.argument("release_grads") or digest.layout.sharding_stage == 3:
            self._doubt += digest.layout.sharding_degree * sum(layer.own_trained_bytes for layer in layers)


def _block_of(name: str, numbers: dict[str, int]) -> int | None:
    while name and name not in numbers:
        name = name.rpartition(".")[0]
    return numbers.get(name)
