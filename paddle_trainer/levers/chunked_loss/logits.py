"""What a head returns in place of its logits: the factors of a product that has not been made.

Whatever treats all words of a token alike, such as a reshape or a slice of the tokens, is done to the hidden states
instead, with the same result. Everything else is refused. Paddle's operators refuse by themselves, since this is no
tensor. So no code can get a wrong value from it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import paddle

from paddle_trainer.compat.operators import GROUP_OF_ALL_RANKS, CallSite, call_site, cross_entropy_dtype
from paddle_trainer.compat.storage import storage_of
from paddle_trainer.language import tr
from paddle_trainer.levers.chunked_loss.token_losses import Chunks, Group, Product, in_dtype, token_losses
from paddle_trainer.nesting import is_tensor

_FLOATS = (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64)
# no message: names of methods
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv pow matmul neg abs eq ne lt le gt ge bool float int"


class UnchunkableError(ValueError):
    """The loss cannot be computed in chunks. The message says why."""


def logits_needed(use: str, site: CallSite) -> UnchunkableError:
    return UnchunkableError(
        tr(
            "loss_chunk_size keeps the logits from being made, but {file}:{line} needs them for {use}. They can go "
            "only to a cross-entropy with hard labels, or through log_softmax to take_along_axis. Leave "
            "loss_chunk_size unset.",
            file=site.file,
            line=site.line,
            use=use,
        )
    )


def refuse(use: str) -> NoReturn:
    raise logits_needed(use, call_site())


class NotComputed:
    """Stands for a tensor that was not made, and refuses every use."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Pass for a tensor, so that code that asks `isinstance` goes the way that it would with one."""
        return paddle.Tensor

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(paddle.Tensor, name):
            refuse(f"`{name}`")
        raise AttributeError(name)


for _name in (*_OPERATORS.split(), "array", "iter", "getitem", "setitem"):
    setattr(NotComputed, f"__{_name}__", lambda *_, name=_name, **__: refuse(f"`__{name}__`"))


class LazyLogits(NotComputed):
    """Logits as a sum of products that have not been made.

    `group` holds the ranks whose shares of the words have been joined, if any. `is_log` is set by `log_softmax`.
    """

    __slots__ = ("_addresses", "_chunks", "_group", "_is_log", "_products", "_versions", "dtype")

    def __init__(
        self,
        products: Sequence[Product],
        chunks: Chunks,
        dtype: Any,
        group: Group | None = None,
        *,
        is_log: bool = False,
    ) -> None:
        self.dtype = dtype
        self._chunks = chunks
        # The loss may be taken after `no_grad` has ended, as DPO's is for its reference model.
        self._products = [product.map(_detached_unless_trained) for product in products]
        self._group = group
        self._is_log = is_log
        self._addresses = list(map(storage_of, self._factors))
        self._versions = self._current_versions()

    @classmethod
    def of_product(cls, product: Product, chunks: Chunks) -> "LazyLogits":
        """Stand for one product, in the precision that `matmul` would take. A product of two numbers tells which."""
        dtype = paddle.matmul(*(paddle.zeros([1, 1], factor.dtype) for factor in product.factors)).dtype
        return cls([product.map(lambda factor: in_dtype(factor, dtype))], chunks, dtype)

    def _with(self, products: Sequence[Product] = (), **changes: Any) -> "LazyLogits":
        self._refuse_changed_factors()
        settings = {"dtype": self.dtype, "group": self._group, "is_log": self._is_log} | changes
        return LazyLogits(products or self._products, self._chunks, **settings)

    def _current_versions(self) -> list[int]:
        """Count the writes to each factor. Paddle's count misses `set_value`, and on Paddle 2 all under `no_grad`."""
        writes = (self._chunks.writes[address] for address in self._addresses if address)
        return [*(factor.inplace_version for factor in self._factors), *writes]

    def _refuse_changed_factors(self) -> None:
        if self._versions != self._current_versions():
            refuse(tr("their values from before the hidden states or the head were changed in place"))

    @property
    def _factors(self) -> list[paddle.Tensor]:
        return [factor for product in self._products for factor in product.factors]

    def factors(self) -> list[paddle.Tensor]:
        """Return views of the factors, which stay when sharding releases a parameter."""
        with paddle.amp.auto_cast(enable=False):
            return [factor.reshape([*factor.shape[:-1], -1]) for factor in self._factors]  # its own shape makes no view

    def with_factors(self, factors: Iterator[paddle.Tensor]) -> "LazyLogits":
        return self._with([Product(next(factors), next(factors), product.is_transposed) for product in self._products])

    # What a tensor tells of itself.

    @property
    def shape(self) -> list[int]:
        head = self._products[0]
        words = head.words
        if self._group:
            words *= self._group.nranks
        return [*head.hidden.shape[:-1], words]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def place(self) -> object:
        return self._products[0].hidden.place

    @property
    def stop_gradient(self) -> bool:
        return all(factor.stop_gradient for factor in self._factors)

    @stop_gradient.setter
    def stop_gradient(self, stops: bool) -> None:
        if stops != self.stop_gradient:
            refuse(tr("a change of `stop_gradient`"))

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyLogits(shape={self.shape})"

    # What moves or selects tokens.

    def _on_tokens(self, move: Callable[[paddle.Tensor], paddle.Tensor]) -> "LazyLogits":
        with paddle.amp.auto_cast(enable=False):
            return self._with([product._replace(hidden=move(product.hidden)) for product in self._products])

    def _is_words_axis(self, axis: int) -> bool:
        return axis in (-1, self.ndim - 1)

    def reshape(self, *sizes: Any, shape: Any = None) -> "LazyLogits":
        if shape is None:  # Paddle takes `reshape(2, 3)`, `reshape([2, 3])` and `reshape(shape=[2, 3])`
            shape = sizes
            if len(sizes) == 1 and not isinstance(sizes[0], int):
                shape = sizes[0]
        *tokens, words = (int(size) or self.shape[axis] for axis, size in enumerate(shape))  # as Paddle reads a 0
        if words == -1:
            words = math.prod(self.shape) // math.prod(tokens)
        if words != self.shape[-1]:
            refuse(tr("a reshape of their last axis"))
        return self._on_tokens(lambda hidden: hidden.reshape([*tokens, hidden.shape[-1]]))

    view = reshape

    def flatten(self, start_axis: int = 0, stop_axis: int = -1) -> "LazyLogits":
        start, stop = start_axis % self.ndim, stop_axis % self.ndim + 1
        return self.reshape([*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:]])

    def unsqueeze(self, axis: int) -> "LazyLogits":
        place = axis % (self.ndim + 1)
        return self.reshape([*self.shape[:place], 1, *self.shape[place:]])

    def transpose(self, *args: object, **kwargs: object) -> "LazyLogits":
        # Paddle takes an order or a pair to swap. An array whose sizes number its axes tells which.
        numbered = paddle.zeros(list(range(1, self.ndim + 1)))
        order = [size - 1 for size in numbered.transpose(*args, **kwargs).shape]
        del numbered
        if not self._is_words_axis(order[-1]):
            refuse(tr("a transpose of their last axis"))
        return self._on_tokens(lambda hidden: hidden.transpose(order))

    def __getitem__(self, index: Any) -> "LazyLogits":
        if _reaches_last_axis(index, self.ndim):
            refuse(tr("a choice of words"))
        return self._on_tokens(lambda hidden: hidden[index])

    def gather(self, index: Any, axis: Any = 0, dim: int | None = None) -> "LazyLogits | paddle.Tensor":
        # With `dim`, or with the axis first, Paddle 3 reads it as PyTorch does.
        if dim is not None:
            return self.take_along_axis(index, dim)
        if isinstance(index, int):
            return self.take_along_axis(indices=axis, axis=index)
        if self._is_words_axis(axis):
            refuse(tr("a choice of words"))
        return self._on_tokens(lambda hidden: hidden.gather(index, axis))

    def slice(self, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int]) -> "LazyLogits":
        if any(map(self._is_words_axis, axes)):
            refuse(tr("a choice of words"))
        return self._on_tokens(lambda hidden: hidden.slice(axes, starts, ends))

    def contiguous(self) -> "LazyLogits":
        return self

    def detach(self) -> "LazyLogits":
        return self.with_factors(factor.detach() for factor in self._factors)

    def astype(self, dtype: Any) -> "LazyLogits":
        """Change the type that the loss will have. The softmax is taken in at least float32, whatever this says."""
        dtype = paddle.zeros([1], "float32").astype(dtype).dtype
        if dtype not in _FLOATS:
            refuse(tr("a cast to integers"))
        if dtype == self.dtype:
            return self
        return self._with(dtype=dtype)

    cast = astype

    def float(self) -> "LazyLogits":
        return self.astype("float32")

    # What is still a linear head.

    def __mul__(self, factor: object) -> "LazyLogits":
        if self._is_log or not isinstance(factor, Real):
            refuse(tr("a multiplication"))
        return self._on_tokens(lambda hidden: hidden * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> "LazyLogits":
        if not isinstance(divisor, Real):
            refuse(tr("a division"))
        return self * (1 / divisor)

    def __add__(self, other: Any) -> "LazyLogits":
        *tokens, words = self.shape
        if is_tensor(other) and other.ndim <= self.ndim and list(other.shape) == [1] * (other.ndim - 1) + [words]:
            bias = Product(paddle.ones([*tokens, 1], other.dtype), other.reshape([1, words]))
            other = LazyLogits([bias], self._chunks, other.dtype)
        is_alike = isinstance(other, LazyLogits) and (other.shape, other._group) == (self.shape, self._group)
        if not is_alike or self._is_log or other._is_log:
            refuse(tr("an addition of something other than a bias"))
        other._refuse_changed_factors()
        wider = max(self.dtype, other.dtype, key=_FLOATS.index)
        return self._with([*self._products, *other._products], dtype=wider)

    __radd__ = __add__

    def joined_over(self, group: Group | None) -> "LazyLogits":
        """Join the shares of the words that the ranks have, as tensor parallelism does."""
        if self._group or self._is_log:
            refuse(tr("a gather between ranks"))
        return self._with(group=group or GROUP_OF_ALL_RANKS())

    # What ends in a loss.

    def log_softmax(self, axis: int = -1, dtype: Any = None) -> "LazyLogits":
        if not self._is_words_axis(axis):
            refuse(tr("a softmax along another axis than their last"))
        return self._with(dtype=self.astype(dtype or self.dtype).dtype, is_log=True)

    def take_along_axis(self, indices: paddle.Tensor, axis: int, broadcast: bool = True) -> paddle.Tensor:
        if not self._is_log:
            refuse("`take_along_axis`")
        return -self.cross_entropy(indices, axis, ignored=np.iinfo(np.int64).min)

    def cross_entropy(self, labels: paddle.Tensor, axis: int, ignored: int) -> paddle.Tensor:
        """Return a loss for each token, in an axis of length 1, as Paddle's operator does."""
        *tokens, words = self.shape
        if not self._is_words_axis(axis) or list(labels.shape) != [*tokens, 1] or not labels.is_integer():
            refuse(tr("something other than one label for each token"))
        self._refuse_changed_factors()
        values = labels.numpy().ravel().astype(np.int64)
        wrong = values[(values != ignored) & ((values < 0) | (values >= words))]
        if len(wrong):
            raise ValueError(
                tr(
                    "The label {label} is not among the head's {words} words, and is not ignored.",
                    label=int(wrong[0]),
                    words=words,
                )
            )
        losses = token_losses(self._products, values, ignored, self._chunks, self._group)
        return losses.reshape([*tokens, 1]).astype(cross_entropy_dtype(self.dtype))


def _detached_unless_trained(factor: paddle.Tensor) -> paddle.Tensor:
    """Cut a factor off from the graph, if a product made now would be."""
    if paddle.is_grad_enabled() and not factor.stop_gradient:
        return factor
    return factor.detach()


def _reaches_last_axis(index: Any, ndim: int) -> bool:
    if not isinstance(index, tuple):
        index = (index,)
    if not index or (isinstance(index[-1], slice) and index[-1] == slice(None)):
        return False
    return any(entry is Ellipsis for entry in index[:-1]) or sum(map(_axes_taken, index)) >= ndim


def _axes_taken(entry: Any) -> int:
    """Count the axes that one entry of an index uses up. A mask uses as many as it has."""
    if entry is None or entry is Ellipsis:
        return 0
    if not isinstance(entry, paddle.Tensor):
        entry = np.asarray(entry)
    if "bool" in str(entry.dtype).lower():
        return int(entry.ndim)
    return 1
