"""Each token's cross-entropy under a linear head, and its gradients, without the logits of all tokens.

The gradient of a token's loss at its logits is its *error*: the softmax, less 1 at the label. Backward tells only how
much each token weighs. So forward does what it can while a chunk's errors are there:

| Gradient of | Forward | Backward |
|---|---|---|
| The hidden states | Makes it for a weight of 1 | Multiplies each token's by its weight |
| A float32 head | Guesses that all tokens weigh the same | Scales the guess, and corrects it for those that do not |
| Any other head | | Makes the errors again, for all tokens and some words at a time |

The first two cost no more products than the whole logits do. The last adds up nothing in half precision.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.compat.operators import cross_entropy_in_place
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.storage import slice_view, storage_of
from paddle_trainer.levers.micro_batch.splitting import spans

Indices = NDArray[np.int64]
Group: TypeAlias = Any  # of ranks, as `paddle.distributed.new_group` makes it

PIECES = 16  # that a large temporary is made in
_LIFT = 16.0  # keeps small errors above float16's floor, and their product with any real head below its ceiling


class Product(NamedTuple):
    """`hidden @ weight`. Logits are a sum of these: the head's, and those of an adapter or a bias."""

    hidden: paddle.Tensor
    weight: paddle.Tensor
    is_transposed: bool = False  # the weight has a row for each word, as an embedding does

    @property
    def words_axis(self) -> int:
        return 0 if self.is_transposed else 1

    @property
    def words(self) -> int:
        return int(self.weight.shape[self.words_axis])

    @property
    def factors(self) -> tuple[paddle.Tensor, paddle.Tensor]:
        return self.hidden, self.weight

    def map(self, change: Callable[[paddle.Tensor], paddle.Tensor]) -> "Product":
        return Product(change(self.hidden), change(self.weight), self.is_transposed)


@dataclass
class Chunks:
    """How the work of one step's losses is divided. A forecast overrides the methods, to run fewer chunks."""

    size: int
    guesses: bool = True  # backward sets it to whether a guess was, or would have been, of use
    writes: Counter[int] = field(default_factory=Counter)  # in place, by the memory's address
    guessing: "weakref.WeakSet[_ChunkedCrossEntropy]" = field(default_factory=weakref.WeakSet)  # those with a guess

    def counted(self, labels: Indices, ignored: int) -> Indices:
        return np.flatnonzero(labels != ignored)

    def of_tokens(self, count: int) -> list[range]:
        return spans(count, self.size)

    def of_words(self, words: int, tokens: int, width: int) -> list[range]:
        """Divide the words so that a slab's logits, errors, weights and gradient take no more than a chunk's logits."""
        return spans(words, max(self.size * words // (2 * (tokens + width)), 1))


def token_losses(
    products: Sequence[Product], labels: Indices, ignored: int, chunks: Chunks, group: Group | None
) -> paddle.Tensor:
    """Return a column with each label's loss, 0 if it is ignored. The ranks of `group` share the words equally."""
    with muted(Role.FITTING), paddle.amp.auto_cast(enable=False):
        counted = chunks.counted(labels, ignored)
        tokens = counted
        if not len(counted):  # a token that weighs nothing gives gradients of zero
            tokens = np.zeros(1, np.int64)
        flat = [each._replace(hidden=_rows(each.hidden.reshape([len(labels), -1]), tokens)) for each in products]
        loss = _ChunkedCrossEntropy(flat, np.where(labels == ignored, 0, labels)[tokens], chunks, group)
        with paddle.no_grad():
            loss.run()
        if loss.variables:
            losses = ChunkedLosses.apply(loss, *loss.variables)
        else:
            losses = loss.take_losses()
        # An ignored label gets the zero that is put after the losses.
        places = np.full(len(labels), len(tokens))
        places[counted] = np.arange(len(counted))
        return paddle.gather_nd(paddle.concat([losses, paddle.zeros([1, 1], losses.dtype)]), _tensor(places[:, None]))


def in_dtype(tensor: paddle.Tensor, dtype: Any) -> paddle.Tensor:
    if tensor.dtype == dtype:  # Paddle 2's `astype` would copy it
        return tensor
    return tensor.astype(dtype)


def _tensor(indices: Any) -> paddle.Tensor:
    return paddle.to_tensor(np.asarray(indices, np.int64))


def _rows(matrix: paddle.Tensor, indices: Indices | range) -> paddle.Tensor:
    """Take the rows at some ascending indices."""
    if len(indices) == matrix.shape[0]:
        return matrix
    return paddle.gather_nd(matrix, _tensor(np.c_[indices]))


def _in_pieces(count: int) -> list[range]:
    return spans(count, math.ceil(count / PIECES))


def _add_transposed_product(total: paddle.Tensor, errors: paddle.Tensor, hidden: paddle.Tensor) -> None:
    """Add `errors.T @ hidden` to `total`. Paddle's `addmm` copies what is transposed, so it gets a piece at a time."""
    for words in _in_pieces(len(total)):
        piece = slice_view(total, words).addmm_(errors[:, words.start : words.stop].t(), hidden)
        if storage_of(piece) != storage_of(total):  # the device has no such kernel, and ran the CPU's
            total[words.start : words.stop] = piece


def _add_to_words(total: paddle.Tensor, axis: int, words: range, slab: paddle.Tensor) -> None:
    """Add a slab to some words of `total`. A GPU would run `index_add_` on one thread, if it must be deterministic."""
    view = paddle.slice(total, [axis], [words.start], [words.stop])
    if storage_of(view) == storage_of(total):
        view.add_(slab)
        return
    del view  # a copy, where there are no strided kernels
    corner = [0, 0]
    corner[axis] = words.start
    first_row, first_column = corner
    columns = _tensor(first_column + np.arange(slab.shape[1]))
    for rows in _in_pieces(len(slab)):  # the kernel makes two indices for each value
        indices = _tensor(first_row + np.c_[rows]), columns
        total.index_put_(indices, slice_view(slab, rows), accumulate=True)


class ChunkedLosses(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Puts losses that have been computed into the graph.

    Paddle never frees the arguments of a PyLayer that raised, as on running out of memory, and they hold the graph. So
    forward does no work, and backward holds nothing in `ctx` while it does its own.
    """

    @staticmethod
    def forward(ctx: Any, loss: "_ChunkedCrossEntropy", *variables: paddle.Tensor) -> paddle.Tensor:
        ctx.loss = loss
        return loss.take_losses()

    @staticmethod
    def backward(ctx: Any, weights: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        if paddle.is_grad_enabled():
            # no message: `interception.py` finds these words in Paddle's error, and explains them
            raise NotImplementedError(f"{ChunkedLosses.__name__} has no second derivative")
        loss = ctx.loss
        ctx.loss = None
        with muted(Role.FITTING), paddle.amp.auto_cast(enable=False):
            gradients = loss.gradients(weights)
        ctx.loss = loss  # `paddle.grad` may come back
        return tuple(gradients)


class _TokenColumns(NamedTuple):
    """What forward keeps of each token. Any of its probabilities is `exp(logit - top) * at_top`."""

    loss: paddle.Tensor
    label_error: paddle.Tensor
    top: paddle.Tensor
    at_top: paddle.Tensor


class _ChunkedCrossEntropy:
    """The losses of the tokens that count, and their gradients."""

    def __init__(self, products: list[Product], labels: Indices, chunks: Chunks, group: Group | None) -> None:
        self._products = products
        self._chunks = chunks
        self._group = group
        self._words = products[0].words
        self._labels = labels
        if group:  # those of another rank's words go out of range
            self._labels = labels - self._words * group.rank
        self._dtype = paddle.float32
        if products[0].hidden.dtype == paddle.float64:
            self._dtype = paddle.float64
        differentiated = products if paddle.is_grad_enabled() else []
        self._with_trained_hidden = [product for product in differentiated if not product.hidden.stop_gradient]
        self._with_trained_weight = [product for product in differentiated if not product.weight.stop_gradient]
        self.variables = [product.hidden for product in self._with_trained_hidden]
        self.variables += [product.weight for product in self._with_trained_weight]
        self.guess: list[paddle.Tensor] = []  # of each trained weight's gradient
        self._slopes: list[paddle.Tensor] = []  # each trained hidden state's gradient, if all tokens weigh 1
        self._losses: list[paddle.Tensor] = []
        self._columns: _TokenColumns

    def run(self) -> None:
        if self._group:  # each chunk has a collective, so the ranks must have the same ones
            self._chunks.size = int(min(self._from_each_rank(paddle.full([1], self._chunks.size, "float32"))))
        # A guess is as large as the head, so a criterion that takes a loss for each row gets only one.
        may_guess = self._chunks.guesses and not any(other.guess for other in self._chunks.guessing)
        if may_guess and all(product.weight.dtype == self._dtype for product in self._with_trained_weight):
            self.guess = self._zeros()
            self._chunks.guessing.add(self)
        # What stays is made first, so that it does not end up between the chunks' large blocks.
        self._slopes = [paddle.zeros(product.hidden.shape, self._dtype) for product in self._with_trained_hidden]
        self._columns = _TokenColumns(
            *(paddle.ones([len(self._labels), 1], self._dtype) for _ in _TokenColumns._fields)
        )
        for tokens in self._chunks.of_tokens(len(self._labels)):
            for whole, part in zip([*self._columns, *self._slopes], self._chunk(tokens), strict=True):
                whole.index_put_((_tensor(tokens),), part)
        self._losses = [self._columns.loss.clone()]

    def take_losses(self) -> paddle.Tensor:
        """Hand the losses over. They will hold the graph, which holds this object."""
        return self._losses.pop()

    def _zeros(self) -> list[paddle.Tensor]:
        # A cap already keeps room for a gradient. It would take a result of `paddle.zeros` for an activation.
        return [paddle.zeros_like(product.weight) for product in self._with_trained_weight]

    def _chunk(self, tokens: range) -> list[paddle.Tensor]:
        """Return some tokens' columns and slopes. One buffer holds their logits, then probabilities, then errors."""
        labels = self._labels[tokens]
        is_here = (labels >= 0) & (labels < self._words)
        entries = _tensor(np.c_[np.arange(len(tokens)), np.where(is_here, labels, 0)])
        ones = paddle.to_tensor(is_here.astype(np.float32)).astype(self._dtype)
        errors = self._logits(tokens, range(self._words))
        top = errors.max(-1, keepdim=True)
        at_labels = paddle.gather_nd(errors, entries) * ones
        # The criterion's own kernel, because some criteria leave out the tokens whose loss rounds to 0.
        errors, losses = cross_entropy_in_place(errors, entries[:, 1:])
        at_top = errors.max(-1, keepdim=True)
        if self._group:
            losses, share = self._over_ranks(top, at_top, at_labels.reshape([-1, 1]))
            errors = errors.multiply_(share)
            at_top = at_top * share
        label_errors = paddle.gather_nd(errors, entries) - ones
        errors.index_put_((entries[:, 0], entries[:, 1]), label_errors)
        for product, total in zip(self._with_trained_weight, self.guess, strict=False):
            if product.is_transposed:
                _add_transposed_product(total, errors, _rows(product.hidden, tokens))
            else:
                total.addmm_(_rows(product.hidden, tokens).t(), errors)
        return [*_TokenColumns(losses, label_errors.reshape([-1, 1]), top, at_top), *self._slopes_of(errors)]

    def _logits(self, tokens: Indices | range, words: range) -> paddle.Tensor:
        def factors(product: Product) -> tuple[paddle.Tensor, paddle.Tensor]:
            hidden = _rows(product.hidden, tokens)
            if len(words) == self._words:
                return hidden, product.weight
            return hidden, paddle.slice(product.weight, [product.words_axis], [words.start], [words.stop])

        head, *others = self._products
        logits = in_dtype(paddle.matmul(*factors(head), transpose_y=head.is_transposed), self._dtype)
        for product in others:
            hidden, weight = (in_dtype(each, self._dtype) for each in factors(product))
            if product.is_transposed:
                weight = weight.t()
            logits.addmm_(hidden, weight)
        return logits

    def _over_ranks(self, top: paddle.Tensor, at_top: paddle.Tensor, at_labels: paddle.Tensor) -> list[paddle.Tensor]:
        """Return the losses over all words, and the share of the probability that this rank's words have."""
        tops, at_tops, picked = paddle.stack(self._from_each_rank(paddle.stack([top, at_top, at_labels])), axis=1)
        highest = tops.max(0)
        total = (paddle.exp(tops - highest) / at_tops).sum(0)
        return [paddle.log(total) - (picked.sum(0) - highest), paddle.exp(top - highest) / at_top / total]

    def _from_each_rank(self, tensor: paddle.Tensor) -> list[paddle.Tensor]:
        gathered: list[paddle.Tensor] = []
        paddle.distributed.all_gather(gathered, tensor, group=self._group)
        return gathered

    def _slopes_of(self, errors: paddle.Tensor) -> list[paddle.Tensor]:
        lift = 1.0
        if any(product.weight.dtype == paddle.float16 for product in self._with_trained_hidden):
            lift = _LIFT
            errors.scale_(lift)
        slopes = (
            paddle.matmul(in_dtype(errors, product.weight.dtype), product.weight, transpose_y=not product.is_transposed)
            for product in self._with_trained_hidden
        )
        return [slope.astype(self._dtype).scale_(1 / lift) for slope in slopes]

    def gradients(self, weights: paddle.Tensor) -> list[paddle.Tensor]:
        """Return the gradients of `variables`, given a column with the weight of each token's loss."""
        pairs = zip(self._with_trained_hidden, self._slopes, strict=True)
        gradients = [(slopes * weights).astype(product.hidden.dtype) for product, slopes in pairs]
        if self._with_trained_weight:
            gradients += self._head_gradients(weights)
        return gradients

    def _head_gradients(self, weights: paddle.Tensor) -> list[paddle.Tensor]:
        values = weights.numpy().ravel()
        usual = float(np.sort(values)[len(values) // 2])
        if values.any():
            self._chunks.guesses = bool(2 * np.count_nonzero(values != usual) < np.count_nonzero(values))
        if self.guess and self._chunks.guesses:
            totals = [guess.scale_(usual) for guess in self.guess]
            self.guess = []
        else:
            self.guess = []  # before the zeros are made
            totals = self._zeros()
            usual = 0.0
        tokens = np.flatnonzero(values != usual)
        if len(tokens):
            rest = _rows(weights, tokens) - usual
            for words in self._chunks.of_words(self._words, len(tokens), self._products[0].hidden.shape[1]):
                self._add_slab(totals, tokens, words, rest)
        return totals

    def _add_slab(self, totals: list[paddle.Tensor], tokens: Indices, words: range, weights: paddle.Tensor) -> None:
        """Make the errors of some tokens and words again, and add what they give to the head's gradient."""
        _, label_errors, top, at_top = (_rows(column, tokens) for column in self._columns)
        errors = self._logits(tokens, words).subtract_(top).exp_().multiply_(at_top * weights)
        labels = self._labels[tokens] - words.start
        rows = np.flatnonzero((labels >= 0) & (labels < len(words)))
        if len(rows):
            # Forward's own figures: where the model is sure, they are small differences that rounding would swamp.
            at_labels = _rows(label_errors * weights, rows).reshape([-1])
            errors.index_put_((_tensor(rows), _tensor(labels[rows])), at_labels)
        for product, total in zip(self._with_trained_weight, totals, strict=True):
            factors = _rows(product.hidden, tokens), in_dtype(errors, total.dtype)
            if product.is_transposed:
                factors = factors[::-1]
            slab = paddle.matmul(*factors, transpose_x=True)
            _add_to_words(total, product.words_axis, words, slab)
