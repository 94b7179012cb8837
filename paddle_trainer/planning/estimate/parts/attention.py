"""The decoder's attention: grouped or latent projections, rotary positions, and flash attention or its scores."""

from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_trainer.compat.simulated_gpu import flash_attention, rotary_embedding
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.description import DecoderParts, LatentSizes
from paddle_trainer.planning.estimate.parts.linear import Projection, Split
from paddle_trainer.planning.estimate.parts.norm import RmsNorm


class Positions(NamedTuple):
    """What all layers share of a batch's positions."""

    cosines: Tensor
    sines: Tensor
    mask: Tensor | None  # flash attention needs none

    def copied(self) -> "Positions":
        return Positions(self.cosines.clone(), self.sines.clone(), self.mask)


class Heads(NamedTuple):
    """Each has the axes sample, position, head and channel."""

    queries: Tensor
    keys: Tensor
    values: Tensor


def positions_of(job: Job, parts: DecoderParts, hidden: Tensor) -> Positions:
    rows, length, _ = hidden.shape
    shape = [rows, length, 1, parts.attention.rotary_size]
    mask = None
    if parts.code.always_masks or not job.flash_attention:
        mask = paddle.zeros([rows, 1, length, length], hidden.dtype)
    return Positions(paddle.ones(shape, hidden.dtype), paddle.ones(shape, hidden.dtype), mask)


class Attention(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, job: Job, parts: DecoderParts) -> None:
        super().__init__()
        attention = parts.attention
        self._parts = parts
        self._is_flash = job.flash_attention
        if attention.tabled_positions:
            self.register_buffer(
                "angles", paddle.ones([2, attention.tabled_positions, attention.rotary_size], job.dtype)
            )
        value_size = attention.head_size
        if attention.latent:
            value_size = attention.latent.value_size
            self.heads = _LatentHeads(job, parts, attention.latent)
        else:
            self.heads = _GroupedHeads(job, parts)
        if attention.has_sinks:
            self.sinks = self.create_parameter([attention.heads // job.tensor_parallel], dtype=job.dtype)
        self.output = Projection(
            job, "o_proj", attention.heads * value_size, parts.width,
            has_bias=attention.has_output_bias, split=Split.INPUTS,
        )  # fmt: skip

    def forward(self, hidden: Tensor, positions: Positions) -> Tensor:
        if self._parts.attention.tabled_positions:
            positions = positions.copied()
        heads = self.heads(hidden, positions)
        if self._is_flash:
            attended = self._flash(heads, positions.mask)
        else:
            attended = self._with_scores(heads, positions.mask)
        return self.output(attended.reshape([*hidden.shape[:2], -1]))

    def _flash(self, heads: Heads, mask: Tensor | None) -> Tensor:
        if self._parts.code.repeats_keys:
            heads = _for_every_head(heads)
        queries, keys, values = heads
        value_size = values.shape[-1]
        if value_size < queries.shape[-1]:  # the kernel wants heads of one size
            padding = paddle.zeros([*values.shape[:-1], queries.shape[-1] - value_size], values.dtype)
            return flash_attention(queries, keys, paddle.concat([values, padding], axis=-1))[..., :value_size]
        attended = flash_attention(queries, keys, values, mask)
        if self._parts.attention.has_sinks:  # they scale the kernel's result, which is kept beside the scaled one
            return attended * self.sinks.reshape([-1, 1])
        return attended

    def _with_scores(self, heads: Heads, mask: Tensor) -> Tensor:
        queries, keys, values = (each.transpose([0, 2, 1, 3]) for each in _for_every_head(heads))
        if self._parts.code.scales_queries:
            queries = paddle.scale(queries, 0.5)
        scores = paddle.matmul(queries, keys.transpose([0, 1, 3, 2])) + mask
        if self._parts.attention.has_sinks:
            sinks = self.sinks.reshape([1, -1, 1, 1]).expand([*scores.shape[:-1], 1])
            shares = functional.softmax(paddle.concat([scores, sinks], axis=-1))[..., :-1]
        else:
            with paddle.amp.auto_cast(False):
                shares = functional.softmax(scores.astype("float32")).astype(values.dtype)
        shares = functional.dropout(shares, self._parts.attention.dropout)
        return paddle.matmul(shares, values).transpose([0, 2, 1, 3])


class _GroupedHeads(paddle.nn.Layer):  # type: ignore[misc]
    """Several heads of queries share one of keys and values. In multi-head attention a group has one head."""

    def __init__(self, job: Job, parts: DecoderParts) -> None:
        super().__init__()
        attention = parts.attention
        self._parts = parts
        query_width = attention.heads * attention.head_size
        key_width = attention.key_value_heads * attention.head_size
        widths = {"q_proj": query_width, "k_proj": key_width, "v_proj": key_width}
        self._own_widths = [width // job.tensor_parallel for width in widths.values()]
        if parts.code.fuses_qkv:
            widths = {"qkv_proj q_proj k_proj": sum(widths.values())}
        self.projections = paddle.nn.LayerDict()
        for names, width in widths.items():
            projection = Projection(
                job, names, parts.width, width, has_bias=attention.has_qkv_bias, split=Split.OUTPUTS
            )
            self.projections[projection.names[0]] = projection
        if attention.has_wide_norms:
            self.query_norm, self.key_norm = (RmsNorm(parts, width) for width in self._own_widths[:2])
        elif attention.has_head_norms:
            self.query_norm, self.key_norm = RmsNorm(parts, attention.head_size), RmsNorm(parts, attention.head_size)

    def forward(self, hidden: Tensor, positions: Positions) -> Heads:
        attention = self._parts.attention
        projected = [projection(hidden) for projection in self.projections.values()]
        if len(projected) == 1:
            projected = paddle.split(projected[0], self._own_widths, axis=-1)
        if attention.has_wide_norms:
            projected = [self.query_norm(projected[0]), self.key_norm(projected[1]), projected[2]]
        queries, keys, values = (_in_heads(each, attention.head_size) for each in projected)
        if attention.has_head_norms:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        return Heads(
            _with_positions(self._parts, queries, positions), _with_positions(self._parts, keys, positions), values
        )


class _LatentHeads(paddle.nn.Layer):  # type: ignore[misc]
    """Keys and values come from one narrow projection. All heads share the channels of a key that take positions."""

    def __init__(self, job: Job, parts: DecoderParts, latent: LatentSizes) -> None:
        super().__init__()
        attention = parts.attention
        self._parts = parts
        self._value_size = latent.value_size
        self._plain_size = attention.head_size - attention.rotary_size

        def narrow(names: str, width: int) -> Projection:
            return Projection(job, names, parts.width, width, has_bias=attention.has_qkv_bias, split=Split.NOTHING)

        def to_heads(names: str, width: int, head_size: int) -> Projection:
            return Projection(job, names, width, attention.heads * head_size, has_bias=False, split=Split.OUTPUTS)

        if latent.query_rank:
            self.queries = _Through(
                narrow("q_a_proj", latent.query_rank),
                RmsNorm(parts, latent.query_rank),
                to_heads("q_b_proj", latent.query_rank, attention.head_size),
            )
        else:
            self.queries = to_heads("q_proj", parts.width, attention.head_size)
        self.rotary_key = narrow("kv_a_proj_with_mqa", attention.rotary_size)
        self.keys_and_values = _Through(
            narrow("kv_a_proj_with_mqa", latent.key_value_rank),
            RmsNorm(parts, latent.key_value_rank),
            to_heads("kv_b_proj", latent.key_value_rank, self._plain_size + latent.value_size),
        )

    def forward(self, hidden: Tensor, positions: Positions) -> Heads:
        queries = _in_heads(self.queries(hidden), self._parts.attention.head_size)
        keys_and_values = _in_heads(self.keys_and_values(hidden), self._plain_size + self._value_size)
        plain_keys, values = paddle.split(keys_and_values, [self._plain_size, self._value_size], axis=-1)
        rotary_keys = self.rotary_key(hidden).unsqueeze(2).expand([-1, -1, queries.shape[2], -1])
        keys = paddle.concat([_rotated(self._parts, rotary_keys, positions), plain_keys], axis=-1)
        return Heads(_with_positions(self._parts, queries, positions), keys, values)


class _Through(paddle.nn.Layer):  # type: ignore[misc]
    """A narrow projection, its norm, and the projection from there to the heads."""

    def __init__(self, narrow: Projection, norm: RmsNorm, widen: Projection) -> None:
        super().__init__()
        self.narrow, self.norm, self.widen = narrow, norm, widen

    def forward(self, hidden: Tensor) -> Tensor:
        return self.widen(self.norm(self.narrow(hidden)))


def _in_heads(projected: Tensor, head_size: int) -> Tensor:
    return projected.reshape([*projected.shape[:2], -1, head_size])


def _with_positions(parts: DecoderParts, heads: Tensor, positions: Positions) -> Tensor:
    """Rotate those channels of each head that take the position."""
    rotary_size = parts.attention.rotary_size
    if rotary_size == heads.shape[-1]:
        return _rotated(parts, heads, positions)
    rotary, plain = paddle.split(heads, [rotary_size, heads.shape[-1] - rotary_size], axis=-1)
    return paddle.concat([_rotated(parts, rotary, positions), plain], axis=-1)


def _rotated(parts: DecoderParts, heads: Tensor, positions: Positions) -> Tensor:
    if parts.attention.fuses_rotation:
        return rotary_embedding(heads)
    dtype = heads.dtype
    if parts.code.rotates_in_float32:
        heads = heads.astype("float32")
    swapped = paddle.flip(heads, -1)  # as large as the copy with its halves swapped
    return (heads * positions.cosines + swapped * positions.sines).astype(dtype)


def _for_every_head(heads: Heads) -> Heads:
    """Repeat the keys and the values for each head of their group."""
    group = heads.queries.shape[2] // heads.keys.shape[2]
    if group == 1:
        return heads
    return Heads(heads.queries, heads.keys.tile([1, 1, group, 1]), heads.values.tile([1, 1, group, 1]))
