"""Makes the MLPs and attentions of a model's blocks run in chunks, for one forward and backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from paddle_trainer.compat.backward import BackwardTracker, ErrorRelay
from paddle_trainer.compat.blocks import makes_masks, wrapping_mask_maker
from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.compat.layer_state import sublayers_of, tree
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.language import tr
from paddle_trainer.levers.chunked_blocks import parts
from paddle_trainer.levers.chunked_blocks.attention import ChunkedAttention, by_keyword
from paddle_trainer.levers.chunked_blocks.chunked_call import (
    BackwardWatch,
    BlockChunkError,
    TokenFunction,
    run_in_chunks,
)
from paddle_trainer.levers.chunked_blocks.masks import LazyMask
from paddle_trainer.levers.known_code.provenance import is_base_model, users_code_in
from paddle_trainer.levers.known_code.replacements import is_known_code
from paddle_trainer.levers.micro_batch.splitting import spans
from paddle_trainer.levers.replay.replay import LayerCall
from paddle_trainer.protocols import Call, PaddleLayer, Tensor
from paddle_trainer.spelling import spelled

__all__ = ["BlockChunkError", "BlockChunking", "BlockChunks", "block_chunking_refusal", "block_config"]

_DESCRIBED = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads")


class BlockChunks:
    """How a pass's tokens are divided. A forecast overrides `of`, to run fewer chunks."""

    def __init__(self, size: int) -> None:
        self.size = size

    def positions(self, samples: int) -> int:
        """Count the positions in a chunk. It has the same ones of every sample."""
        return max(self.size // samples, 1)

    def of(self, samples: int, length: int) -> Sequence[range]:
        """List the chunks' positions. With fewer than two, the call runs as it would without us."""
        return spans(length, self.positions(samples))


def block_chunking_refusal(model: PaddleLayer) -> str | None:
    """Say why no part of a model's blocks can run in chunks, if none can."""
    if is_static(model):
        return tr("the model is compiled with to_static")
    if not _blocks_by_part(model):
        return tr("{model} has no MLP or attention that is known to allow it", model=type(model).__name__)
    return None


def block_config(model: PaddleLayer) -> dict[str, object]:
    """Describe the blocks as a trace's `Model.config` does. It is empty if they cannot run in chunks."""
    if block_chunking_refusal(model):
        return {}
    found = _blocks_by_part(model)
    config = next(filter(None, (vars(layer).get("config") for layer in tree(model))), None)
    described = {name: getattr(config, name) for name in _DESCRIBED if hasattr(config, name)}
    return described | {"use_flash_attention": not any(map(parts.attention_style, found))}


def _blocks_by_part(model: PaddleLayer) -> dict[PaddleLayer, PaddleLayer]:
    found: dict[PaddleLayer, PaddleLayer] = {}
    for block in tree(model):
        found |= {part: block for part in sublayers_of(block) if parts.is_mlp(part) or parts.attention_style(part)}
    return found


class BlockChunking:
    """Runs each part in chunks unless something stands in the way. It then runs whole, and `warn` gets the reason."""

    def __init__(self, model: PaddleLayer, chunks: BlockChunks, warn: Callable[[str], None]) -> None:
        self._blocks = _blocks_by_part(model)
        self._chunks = chunks
        self._warn = warn
        self._watch = BackwardWatch(BackwardTracker(), ErrorRelay())
        self._ways: dict[PaddleLayer, set[bool]] = {}  # whether each part has run in chunks, in its calls so far

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        # Never muted: upstream's recompute must find in backward the chunks that dropout drew for in forward.
        with (
            self._watch.errors.unwrapping(),
            self._watch.calls.tracking(),
            LAYER_CALL.subscribed(self._on_layer_call, always=True),
        ):
            yield

    def _on_layer_call(self, call_layer: Call, layer: PaddleLayer, /, *args: object, **kwargs: object) -> object:
        if layer in self._blocks:
            call = LayerCall(call_layer, layer, args, kwargs)
            if parts.is_mlp(layer):
                return self._run_mlp(call)
            return self._run_attention(call)
        if makes_masks(layer) and is_base_model(layer) and self._may_put_off_masks(layer):
            with wrapping_mask_maker(layer, lambda make: partial(self._make_mask, make)):
                return call_layer(layer, *args, **kwargs)
        return call_layer(layer, *args, **kwargs)

    def _run_mlp(self, call: LayerCall) -> object:
        call_layer, mlp = call.call_layer, call.layer
        if len(call.args) != 1 or call.kwargs:
            return call.run()
        hidden: Any = call.args[0]
        chunks: Sequence[range] = ()
        if hidden.ndim == 3:
            chunks = self._chunks.of(*hidden.shape[:2])
        if len(chunks) < 2 or not self._may_chunk(mlp):
            return call.run()
        function = TokenFunction(mlp, lambda _, hidden: call_layer(mlp, hidden), {"hidden": 1}, mlp.parameters())
        return run_in_chunks(function, {"hidden": hidden}, chunks, self._watch)

    def _run_attention(self, call: LayerCall) -> object:
        layer = call.layer
        style = parts.attention_style(layer)
        wants_weights = by_keyword(layer.forward, call.args, call.kwargs).get("output_attentions")
        if style is None or wants_weights or not self._may_chunk(layer):
            return call.replacing(LazyMask, LazyMask.whole).run()
        with style.wrapping(layer, partial(ChunkedAttention, layer, style, self._chunks.of, self._watch)):
            return call.run()

    def _may_chunk(self, part: PaddleLayer) -> bool:
        name = type(part).__name__
        obstacle = parts.obstacle_in(part)
        if not is_known_code(self._blocks[part]):  # it may read the weights of attention, which chunks do not keep
            forward = f"{type(self._blocks[part]).__name__}.forward"
            obstacle = tr("{name} is your own code", name=forward)
        ways = self._ways.setdefault(part, set())
        ways.add(obstacle is None)
        if len(ways) > 1 and self._watch.calls.current:
            message = tr(
                "Cannot recompute {name} in chunks: your code was in it for only some of its calls in this step. "
                "Set {setting}.",
                name=name,
                setting=spelled("block_chunk_size", 0),
            )
            raise self._watch.errors.noted(BlockChunkError(message))
        if obstacle:
            self._warn(tr("block_chunk_size leaves {name} whole: {obstacle}.", name=name, obstacle=obstacle))
        return obstacle is None

    def _may_put_off_masks(self, model: PaddleLayer) -> bool:
        """Tell whether nothing but listed attentions would get this model's masks."""
        layers = tree(model)
        of_its_family = [layer for layer in layers if type(layer).__module__ == type(model).__module__]
        styles = filter(None, map(parts.attention_style, of_its_family))
        return any(style.takes_lazy_mask for style in styles) and not users_code_in(layers)

    def _make_mask(self, make: Call, *args: object, **kwargs: object) -> Tensor | LazyMask:
        options = by_keyword(make, args, kwargs)
        padding = options.pop("attention_mask")
        samples, length = options.pop("input_shape")
        cached = options.pop("past_key_values_length")
        is_plain = padding is not None and list(padding.shape) == [samples, cached + length]
        # Upstream fills in a sliding window row by row, in Python. That is too slow to repeat for each block.
        is_causal = not (options.get("or_mask_function") or options.get("sliding_window_size"))
        if is_plain and is_causal and len(self._chunks.of(samples, length)) > 1:
            return LazyMask(partial(make, **options), padding.detach(), length)
        mask: Tensor = make(*args, **kwargs)
        return mask
