"""Keeps a language model from making the logits of all its tokens.

The product that gives a value for each word is held back (`logits.py`). When it reaches Paddle's cross-entropy, each
token's loss is computed in chunks (`token_losses.py`). The model's own criterion then goes on with those, unchanged.
"""

import contextlib
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import _C_ops
from paddle.autograd import PyLayer
from paddle.base import core
from paddle.distributed import collective, fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import ForwardPostHooks

from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.storage import bytes_of, storage_of
from paddle_trainer.compat.tensors import tree
from paddle_trainer.compat.write_barrier import barrier
from paddle_trainer.layout import Layout
from paddle_trainer.levers.chunked_loss.logits import UnchunkableError, Withheld, WithheldLogits, logits_needed, refuse
from paddle_trainer.levers.chunked_loss.token_losses import ChunkedLosses, Chunks, Term
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.known_code.origins import is_library
from paddle_trainer.log import logger
from paddle_trainer.nesting import is_tensor, leaves
from paddle_trainer.protocols import Call, Trainer

__all__ = ["Head", "UnchunkableError", "can_chunk", "chunked_loss", "chunking_refusal", "find_head"]

_RECOMPUTE_OPTIONS = ("preserve_rng_state", "use_reentrant", "offload_indices")
# The last step's, for what it has learnt of the criterion.
_chunks_of: weakref.WeakKeyDictionary[paddle.nn.Layer, Chunks] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Head:
    words: int  # on this rank
    width: int
    trains: bool


class _Vocabulary:
    """Tells the head's product from all others: it gives a value for each word."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        layers = tree(model)
        self.embeddings: list[paddle.nn.Layer] = [layer for layer in layers if _is_embedding(layer)]
        config = getattr(model, "config", None)
        stated = {getattr(config, name, None) or 0 for name in ("vocab_size", "padded_vocab_size")} - {0}
        sizes = stated or {max((layer.weight.shape[0] for layer in self.embeddings), default=0)}
        self._sizes = sizes | {size // max(getattr(config, "tensor_parallel_degree", 1), 1) for size in sizes}
        lists = (layer for layer in layers if isinstance(layer, paddle.nn.LayerList))
        in_blocks = {layer for each in lists for layer in tree(each)}
        self.owners = [layer for layer in layers if layer not in in_blocks and self.weights_of(layer)]
        self._is_ambiguous = any(map(self.weights_of, in_blocks))  # a block is as wide as the vocabulary

    def weights_of(self, layer: paddle.nn.Layer) -> list[paddle.Tensor]:
        """Those with an entry for each word."""
        return [each for each in layer._parameters.values() if each is not None and self._sizes & set(each.shape)]

    def size_in(self, weight: paddle.Tensor) -> int:
        return int(max(self._sizes & set(weight.shape)))

    def is_head(self, term: Term) -> bool:
        if not (is_tensor(term.hidden) and is_tensor(term.weight)) or term.weight.ndim != 2:
            return False
        if term.words not in self._sizes or term.hidden.ndim < 2 or 0 in term.hidden.shape:
            return False
        names = (weight.name for layer in self.owners for weight in self.weights_of(layer))
        return not self._is_ambiguous or term.weight.name in names


def _is_embedding(layer: paddle.nn.Layer) -> bool:
    return isinstance(layer, paddle.nn.Embedding | fleet.meta_parallel.VocabParallelEmbedding)


def find_head(model: paddle.nn.Layer) -> Head | None:
    """Without running the model, so it misses a head that is only a product with the embedding in the user's code."""
    vocabulary = _Vocabulary(model)
    heads = [layer for layer in vocabulary.owners if not _is_embedding(layer)]
    # A tied head may own nothing but its bias.
    weights = (weight for layer in [*heads, *vocabulary.embeddings] for weight in vocabulary.weights_of(layer))
    weight = next((weight for weight in weights if weight.ndim == 2), None)
    if weight is None or not vocabulary.embeddings or not (heads or _names_a_head(model)):
        return None
    words = vocabulary.size_in(weight)
    return Head(words, sum(weight.shape) - words, not weight.stop_gradient)


def _names_a_head(model: paddle.nn.Layer) -> bool:
    """As upstream's do that have no layer for it."""
    try:
        return hasattr(model, "lm_head") or model.get_output_embeddings() is not None
    except (AttributeError, NotImplementedError):
        return False


def chunking_refusal(trainer: Trainer) -> str | None:
    """Why the loss is sure not to be chunked, if it is."""
    model = trainer.model
    if mode := Layout.of_trainer(trainer).chunked_loss_refusal:
        return f"it does not work with {mode}"
    if is_static(model):
        return "the model is compiled with to_static"
    if switch := _fused_loss(getattr(model, "config", None)):
        return f"the model's {switch} already takes the place of its head and its loss"
    if all(map(is_library, tree(model))) and not find_head(model):
        return f"{type(model).__name__} has no head that gives a logit for each word"
    return None


def _fused_loss(config: object) -> str | None:
    """Upstream's own switch that is on. PaddleFormers' makes the whole logits unless it also has a length."""
    if getattr(config, "use_fused_linear_cross_entropy", False):
        return "use_fused_linear_cross_entropy"
    has_length = getattr(config, "loss_subbatch_sequence_length", 1) > 0
    return "use_fused_head_and_loss_fn" if has_length and getattr(config, "use_fused_head_and_loss_fn", False) else None


def can_chunk(trainer: Trainer) -> bool:
    """Whether it can be chosen for the user: there is a head, and none of their code gets to see the logits."""
    layers = provenance.layers_of(trainer)
    code = [trainer.compute_loss, trainer.training_step]
    code += [] if trainer.criterion is None else [trainer.criterion]
    is_seen = provenance.users_code_in(layers) or not all(map(is_library, code))
    return not (is_seen or any(map(_has_soft_labels, layers)) or chunking_refusal(trainer))


def _has_soft_labels(layer: paddle.nn.Layer) -> bool:
    return any(vars(layer).get(name) for name in ("label_smoothing", "soft_label"))


@contextlib.contextmanager
def chunked_loss(
    model: paddle.nn.Layer, size: int | Chunks, may_be_whole: Callable[[int], bool] = lambda size: False
) -> Iterator[None]:
    """Inside, logits exist for `size` tokens at a time. Code that needs more of them raises `UnchunkableError`.

    `may_be_whole` gets the bytes of all the logits, and can leave them as they are.
    """
    is_first = model not in _chunks_of
    if isinstance(size, Chunks):
        chunks = size
    else:
        chunks = _chunks_of[model] = Chunks(size, guesses=is_first or _chunks_of[model].guesses)
    products = _Products(_Vocabulary(model), chunks, may_be_whole)
    with contextlib.ExitStack() as patches:
        for owner, name, around in [*products.patches(), *_USES]:
            if hasattr(owner, name):
                patches.enter_context(intercepted(owner, name, around))
        barrier.open(products.note_write)
        patches.callback(barrier.close, products.note_write)
        patches.enter_context(_through_pylayers())
        patches.enter_context(_explaining_rejections())
        yield
    if is_first and not products.has_met_head and not isinstance(size, Chunks):
        logger.warning("loss_chunk_size did nothing: the model made no logits with Paddle's matmul or linear.")


class _Products:
    """Watches every way of multiplying by the head."""

    def __init__(self, vocabulary: _Vocabulary, chunks: Chunks, may_be_whole: Callable[[int], bool]) -> None:
        self.has_met_head = self._has_withheld = False
        self._may_be_whole = may_be_whole
        self._vocabulary = vocabulary
        self._chunks = chunks

    def patches(self) -> list[tuple[object, str, Call]]:
        return [
            *((owner, "matmul", self._matmul) for owner in (_C_ops, paddle, paddle.tensor)),
            (paddle.Tensor, "__matmul__", self._matmul),
            (_C_ops, "linear", self._linear),
            (_C_ops, "linear_v2", self._linear),
            (core.eager, "run_backward", self._backward),
        ]

    def note_write(self, target: paddle.Tensor) -> None:
        self._chunks.writes[storage_of(target)] += 1

    def _withhold(self, term: Term) -> WithheldLogits | None:
        if not self._vocabulary.is_head(term):
            return None
        self.has_met_head = True
        if self._may_be_whole(bytes_of(term.hidden) // term.hidden.shape[-1] * term.words):
            return None
        self._has_withheld = True
        return WithheldLogits.of_product(term, self._chunks)

    def _matmul(self, matmul: Call, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("x", "y", "transpose_x", "transpose_y"), args, strict=False)) | kwargs
        term = Term(given.get("x"), given.get("y"), bool(given.get("transpose_y")))
        logits = None if given.get("transpose_x") or given.get("out") is not None else self._withhold(term)
        return matmul(*args, **kwargs) if logits is None else logits

    def _linear(self, linear: Call, hidden: Any, weight: Any, bias: Any, *is_transposed: bool) -> Any:
        if (logits := self._withhold(Term(hidden, weight, *is_transposed))) is None:
            return linear(hidden, weight, bias, *is_transposed)
        return logits if bias is None else (logits + bias).astype(logits.dtype)

    def _backward(self, run: Call, tensors: object, gradients: object, retain_graph: bool, *more: object) -> object:
        if retain_graph and self._has_withheld:  # a second backward through a PyLayer ends the process
            raise _only_plain_backward("backward is called with retain_graph=True")
        return run(tensors, gradients, retain_graph, *more)


def _only_plain_backward(instead: str) -> UnchunkableError:
    return UnchunkableError(
        f"loss_chunk_size gives the loss's whole gradient once, but {instead}. Leave loss_chunk_size unset."
    )


def _as_method(name: str, function: Call, *args: Any, **kwargs: Any) -> Any:
    is_withheld = args and isinstance(args[0], Withheld)
    return getattr(args[0], name)(*args[1:], **kwargs) if is_withheld else function(*args, **kwargs)


def _add(operator: Call, first: Any, second: Any, **options: object) -> Any:
    if not _holds_withheld((first, second)) or options.get("out") is not None:
        return operator(first, second, **options)
    return first + second if isinstance(first, Withheld) else second + first


def _cross_entropy(operator: Call, logits: Any, labels: Any, *settings: Any) -> Any:
    if not isinstance(logits, Withheld):
        return operator(logits, labels, *settings)
    has_soft_labels, takes_softmax, _, ignored, axis = settings
    if has_soft_labels or not takes_softmax:
        refuse("soft or smoothed labels" if has_soft_labels else "a cross-entropy without its softmax")
    return Withheld(), logits.cross_entropy(labels, axis, ignored)


def _parallel_cross_entropy(function: Call, logits: Any, labels: Any, group: Any = None, **options: Any) -> Any:
    if not isinstance(logits, WithheldLogits) or options.get("return_softmax"):
        return function(logits, labels, group, **options)
    labels = labels if labels.ndim == logits.ndim else labels.unsqueeze(-1)
    return _gather(function, logits, group).cross_entropy(labels, -1, options.get("ignore_index", -100))


def _gather(function: Call, tensor: Any, group: Any = None) -> Any:
    if not isinstance(tensor, WithheldLogits):
        return function(tensor, group)
    return tensor.joined_over(group or collective._get_default_group())


def _on_a_list(name: str, operator: Call, *args: object, **kwargs: object) -> object:
    """Paddle 2 would take what is withheld for a tensor here, and crash."""
    return refuse(f"`{name}`") if _holds_withheld(args) else operator(*args, **kwargs)


def _recompute(recompute: Call, function: Call, *args: object, **kwargs: object) -> object:
    """PaddleFormers recomputes its loss, so as not to keep the softmax. Here there is none."""
    if not _holds_withheld((args, kwargs)):
        return recompute(function, *args, **kwargs)
    return function(*args, **{name: value for name, value in kwargs.items() if name not in _RECOMPUTE_OPTIONS})


def _outputs_to_reduce(find: Call, wrapper: object, outputs: object) -> Any:
    """Data parallelism looks for unused parameters from a model's outputs."""
    return outputs.factors() if isinstance(outputs, WithheldLogits) else find(wrapper, outputs)


_METHODS = ("reshape", "flatten", "unsqueeze", "transpose", "gather", "slice", "cast", "take_along_axis")
_USES: list[tuple[object, str, Call]] = [
    *((paddle, name, partial(_as_method, name)) for name in _METHODS),
    (paddle.nn.functional, "log_softmax", partial(_as_method, "log_softmax")),
    (_C_ops, "log_softmax", partial(_as_method, "log_softmax")),
    (_C_ops, "add", _add),
    (_C_ops, "cross_entropy_with_softmax", _cross_entropy),
    *((_C_ops, name, partial(_on_a_list, name)) for name in ("concat", "stack", "add_n", "einsum")),
    (mp_ops, "_c_softmax_with_cross_entropy", _parallel_cross_entropy),
    *((owner, "_c_concat", _gather) for owner in (mp_ops, collective)),
    (fleet.recompute, "recompute", _recompute),
    (paddle.DataParallel, "_find_tensor", _outputs_to_reduce),
]


def _holds_withheld(value: object) -> bool:
    return any(isinstance(leaf, Withheld) for leaf in leaves(value))


@contextlib.contextmanager
def _through_pylayers() -> Iterator[None]:
    """A PyLayer would let what is no tensor pass, and cut its gradient off in silence."""
    own, original = vars(PyLayer).get("apply"), inspect.getattr_static(PyLayer, "apply")

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        run = original.__get__(None, kind)
        if kind is ForwardPostHooks:
            return _past_sharding(partial(run, **kwargs), args) if _holds_withheld(args) else run(*args, **kwargs)
        if _holds_withheld((args, kwargs)) or _holds_withheld(result := run(*args, **kwargs)):
            refuse(f"{kind.__name__}, a PyLayer")
        return result

    PyLayer.apply = classmethod(apply)
    try:
        yield
    finally:
        delattr(PyLayer, "apply") if own is None else setattr(PyLayer, "apply", own)


def _past_sharding(hook: Call, outputs: tuple[Any, ...]) -> Any:
    """Stage 3 releases a layer's weights here, and gathers them when a gradient comes back this way."""
    spread = [each.factors() if isinstance(each, WithheldLogits) else [each] for each in outputs]
    passed = iter(hook(*(value for values in spread for value in values)))
    results = [each.with_factors(passed) if isinstance(each, WithheldLogits) else next(passed) for each in outputs]
    return results[0] if len(results) == 1 else tuple(results)


@contextlib.contextmanager
def _explaining_rejections() -> Iterator[None]:
    """Paddle's operators reject withheld logits, and its autograd a PyLayer, in words of their own."""
    try:
        yield
    except UnchunkableError:
        raise
    except (TypeError, ValueError, OSError) as error:
        text = str(error)
        if ChunkedLosses.__name__ in text and ("should return None" in text or "second derivative" in text):
            raise _only_plain_backward("paddle.grad asks for a part of it, or for its graph") from error
        if Withheld.__name__ in text:
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            raise logits_needed("an operator that takes their values", frames) from error
        raise
