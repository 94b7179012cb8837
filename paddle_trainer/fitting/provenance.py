"""Tells Paddle's and upstream's own code, whose treatment of rows is known, from the user's, which may do anything."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterable, Iterator

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.tensors import tree
from paddle_trainer.fitting.splitting import UnsplittableError
from paddle_trainer.protocols import Call, Layer, Tensor, Trainer

Hooks = list[tuple[dict[int, Call], int]]  # each as the table that holds it, and its key there

_LIBRARY = re.compile(r"(paddle|paddlenlp|paddleformers|paddle_trainer)\b")
# Paddle's own hooks, such as that of spectral norm, keep state.
_HARMLESS_HOOKS = re.compile(r"(paddle\.distributed|paddlenlp|paddleformers|paddle_trainer)\b")
# Routers balance their load over the batch, and observers take its range.
_NOT_ROW_BY_ROW = re.compile(r"moe|spectralnorm|paddle\.(nn\.quant|quantization)\b", re.IGNORECASE)
_PLAIN_TRAINERS = re.compile(r"paddle(nlp|formers)\.(trainer\.trainer(_seq2seq)?|.*\.sft_trainer)")


def _home(function: object) -> str:
    """The module that holds its code. `functools.wraps` can fake `__module__`, but not this."""
    if isinstance(function, StaticFunction):
        return _home(function.dygraph_function)
    if inner := function.func if isinstance(function, functools.partial) else getattr(function, "__func__", None):
        return _home(inner)
    home: str = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    is_decorator = home == "decorator" or home.startswith(("paddle.base.", "paddle.utils.", "paddle_trainer."))
    return _home(function.__wrapped__) if is_decorator and hasattr(function, "__wrapped__") else home


def is_known(layer: Layer) -> bool:
    """Whether this layer itself, apart from its sublayers and hooks, is a library's that leaves rows apart."""
    kind: type = type(layer)
    return _is_known(kind, _home(vars(layer).get("forward") or layer.forward))


@functools.cache
def _is_known(kind: type, home: str) -> bool:
    name = f"{kind.__module__}.{kind.__name__}"
    return bool(_LIBRARY.match(name) and _LIBRARY.match(home) and not _NOT_ROW_BY_ROW.search(name))


def is_library(code: object) -> bool:
    """Whether a function, or a layer's own forward, is Paddle's or upstream's."""
    return bool(_LIBRARY.match(_home(getattr(code, "forward", code))))


def is_base_model(layer: Layer) -> bool:
    """Upstream's name for a pretrained model without a head, such as `BertModel`."""
    return isinstance(layer, getattr(type(layer), "base_model_class", None) or ())


def batch_norm_among(layers: Iterable[Layer]) -> str | None:
    """Says so, if one of them would normalise over the rows in training."""
    norms = (layer for layer in layers if not vars(layer).get("_use_global_stats", True))
    return next((f"{type(layer).__name__} normalises over the samples of the batch" for layer in norms), None)


def is_users_hook(hook: object) -> bool:
    return not _HARMLESS_HOOKS.match(_home(hook))


def users_hooks(layers: list[Layer]) -> Hooks:
    tables = (table for layer in layers for table in (layer._forward_pre_hooks, layer._forward_post_hooks) if table)
    return [(table, key) for table in tables for key, hook in table.items() if is_users_hook(hook)]


class _Observer:
    """A forward hook that may not change a result or a gradient."""

    def __init__(self, hook: Call) -> None:
        self.hook = hook

    def __call__(self, *args: object) -> None:
        with gradient_hooks_refused():
            if self.hook(*args) is not None:
                raise UnsplittableError("a forward hook changes what a layer computes")

    def __deepcopy__(self, memo: dict[int, object]) -> Call:
        """A copy of the model gets the hook as the user wrote it."""
        return copy.deepcopy(self.hook, memo)


@contextlib.contextmanager
def only_observing(hooks: Hooks) -> Iterator[None]:
    """Inside, a hook that changes a result or a gradient raises `UnsplittableError`."""
    originals = [(table, key, table[key]) for table, key in hooks if key in table]
    for table, key, hook in originals:
        table[key] = _Observer(hook)
    try:
        yield
    finally:
        for table, key, hook in originals:
            if key in table:
                table[key] = hook


def gradient_hooks_refused() -> contextlib.AbstractContextManager[None]:
    """Such a hook would see the gradient of some rows, where it was written for that of all."""

    def register(original: Call, tensor: Tensor, hook: object) -> object:
        if is_users_hook(hook):
            raise UnsplittableError("a hook is put on a tensor's gradient")
        return original(tensor, hook)

    return intercepted(paddle.Tensor, "register_hook", register)


def hearing_of_gradient_hooks(heard: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Calls `heard` when the user's code puts one on a parameter."""

    def register(original: Call, tensor: Tensor, hook: object) -> object:
        if tensor.persistable and is_users_hook(hook):
            heard()
        return original(tensor, hook)

    return intercepted(paddle.Tensor, "register_hook", register)


def is_plain(trainer: Trainer, method: str) -> bool:
    """Whether this method is that of upstream's Trainer, and not an override, such as `DPOTrainer`'s."""
    return bool(_PLAIN_TRAINERS.fullmatch(_home(getattr(trainer, method))))


def unknown_code(trainer: Trainer, step: str) -> str | None:
    """What keeps this trainer's loss from being known to split, if anything. `step` names the method that runs it."""
    for method in ("compute_loss", step):
        if not is_plain(trainer, method):
            return f"{type(trainer).__name__} has its own {method}"
    criterion = trainer.criterion
    if not (criterion is None or isinstance(criterion, paddle.nn.Layer)):
        return "the criterion is your own code"
    layers = layers_of(trainer)
    for layer in layers:
        if not is_known(layer):
            return f"{type(layer).__name__} is not known to treat samples independently"
    return batch_norm_among(layers) if step == "training_step" else None


def has_parts(trainer: Trainer) -> bool:
    """False for a model of the user's that is just some single layers and a loss. Only weights could split that."""
    if hasattr(trainer, "micro_batch_weight") or not unknown_code(trainer, "training_step"):
        return True
    holds_the_loss = trainer.criterion is None and is_plain(trainer, "compute_loss")
    callable_layers = (layer for layer in tree(trainer.model)[1:] if type(layer).forward is not paddle.nn.Layer.forward)
    return not holds_the_loss or any(layer._sub_layers for layer in callable_layers)


def layers_of(trainer: Trainer) -> list[Layer]:
    roots = [root for root in (trainer.model, trainer.criterion) if isinstance(root, paddle.nn.Layer)]
    return [layer for root in roots for layer in tree(root)]
