"""Puts the parts together into a causal language model that returns its loss."""

from types import SimpleNamespace

import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.nn import functional

from paddle_trainer.compat.simulated_gpu import gathered
from paddle_trainer.language import tr
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.attention import Attention, Positions, positions_of
from paddle_trainer.planning.estimate.parts.description import DecoderParts
from paddle_trainer.planning.estimate.parts.feed_forward import Experts, Mlp
from paddle_trainer.planning.estimate.parts.fused_loss import FusedLoss
from paddle_trainer.planning.estimate.parts.linear import Projection
from paddle_trainer.planning.estimate.parts.norm import RmsNorm
from paddle_trainer.protocols import Call

MULTI_TOKEN = "multi_token"  # the names of those layers' weights begin with it


class Decoder(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, job: Job, parts: DecoderParts) -> None:
        super().__init__()
        self._job = job
        self._parts = parts
        self._held: list[Tensor] = []  # PaddleFleet holds a batch's logits until the next batch has its loss
        self.enable_recompute = False  # upstream's name for the switch
        self.config = SimpleNamespace(vocab_size=parts.vocabulary, tensor_parallel_degree=job.tensor_parallel)
        if job.tensor_parallel > 1:
            self.embedding = meta_parallel.VocabParallelEmbedding(parts.vocabulary, parts.width)
        else:
            self.embedding = paddle.nn.Embedding(parts.vocabulary, parts.width)
        self.blocks = paddle.nn.LayerList([Block(job, parts, number) for number in range(parts.depth)])
        self.norm = RmsNorm(parts, parts.width)
        self.lm_head = _WordHead(job, parts, self.embedding.weight)
        self._multi_token_layers = [
            self.add_sublayer(f"{MULTI_TOKEN}_{number}", _MultiTokenLayer(job, parts))
            for number in range(parts.multi_token_layers)
        ]
        if job.lora:
            self._train_only_adapters()

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the loss, if there are labels, and the logits."""
        is_fleet = self._parts.code.library == "paddlefleet"
        if is_fleet and self._job.accumulation > 1 and self._job.pipeline_parallel == 1:
            self._held = [paddle.empty([*input_ids.shape, self.lm_head.weight.shape[0]], self._job.precision)]
        norms = [self.norm, *(layer.last_norm or self.norm for layer in self._multi_token_layers)]
        logits = [self.lm_head(norm(hidden)) for norm, hidden in zip(norms, self._last_states(input_ids), strict=True)]
        losses = [self._loss(each, labels) for each in logits if labels is not None]
        if is_fleet:
            self._held = logits
        if labels is None:
            return tuple(logits)
        return sum(losses[1:], losses[0]), *logits

    def _last_states(self, input_ids: Tensor) -> list[Tensor]:
        """Return the hidden states that predict the next token, and those that predict each one after it."""
        hidden = self.embedding(input_ids).astype(self.embedding.weight.dtype)
        embedded = hidden if self._multi_token_layers else None
        positions = self._positions = positions_of(self._job, self._parts, hidden)  # kept, so that no block frees them
        for block in self.blocks:
            if self.enable_recompute and self._parts.code.checkpoints_positions:
                positions = self._positions.copied()
            hidden = self._checkpointed(block, hidden, *positions)
        states = [hidden]
        for layer in self._multi_token_layers:
            states.append(self._checkpointed(layer, states[-1], embedded, *positions))
        return states

    def _checkpointed(self, function: Call, hidden: Tensor, *more: object) -> Tensor:
        if self.enable_recompute and not hidden.stop_gradient:
            return fleet.utils.recompute(function, hidden, *more)
        return function(hidden, *more)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._job.fused_loss:
            return logits.mean()
        if self._parts.code.library == "paddleformers":  # its recompute covers the loss too
            return self._checkpointed(self._cross_entropy, logits, labels)
        return self._cross_entropy(logits, labels)

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        with paddle.amp.auto_cast(False):
            labels = labels.unsqueeze(-1)
            if self._parts.code.library == "paddlenlp":
                wide = logits.astype("float32")
            else:
                wide = paddle.cast(logits, "float32")  # a copy, even of float32
            if logits.shape[-1] < self._parts.vocabulary:
                return meta_parallel.ParallelCrossEntropy()(wide, labels).mean()
            return functional.cross_entropy(wide, labels, reduction="none").mean()

    def _train_only_adapters(self) -> None:
        names = {name for layer in self.sublayers() if isinstance(layer, Projection) for name in layer.names}
        for target in self._job.lora_targets:
            if not any(target in name for name in names):
                raise ConfigError(
                    tr(
                        "no linear layer's name holds {target!r}. There are: {names:names}",
                        target=target,
                        names=sorted(names),
                    )
                )
        for name, parameter in self.named_parameters():
            parameter.stop_gradient = "lora_" not in name


class Block(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, job: Job, parts: DecoderParts, number: int) -> None:
        super().__init__()
        self._parts = parts
        self.attention_norm = RmsNorm(parts, parts.width)
        self.attention = Attention(job, parts)
        self.mlp_norm = RmsNorm(parts, parts.width)
        if parts.mlp and not (parts.experts and number in parts.experts.layers):
            self.mlp = Mlp(job, parts, parts.mlp)
        elif parts.experts:
            self.mlp = Experts(job, parts, parts.experts)
        self.after_attention = self._norm_after()
        self.after_mlp = self._norm_after()

    def forward(self, hidden: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor | None) -> Tensor:
        positions = Positions(cosines, sines, mask)  # recompute finds tensors only among the arguments themselves
        hidden = hidden + self._dropped(self.after_attention(self.attention(self.attention_norm(hidden), positions)))
        return hidden + self._dropped(self.after_mlp(self.mlp(self.mlp_norm(hidden))))

    def _norm_after(self) -> paddle.nn.Layer:
        if self._parts.has_norms_after:
            return RmsNorm(self._parts, self._parts.width)
        return paddle.nn.Identity()

    def _dropped(self, hidden: Tensor) -> Tensor:
        return functional.dropout(hidden, self._parts.hidden_dropout)


class _MultiTokenLayer(paddle.nn.Layer):  # type: ignore[misc]
    """Joins the last hidden state with the next token's embedding, and runs one more block on that."""

    def __init__(self, job: Job, parts: DecoderParts) -> None:
        super().__init__()
        self.hidden_norm = RmsNorm(parts, parts.width)
        self.embedding_norm = RmsNorm(parts, parts.width)
        self.join = paddle.nn.Linear(2 * parts.width, parts.width, bias_attr=False)
        self.block = Block(job, parts, 0 if parts.has_dense_multi_token_layers else parts.depth - 1)
        # ERNIE's dense ones share the model's last norm.
        self.last_norm = None if parts.has_dense_multi_token_layers else RmsNorm(parts, parts.width)

    def forward(self, hidden: Tensor, embedded: Tensor, *positions: Tensor | None) -> Tensor:
        joined = self.join(paddle.concat([self.hidden_norm(hidden), self.embedding_norm(embedded)], axis=-1))
        return self.block(joined, *positions)


class _WordHead(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, job: Job, parts: DecoderParts, embeddings: Tensor) -> None:
        super().__init__()
        self._parts = parts
        self._ranks = job.tensor_parallel
        self._fused_tokens = job.fused_loss
        if parts.ties_head:
            self.weight = embeddings
        else:
            self.weight = self.create_parameter(embeddings.shape, dtype=job.dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the logits or, if the loss is fused with the head, each token's loss."""
        if self._fused_tokens:
            words = self.weight.shape[0] if self._parts.splits_logits else self._parts.vocabulary
            return FusedLoss.apply(hidden, self.weight, self._fused_tokens * words)
        logits = paddle.matmul(hidden, self.weight, transpose_y=True)
        if self._ranks > 1 and not self._parts.splits_logits:
            logits = gathered(logits, self._ranks)
        if self._parts.caps_logits:
            logits = paddle.scale(paddle.tanh(paddle.scale(logits, 0.5)), 2.0)
        if self._parts.code.widens_logits:
            return logits.astype("float32")
        return logits
