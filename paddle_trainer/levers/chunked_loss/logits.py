"""What a head returns in place of its logits: the factors of a product that has not been made.

Whatever treats all words of a token alike, such as a reshape or a slice of the tokens, is done to the hidden states
instead, with the same result. Everything else is refused. Paddle's operators refuse by themselves, since this is no
tensor. So no code can get a wrong value from it.
"""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle import _C_ops
from paddle.distributed.communication.group import Group

from paddle_trainer.compat.storage import storage_of
from paddle_trainer.levers.chunked_loss.token_losses import Chunks, Term, in_dtype, token_losses
from paddle_trainer.nesting import is_tensor

_LIBRARIES = tuple(str(Path(file).parent / "_")[:-1] for file in (paddle.__file__, Path(__file__).parent))
_FLOATS = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64)
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv pow matmul neg abs eq ne lt le gt ge bool float int"


class UnchunkableError(ValueError):
    """The loss cannot be computed in chunks. The message says why."""


def logits_needed(use: str, frames: Iterator[tuple[FrameType, int]]) -> UnchunkableError:
    """`frames` starts with the innermost."""
    places = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames)
    place = next((place for place in places if not place.startswith(_LIBRARIES)), "Paddle")
    return UnchunkableError(
        f"loss_chunk_size keeps the logits from being made, but {place} needs them for {use}. They can go only to a "
        "cross-entropy with hard labels, or through log_softmax to take_along_axis. Leave loss_chunk_size unset."
    )


def refuse(use: str) -> NoReturn:
    raise logits_needed(use, traceback.walk_stack(None))


class Withheld:
    """Stands for a tensor that was not made, and refuses every use."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Code that asks `isinstance(outputs, paddle.Tensor)` must go the way that it would with the tensor."""
        return paddle.Tensor

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(paddle.Tensor, name):
            refuse(f"`{name}`")
        raise AttributeError(name)


for _name in (*_OPERATORS.split(), "array", "iter", "getitem", "setitem"):
    setattr(Withheld, f"__{_name}__", lambda *_, name=_name, **__: refuse(f"`__{name}__`"))


class WithheldLogits(Withheld):
    """`group` holds the ranks whose shares of the words have been joined, if any. `is_log` follows `log_softmax`."""

    __slots__ = ("_addresses", "_chunks", "_group", "_is_log", "_terms", "_versions", "dtype")

    def __init__(
        self, terms: Sequence[Term], chunks: Chunks, dtype: Any, group: Group | None = None, *, is_log: bool = False
    ) -> None:
        self.dtype = dtype
        self._chunks = chunks
        # The loss may be taken after `no_grad` has ended, as DPO's is for its reference model.
        self._terms = [Term(_as_now(term.hidden), _as_now(term.weight), term.is_transposed) for term in terms]
        self._group = group
        self._is_log = is_log
        self._addresses = list(map(storage_of, self._factors))
        self._versions = self._current_versions()

    @classmethod
    def of_product(cls, term: Term, chunks: Chunks) -> "WithheldLogits":
        """In the precision that `matmul` would take, which a product of two numbers tells."""
        dtype = paddle.matmul(*(paddle.zeros([1, 1], each.dtype) for each in term[:2])).dtype
        return cls(
            [Term(in_dtype(term.hidden, dtype), in_dtype(term.weight, dtype), term.is_transposed)], chunks, dtype
        )

    def _with(self, terms: Sequence[Term] = (), **changes: Any) -> "WithheldLogits":
        self._refuse_changed_factors()
        settings = {"dtype": self.dtype, "group": self._group, "is_log": self._is_log} | changes
        return WithheldLogits(terms or self._terms, self._chunks, **settings)

    def _current_versions(self) -> list[int]:
        """Paddle's own count misses `set_value`, and on Paddle 2 all that is written without a gradient."""
        writes = (self._chunks.writes[address] for address in self._addresses if address)
        return [*(factor.inplace_version for factor in self._factors), *writes]

    def _refuse_changed_factors(self) -> None:
        if self._versions != self._current_versions():
            refuse("their values from before the hidden states or the head were changed in place")

    @property
    def _factors(self) -> list[paddle.Tensor]:
        return [factor for term in self._terms for factor in term[:2]]

    def factors(self) -> list[paddle.Tensor]:
        """Views, which stay when sharding releases a parameter."""
        with paddle.amp.auto_cast(enable=False):
            return [_C_ops.reshape(factor, factor.shape) for factor in self._factors]

    def with_factors(self, factors: Iterator[paddle.Tensor]) -> "WithheldLogits":
        return self._with([Term(next(factors), next(factors), term.is_transposed) for term in self._terms])

    # What a tensor tells of itself.

    @property
    def shape(self) -> list[int]:
        head = self._terms[0]
        return [*head.hidden.shape[:-1], head.words * (self._group.nranks if self._group else 1)]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def place(self) -> object:
        return self._terms[0].hidden.place

    @property
    def stop_gradient(self) -> bool:
        return all(factor.stop_gradient for factor in self._factors)

    @stop_gradient.setter
    def stop_gradient(self, stops: bool) -> None:
        if stops != self.stop_gradient:
            refuse("a change of `stop_gradient`")

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"WithheldLogits(shape={self.shape})"

    # What moves or selects tokens.

    def _on_tokens(self, move: Callable[[paddle.Tensor], paddle.Tensor]) -> "WithheldLogits":
        with paddle.amp.auto_cast(enable=False):
            return self._with([term._replace(hidden=move(term.hidden)) for term in self._terms])

    def _is_words_axis(self, axis: int) -> bool:
        return axis in (-1, self.ndim - 1)

    def reshape(self, *sizes: Any, shape: Any = None) -> "WithheldLogits":
        wanted = list(map(int, _listed(sizes, shape)))
        wanted = [self.shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]  # as Paddle reads a 0
        words = wanted[-1] if wanted[-1] != -1 else math.prod(self.shape) // math.prod(wanted[:-1])
        if words != self.shape[-1]:
            refuse("a reshape of their last axis")
        return self._on_tokens(lambda hidden: hidden.reshape([*wanted[:-1], hidden.shape[-1]]))

    view = reshape

    def flatten(self, start_axis: int = 0, stop_axis: int = -1) -> "WithheldLogits":
        start, stop = start_axis % self.ndim, stop_axis % self.ndim + 1
        return self.reshape([*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:]])

    def unsqueeze(self, axis: int) -> "WithheldLogits":
        place = axis % (self.ndim + 1)
        return self.reshape([*self.shape[:place], 1, *self.shape[place:]])

    def transpose(self, *args: object, **kwargs: object) -> "WithheldLogits":
        """Paddle takes an order or a pair to swap. An array whose sizes number its axes tells which."""
        order = [size - 1 for size in paddle.zeros(list(range(1, self.ndim + 1))).transpose(*args, **kwargs).shape]
        if not self._is_words_axis(order[-1]):
            refuse("a transpose of their last axis")
        return self._on_tokens(lambda hidden: hidden.transpose(order))

    def __getitem__(self, index: Any) -> "WithheldLogits":
        if _reaches_last_axis(index if isinstance(index, tuple) else (index,), self.ndim):
            refuse("a choice of words")
        return self._on_tokens(lambda hidden: hidden[index])

    def gather(self, index: Any, axis: Any = 0, dim: int | None = None) -> "WithheldLogits | paddle.Tensor":
        """With `dim`, or with the axis first, Paddle 3 reads it as PyTorch does."""
        if dim is not None or isinstance(index, int):
            return self.take_along_axis(axis, index) if dim is None else self.take_along_axis(index, dim)
        if self._is_words_axis(axis):
            refuse("a choice of words")
        return self._on_tokens(lambda hidden: hidden.gather(index, axis))

    def slice(self, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int]) -> "WithheldLogits":
        if any(map(self._is_words_axis, axes)):
            refuse("a choice of words")
        return self._on_tokens(lambda hidden: hidden.slice(axes, starts, ends))

    def contiguous(self) -> "WithheldLogits":
        return self

    def detach(self) -> "WithheldLogits":
        return self.with_factors(factor.detach() for factor in self._factors)

    def astype(self, dtype: Any) -> "WithheldLogits":
        """The softmax is taken in at least float32, whatever this says."""
        if (dtype := paddle.zeros([1], "float32").astype(dtype).dtype) not in _FLOATS:
            refuse("a cast to integers")
        return self if dtype == self.dtype else self._with(dtype=dtype)

    cast = astype

    def float(self) -> "WithheldLogits":
        return self.astype("float32")

    # What is still a linear head.

    def __mul__(self, factor: object) -> "WithheldLogits":
        if self._is_log or not isinstance(factor, Real):
            refuse("a multiplication")
        return self._on_tokens(lambda hidden: hidden * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> "WithheldLogits":
        return self * (1 / divisor) if isinstance(divisor, Real) else refuse("a division")

    def __add__(self, other: Any) -> "WithheldLogits":
        *tokens, words = self.shape
        if is_tensor(other) and other.ndim <= self.ndim and list(other.shape) == [1] * (other.ndim - 1) + [words]:
            bias = Term(paddle.ones([*tokens, 1], other.dtype), other.reshape([1, words]))
            other = WithheldLogits([bias], self._chunks, other.dtype)
        is_alike = isinstance(other, WithheldLogits) and (other.shape, other._group) == (self.shape, self._group)
        if not is_alike or self._is_log or other._is_log:
            refuse("an addition of something other than a bias")
        return self._with([*self._terms, *other._with()._terms], dtype=max(self.dtype, other.dtype, key=_FLOATS.index))

    __radd__ = __add__

    def joined_over(self, group: Group) -> "WithheldLogits":
        """As tensor parallelism gathers them."""
        if self._group or self._is_log:
            refuse("a gather between ranks")
        return self._with(group=group)

    # What ends in a loss.

    def log_softmax(self, axis: int = -1, dtype: Any = None) -> "WithheldLogits":
        if not self._is_words_axis(axis):
            refuse("a softmax along another axis than their last")
        return self.astype(dtype or self.dtype)._with(is_log=True)

    def take_along_axis(self, indices: paddle.Tensor, axis: int, broadcast: bool = True) -> paddle.Tensor:
        if not self._is_log:
            refuse("`take_along_axis`")
        return -self.cross_entropy(indices, axis, ignored=np.iinfo(np.int64).min)

    def cross_entropy(self, labels: paddle.Tensor, axis: int, ignored: int) -> paddle.Tensor:
        """As Paddle's operator gives it: a loss for each token, in an axis of length 1."""
        *tokens, words = self.shape
        if not self._is_words_axis(axis) or list(labels.shape) != [*tokens, 1] or not labels.is_integer():
            refuse("something other than one label for each token")
        self._refuse_changed_factors()
        values = labels.numpy().ravel().astype(np.int64)
        if len(wrong := values[(values != ignored) & ((values < 0) | (values >= words))]):
            raise ValueError(f"The label {wrong[0]} is not among the head's {words} words, and is not ignored.")
        losses = token_losses(self._terms, values, ignored, self._chunks, self._group)
        return losses.reshape([*tokens, 1]).astype(_loss_dtype(self.dtype))


def _as_now(factor: paddle.Tensor) -> paddle.Tensor:
    """Cut off from the graph, if a product made now would be."""
    return factor if paddle.is_grad_enabled() and not factor.stop_gradient else factor.detach()


def _loss_dtype(logits_dtype: Any) -> Any:
    """Mixed precision has a say in it."""
    logit, label = paddle.zeros([1, 1], logits_dtype), paddle.zeros([1, 1], "int64")
    return _C_ops.cross_entropy_with_softmax(logit, label, False, True, True, -1, -1)[1].dtype


def _listed(positional: tuple[Any, ...], named: Any) -> list[Any]:
    """Paddle takes `f(2, 3)`, `f([2, 3])` and `f(shape=[2, 3])`."""
    if named is None and len(positional) == 1 and not isinstance(positional[0], int):
        named = positional[0]
    return list(positional if named is None else named)


def _reaches_last_axis(index: tuple[Any, ...], ndim: int) -> bool:
    def axes(entry: Any) -> int:
        if entry is None or entry is Ellipsis:
            return 0
        array = entry if isinstance(entry, paddle.Tensor) else np.asarray(entry)
        return int(array.ndim) if "bool" in str(array.dtype).lower() else 1

    if not index or (isinstance(index[-1], slice) and index[-1] == slice(None)):
        return False
    return any(entry is Ellipsis for entry in index[:-1]) or sum(map(axes, index)) >= ndim
