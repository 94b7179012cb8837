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

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.distributed.communication.group import Group

from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.levers.micro_batch.splitting import spans

Indices = NDArray[np.int64]
PIECES = 16
_LIFT = 16.0  # keeps small errors above float16's floor, and their product with any real head below its ceiling


class Term(NamedTuple):
    """Logits are a sum of products `hidden @ weight`: the head's, and those of an adapter or a bias."""

    hidden: paddle.Tensor
    weight: paddle.Tensor
    is_transposed: bool = False  # the weight has a row for each word, as an embedding does

    @property
    def words_axis(self) -> int:
        return 0 if self.is_transposed else 1

    @property
    def words(self) -> int:
        return int(self.weight.shape[self.words_axis])


@dataclass
class Chunks:
    """How the work is divided."""

    size: int
    guesses: bool = True  # backward sets it to whether a guess was, or would have been, of use
    writes: Counter[int] = field(default_factory=Counter)  # in place, by the memory's address
    sweeps: "weakref.WeakSet[_Sweep]" = field(default_factory=weakref.WeakSet)

    def counted(self, labels: Indices, ignored: int) -> Indices:
        return np.flatnonzero(labels != ignored)

    def of_tokens(self, count: int) -> list[range]:
        return spans(count, self.size)

    def of_words(self, words: int, tokens: int, width: int) -> list[range]:
        """A slab's logits, its errors and its share of the head and its gradient take no more than a chunk's logits."""
        return spans(words, max(self.size * words // (2 * (tokens + width)), 1))


def token_losses(
    terms: Sequence[Term], labels: Indices, ignored: int, chunks: Chunks, group: Group | None
) -> paddle.Tensor:
    """A column with each label's loss, 0 if it is ignored. Each rank of `group` has an equal share of the words."""
    with muted(Role.FITTING), paddle.amp.auto_cast(enable=False):
        counted = chunks.counted(labels, ignored)
        tokens = counted if len(counted) else np.zeros(1, np.int64)  # one that weighs nothing gives gradients of zero
        flat = [term._replace(hidden=_rows(term.hidden.reshape([len(labels), -1]), tokens)) for term in terms]
        sweep = _Sweep(flat, np.where(labels == ignored, 0, labels)[tokens], chunks, group)
        with paddle.no_grad():
            sweep.run()
        losses = ChunkedLosses.apply(sweep, *sweep.variables) if sweep.variables else sweep.take_losses()
        places = np.full(len(labels), len(tokens))
        places[counted] = np.arange(len(counted))
        return paddle.gather_nd(paddle.concat([losses, paddle.zeros([1, 1], losses.dtype)]), _tensor(places[:, None]))


def in_dtype(tensor: paddle.Tensor, dtype: Any) -> paddle.Tensor:
    """Paddle 2's `astype` copies even what has that dtype."""
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def _tensor(indices: Any) -> paddle.Tensor:
    return paddle.to_tensor(np.asarray(indices, np.int64))


def _rows(matrix: paddle.Tensor, indices: Indices | range) -> paddle.Tensor:
    """The indices ascend."""
    return matrix if len(indices) == matrix.shape[0] else paddle.gather_nd(matrix, _tensor(np.c_[indices]))


def _add_transposed_product(total: paddle.Tensor, errors: paddle.Tensor, hidden: paddle.Tensor) -> None:
    """`total += errors.T @ hidden`. Paddle's `addmm` copies what is transposed, so it gets a piece at a time."""
    for words in spans(len(total), -(-len(total) // PIECES)):
        piece = total._slice(words.start, words.stop).addmm_(errors[:, words.start : words.stop].t(), hidden)
        if not piece._is_shared_buffer_with(total):  # the device has no such kernel, and ran the CPU's
            total[words.start : words.stop] = piece


def _add_to_words(total: paddle.Tensor, axis: int, words: range, slab: paddle.Tensor) -> None:
    """Not with `index_add_`, which a GPU runs on a single thread under `FLAGS_cudnn_deterministic`."""
    view = paddle.slice(total, [axis], [words.start], [words.stop])
    if view._is_shared_buffer_with(total):
        view.add_(slab)
        return
    del view  # a copy, where there are no strided kernels
    first_row, first_column = (0, words.start) if axis else (words.start, 0)
    columns = _tensor(first_column + np.arange(slab.shape[1]))
    for rows in spans(len(slab), -(-len(slab) // PIECES)):  # the kernel makes two indices for each value
        indices = _tensor(first_row + np.c_[rows]), columns
        total.index_put_(indices, slab._slice(rows.start, rows.stop), accumulate=True)


class ChunkedLosses(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Paddle never frees the arguments of a PyLayer that raised, as on running out of memory. They hold the graph."""

    @staticmethod
    def forward(ctx: Any, sweep: "_Sweep", *variables: paddle.Tensor) -> paddle.Tensor:
        ctx.sweep = sweep
        return sweep.take_losses()

    @staticmethod
    def backward(ctx: Any, weights: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        if paddle.is_grad_enabled():
            raise NotImplementedError(f"{ChunkedLosses.__name__} has no second derivative")
        sweep, ctx.sweep = ctx.sweep, None
        with muted(Role.FITTING), paddle.amp.auto_cast(enable=False):
            gradients = sweep.gradients(weights)
        ctx.sweep = sweep  # `paddle.grad` may come back
        return tuple(gradients)


class _Figures(NamedTuple):
    """Columns, with a row for each token. Any of its probabilities is `exp(logit - top) * at_top`."""

    loss: paddle.Tensor
    label_error: paddle.Tensor
    top: paddle.Tensor
    at_top: paddle.Tensor


class _Sweep:
    """One pass over the tokens that count."""

    def __init__(self, terms: list[Term], labels: Indices, chunks: Chunks, group: Group | None) -> None:
        self._terms = terms
        self._chunks = chunks
        self._group = group
        self._words = terms[0].words
        self._labels = labels - self._words * (group.rank if group else 0)  # out of range where they are another rank's
        self._dtype = paddle.float64 if terms[0].hidden.dtype == paddle.float64 else paddle.float32
        differentiated = terms if paddle.is_grad_enabled() else []
        self._upstream = [term for term in differentiated if not term.hidden.stop_gradient]
        self._trained = [term for term in differentiated if not term.weight.stop_gradient]
        self.variables = [*(term.hidden for term in self._upstream), *(term.weight for term in self._trained)]
        self._guess: list[paddle.Tensor] = []  # for each trained term
        self._slopes: list[paddle.Tensor] = []  # for each term in `_upstream`, the gradient for weights of 1
        self._losses: list[paddle.Tensor] = []
        self._figures: _Figures

    def run(self) -> None:
        if self._group:  # each chunk has a collective, so the ranks must have the same ones
            self._chunks.size = int(min(self._from_each_rank(paddle.full([1], self._chunks.size, "float32"))))
        # A guess is as large as the head, so a criterion that takes a loss for each row gets only one.
        may_guess = self._chunks.guesses and not any(other._guess for other in self._chunks.sweeps)
        if may_guess and all(term.weight.dtype == self._dtype for term in self._trained):
            self._guess = self._zeros()
            self._chunks.sweeps.add(self)
        # What stays is made first, so that it does not end up between the chunks' large blocks.
        self._slopes = [paddle.zeros(term.hidden.shape, self._dtype) for term in self._upstream]
        self._figures = _Figures(*(paddle.ones([len(self._labels), 1], self._dtype) for _ in _Figures._fields))
        for tokens in self._chunks.of_tokens(len(self._labels)):
            for whole, part in zip([*self._figures, *self._slopes], self._chunk(tokens), strict=True):
                whole.index_put_((_tensor(tokens),), part)
        self._losses = [self._figures.loss.clone()]

    def take_losses(self) -> paddle.Tensor:
        """They will hold the graph, which holds this."""
        return self._losses.pop()

    def _zeros(self) -> list[paddle.Tensor]:
        """A cap already keeps room for a gradient. It would take a result of `paddle.zeros` for an activation."""
        return [paddle.zeros_like(term.weight) for term in self._trained]

    def _chunk(self, tokens: range) -> list[paddle.Tensor]:
        """One buffer holds the logits, then the probabilities, then the errors."""
        labels = self._labels[tokens]
        is_here = (labels >= 0) & (labels < self._words)
        entries = _tensor(np.c_[np.arange(len(tokens)), np.where(is_here, labels, 0)])
        ones = paddle.to_tensor(is_here.astype(np.float32)).astype(self._dtype)
        errors = self._logits(tokens, range(self._words))
        top, at_labels = errors.max(-1, keepdim=True), paddle.gather_nd(errors, entries) * ones
        # The criterion's own kernel, because some criteria leave out the tokens whose loss rounds to 0.
        errors, losses = paddle._C_ops.cross_entropy_with_softmax_(errors, entries[:, 1:], False, True, True, -1, -1)
        at_top = errors.max(-1, keepdim=True)
        if self._group:
            losses, share = self._over_ranks(top, at_top, at_labels.reshape([-1, 1]))
            errors, at_top = errors.multiply_(share), at_top * share
        label_errors = paddle.gather_nd(errors, entries) - ones
        errors.index_put_((entries[:, 0], entries[:, 1]), label_errors)
        for term, total in zip(self._trained, self._guess, strict=False):
            if term.is_transposed:
                _add_transposed_product(total, errors, _rows(term.hidden, tokens))
            else:
                total.addmm_(_rows(term.hidden, tokens).t(), errors)
        return [*_Figures(losses, label_errors.reshape([-1, 1]), top, at_top), *self._slopes_of(errors)]

    def _logits(self, tokens: Indices | range, words: range) -> paddle.Tensor:
        def factors(term: Term) -> tuple[paddle.Tensor, paddle.Tensor]:
            if len(words) == self._words:
                return _rows(term.hidden, tokens), term.weight
            return _rows(term.hidden, tokens), paddle.slice(term.weight, [term.words_axis], [words.start], [words.stop])

        head, *others = self._terms
        logits = in_dtype(paddle.matmul(*factors(head), transpose_y=head.is_transposed), self._dtype)
        for term in others:
            hidden, weight = (in_dtype(each, self._dtype) for each in factors(term))
            logits.addmm_(hidden, weight.t() if term.is_transposed else weight)
        return logits

    def _over_ranks(self, top: paddle.Tensor, at_top: paddle.Tensor, at_labels: paddle.Tensor) -> list[paddle.Tensor]:
        """The losses over all words, and the share of the probability that this rank's words have."""
        tops, at_tops, picked = paddle.stack(self._from_each_rank(paddle.stack([top, at_top, at_labels])), axis=1)
        highest = tops.max(0)
        total = (paddle.exp(tops - highest) / at_tops).sum(0)
        return [paddle.log(total) - (picked.sum(0) - highest), paddle.exp(top - highest) / at_top / total]

    def _from_each_rank(self, tensor: paddle.Tensor) -> list[paddle.Tensor]:
        gathered: list[paddle.Tensor] = []
        paddle.distributed.all_gather(gathered, tensor, group=self._group)
        return gathered

    def _slopes_of(self, errors: paddle.Tensor) -> list[paddle.Tensor]:
        lift = _LIFT if any(term.weight.dtype == paddle.float16 for term in self._upstream) else 1.0
        if lift != 1:
            errors.scale_(lift)
        products = (
            paddle.matmul(in_dtype(errors, term.weight.dtype), term.weight, transpose_y=not term.is_transposed)
            for term in self._upstream
        )
        return [product.astype(self._dtype).scale_(1 / lift) for product in products]

    def gradients(self, weights: paddle.Tensor) -> list[paddle.Tensor]:
        """Of `variables`, given a column with the weight of each token's loss."""
        pairs = zip(self._upstream, self._slopes, strict=True)
        upstream = [(slopes * weights).astype(term.hidden.dtype) for term, slopes in pairs]
        return [*upstream, *(self._head_gradients(weights) if self._trained else [])]

    def _head_gradients(self, weights: paddle.Tensor) -> list[paddle.Tensor]:
        values = weights.numpy().ravel()
        usual = float(np.sort(values)[len(values) // 2])
        if values.any():
            self._chunks.guesses = bool(2 * np.count_nonzero(values != usual) < np.count_nonzero(values))
        totals, self._guess = (self._guess if self._chunks.guesses else []), []
        usual = usual if totals else 0.0
        totals = [total.scale_(usual) for total in totals] or self._zeros()
        if len(tokens := np.flatnonzero(values != usual)):
            rest = _rows(weights, tokens) - usual
            for words in self._chunks.of_words(self._words, len(tokens), self._terms[0].hidden.shape[1]):
                self._add_slab(totals, tokens, words, rest)
        return totals

    def _add_slab(self, totals: list[paddle.Tensor], tokens: Indices, words: range, weights: paddle.Tensor) -> None:
        _, label_errors, top, at_top = (_rows(column, tokens) for column in self._figures)
        errors = self._logits(tokens, words).subtract_(top).exp_().multiply_(at_top * weights)
        labels = self._labels[tokens] - words.start
        if len(rows := np.flatnonzero((labels >= 0) & (labels < len(words)))):
            # Forward's own figures: where the model is sure, they are small differences that rounding would swamp.
            at_labels = _rows(label_errors * weights, rows).reshape([-1])
            errors.index_put_((_tensor(rows), _tensor(labels[rows])), at_labels)
        for term, total in zip(self._trained, totals, strict=True):
            factors = _rows(term.hidden, tokens), in_dtype(errors, total.dtype)
            slab = paddle.matmul(*(factors[::-1] if term.is_transposed else factors), transpose_x=True)
            _add_to_words(total, term.words_axis, words, slab)
