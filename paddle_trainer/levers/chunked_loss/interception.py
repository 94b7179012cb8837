"""Keeps a language model from making the logits of all its tokens.

The product that gives a value for each word returns `LazyLogits` instead (`logits.py`). When those reach Paddle's
cross-entropy, each token's loss is computed in chunks (`token_losses.py`). The model's own criterion then goes on with
those losses, unchanged.
"""

import contextlib
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle

from paddle_trainer.compat import operators
from paddle_trainer.compat.backward import pylayers_intercepted
from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.patching import EntryPoint, Role, Subscriber
from paddle_trainer.compat.storage import bytes_of, storage_of
from paddle_trainer.compat.write_barrier import barrier
from paddle_trainer.language import tr
from paddle_trainer.levers.chunked_loss.logits import LazyLogits, NotComputed, UnchunkableError, logits_needed, refuse
from paddle_trainer.levers.chunked_loss.token_losses import ChunkedLosses, Chunks, Product
from paddle_trainer.levers.chunked_loss.vocabulary import HeadFinder
from paddle_trainer.log import logger
from paddle_trainer.nesting import leaves
from paddle_trainer.protocols import Call

_RECOMPUTE_OPTIONS = ("preserve_rng_state", "use_reentrant", "offload_indices")
# By model, the last step's, for what it has learnt of the criterion.
_last_chunks: weakref.WeakKeyDictionary[paddle.nn.Layer, Chunks] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def chunked_loss(
    model: paddle.nn.Layer, size: int | Chunks, may_be_whole: Callable[[int], bool] = lambda size: False
) -> Iterator[None]:
    """Make logits for `size` tokens at a time. Code that needs more of them raises `UnchunkableError`.

    `may_be_whole` gets the bytes of all the logits, and can leave them as they are.
    """
    is_first_step = False
    if isinstance(size, Chunks):
        chunks = size
    else:
        is_first_step = model not in _last_chunks
        chunks = Chunks(size, guesses=is_first_step or _last_chunks[model].guesses)
        _last_chunks[model] = chunks
    head = _HeadInterceptor(HeadFinder(model), chunks, may_be_whole)
    with contextlib.closing(Subscriber(Role.FITTING)) as subscriber:
        for entry_point, hook in (head.hooks() | _HOOKS_ON_USES).items():
            entry_point.add(subscriber, hook)
        with barrier.listening(head.on_write), pylayers_intercepted(_on_pylayer), _explaining_rejections():
            yield
    if is_first_step and not head.has_met_head:
        logger.warning(tr("loss_chunk_size did nothing: the model made no logits with Paddle's matmul or linear."))


class _HeadInterceptor:
    """Follows every way of multiplying by the head, and returns `LazyLogits` in place of the product."""

    def __init__(self, finder: HeadFinder, chunks: Chunks, may_be_whole: Callable[[int], bool]) -> None:
        self.has_met_head = False
        self._has_made_lazy_logits = False
        self._finder = finder
        self._chunks = chunks
        self._may_be_whole = may_be_whole

    def hooks(self) -> dict[EntryPoint, Call]:
        return {operators.MATMUL: self._on_matmul, operators.LINEAR: self._on_linear, BACKWARD: self._on_backward}

    def on_write(self, target: paddle.Tensor) -> None:
        self._chunks.writes[storage_of(target)] += 1

    def _lazy_logits(self, product: Product) -> LazyLogits | None:
        if not self._finder.is_head(product):
            return None
        self.has_met_head = True
        if self._may_be_whole(bytes_of(product.hidden) // product.hidden.shape[-1] * product.words):
            return None
        self._has_made_lazy_logits = True
        return LazyLogits.of_product(product, self._chunks)

    def _on_matmul(self, matmul: Call, *args: Any, **kwargs: Any) -> Any:
        given = operators.matmul_arguments(args, kwargs)
        if not given.get("transpose_x") and given.get("out") is None:
            logits = self._lazy_logits(Product(given.get("x"), given.get("y"), bool(given.get("transpose_y"))))
            if logits is not None:
                return logits
        return matmul(*args, **kwargs)

    def _on_linear(self, linear: Call, hidden: Any, weight: Any, bias: Any, *is_transposed: bool) -> Any:
        logits = self._lazy_logits(Product(hidden, weight, *is_transposed))
        if logits is None:
            return linear(hidden, weight, bias, *is_transposed)
        if bias is None:
            return logits
        return (logits + bias).astype(logits.dtype)

    def _on_backward(self, run: Call, tensors: object, gradients: object, retain_graph: bool, *more: object) -> object:
        if retain_graph and self._has_made_lazy_logits:  # a second backward through a PyLayer ends the process
            raise _only_plain_backward(tr("backward is called with retain_graph=True"))
        return run(tensors, gradients, retain_graph, *more)


def _holds_lazy(value: object) -> bool:
    return any(isinstance(leaf, NotComputed) for leaf in leaves(value))


def _on_function(method: str, function: Call, *args: Any, **kwargs: Any) -> Any:
    """Turn `paddle.reshape(logits, ...)` into `logits.reshape(...)`."""
    if args and isinstance(args[0], NotComputed):
        return getattr(args[0], method)(*args[1:], **kwargs)
    return function(*args, **kwargs)


def _on_list_operator(name: str, operator: Call, *args: object, **kwargs: object) -> object:
    """Refuse lazy logits in a list, where Paddle 2 would take them for a tensor and crash."""
    if _holds_lazy(args):
        refuse(f"`{name}`")
    return operator(*args, **kwargs)


def _on_add(operator: Call, first: Any, second: Any, **options: object) -> Any:
    if not _holds_lazy((first, second)) or options.get("out") is not None:
        return operator(first, second, **options)
    if isinstance(first, NotComputed):
        return first + second
    return second + first


def _on_cross_entropy(operator: Call, logits: Any, labels: Any, *settings: Any) -> Any:
    if not isinstance(logits, NotComputed):
        return operator(logits, labels, *settings)
    has_soft_labels, takes_softmax, _, ignored, axis = settings
    if has_soft_labels:
        refuse(tr("soft or smoothed labels"))
    if not takes_softmax:
        refuse(tr("a cross-entropy without its softmax"))
    softmax = NotComputed()
    return softmax, logits.cross_entropy(labels, axis, ignored)


def _on_parallel_cross_entropy(function: Call, logits: Any, labels: Any, group: Any = None, **options: Any) -> Any:
    if not isinstance(logits, LazyLogits) or options.get("return_softmax"):
        return function(logits, labels, group, **options)
    if labels.ndim != logits.ndim:
        labels = labels.unsqueeze(-1)
    return logits.joined_over(group).cross_entropy(labels, -1, options.get("ignore_index", -100))


def _on_parallel_concat(function: Call, tensor: Any, group: Any = None) -> Any:
    if not isinstance(tensor, LazyLogits):
        return function(tensor, group)
    return tensor.joined_over(group)


def _on_recompute(recompute: Call, function: Call, *args: object, **kwargs: object) -> object:
    """Run a loss once that PaddleFormers would recompute so as not to keep the softmax. Here there is none."""
    if not _holds_lazy((args, kwargs)):
        return recompute(function, *args, **kwargs)
    return function(*args, **{name: value for name, value in kwargs.items() if name not in _RECOMPUTE_OPTIONS})


def _on_find_output_tensors(find: Call, wrapper: object, outputs: object) -> Any:
    """Show the factors to data parallelism, which looks for unused parameters from a model's outputs."""
    if isinstance(outputs, LazyLogits):
        return outputs.factors()
    return find(wrapper, outputs)


_HOOKS_ON_USES: dict[EntryPoint, Call] = {
    **{function: partial(_on_function, name) for name, function in operators.METHOD_FUNCTIONS.items()},
    **{operator: partial(_on_list_operator, name) for name, operator in operators.LIST_OPERATORS.items()},
    operators.ADD: _on_add,
    operators.CROSS_ENTROPY: _on_cross_entropy,
    operators.PARALLEL_CROSS_ENTROPY: _on_parallel_cross_entropy,
    operators.PARALLEL_CONCAT: _on_parallel_concat,
    operators.RECOMPUTE: _on_recompute,
    operators.FIND_OUTPUT_TENSORS: _on_find_output_tensors,
}


def _on_pylayer(apply: Call, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse a PyLayer, which would let what is no tensor pass, and cut its gradient off in silence."""
    if _holds_lazy((args, kwargs)):
        if kind is operators.STAGE_3_PYLAYER.value:
            return _through_stage_3(partial(apply, **kwargs), args)
        refuse(tr("{name}, a PyLayer", name=kind.__name__))
    result = apply(*args, **kwargs)
    if _holds_lazy(result):
        refuse(tr("{name}, a PyLayer", name=kind.__name__))
    return result


def _through_stage_3(apply: Call, outputs: tuple[Any, ...]) -> Any:
    """Pass the factors through the PyLayer with which sharding stage 3 gathers a layer's weights in backward."""
    tensors = []
    for output in outputs:
        if isinstance(output, LazyLogits):
            tensors += output.factors()
        else:
            tensors.append(output)
    passed = iter(apply(*tensors))
    results = [output.with_factors(passed) if isinstance(output, LazyLogits) else next(passed) for output in outputs]
    if len(results) == 1:
        return results[0]
    return tuple(results)


@contextlib.contextmanager
def _explaining_rejections() -> Iterator[None]:
    """Reword the errors with which Paddle's operators reject lazy logits, and its autograd a PyLayer."""
    try:
        yield
    except UnchunkableError:
        raise
    except (TypeError, ValueError, OSError) as error:
        text = str(error)
        # no message: it reads errors
        is_of_grad = "should return None" in text or "second derivative" in text
        if ChunkedLosses.__name__ in text and is_of_grad:
            raise _only_plain_backward(tr("paddle.grad asks for a part of it, or for its graph")) from error
        if LazyLogits.__name__ in text or NotComputed.__name__ in text:
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            raise logits_needed(tr("an operator that takes their values"), operators.call_site(frames)) from error
        raise


def _only_plain_backward(instead: str) -> UnchunkableError:
    return UnchunkableError(
        tr(
            "loss_chunk_size gives the loss's whole gradient once, but {instead}. Leave loss_chunk_size unset.",
            instead=instead,
        )
    )
