"""Finds a model's head, and tells whether its loss can be chunked. `interception.py` then does that."""

from dataclasses import dataclass

import paddle

from paddle_trainer.compat.layer_state import tree
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.chunked_loss.interception import chunked_loss
from paddle_trainer.levers.chunked_loss.logits import UnchunkableError
from paddle_trainer.levers.chunked_loss.vocabulary import HeadFinder, is_embedding
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.known_code.replacements import is_known_code
from paddle_trainer.protocols import UpstreamTrainer

__all__ = ["Head", "UnchunkableError", "can_chunk", "chunked_loss", "chunking_refusal", "find_head"]


@dataclass(frozen=True)
class Head:
    """The layer that turns hidden states into logits."""

    words: int  # on this rank
    width: int
    trains: bool


def find_head(model: paddle.nn.Layer) -> Head | None:
    """Find the head without running the model. It misses one that is only a product in the user's code."""
    finder = HeadFinder(model)
    heads = [layer for layer in finder.owners if not is_embedding(layer)]
    # A tied head may own nothing but its bias.
    weights = (weight for layer in [*heads, *finder.embeddings] for weight in finder.weights_of(layer))
    weight = next((weight for weight in weights if weight.ndim == 2), None)
    if weight is None or not finder.embeddings or not (heads or _names_a_head(model)):
        return None
    words = finder.words_in(weight)
    return Head(words, sum(weight.shape) - words, not weight.stop_gradient)


def _names_a_head(model: paddle.nn.Layer) -> bool:
    """Tell whether the model says that it has a head, as upstream's do that have no layer for it."""
    try:
        return hasattr(model, "lm_head") or model.get_output_embeddings() is not None
    except (AttributeError, NotImplementedError):
        return False


def chunking_refusal(trainer: UpstreamTrainer) -> str | None:
    """Say why the loss cannot be chunked, if that is sure beforehand."""
    model = trainer.model
    mode = Layout.of_trainer(trainer).chunked_loss_refusal
    if mode:
        return tr("it does not work with {mode}", mode=mode)
    if is_static(model):
        return tr("the model is compiled with to_static")
    switch = _fused_loss(getattr(model, "config", None))
    if switch:
        return tr("the model's {switch} already takes the place of its head and its loss", switch=switch)
    if all(map(is_known_code, tree(model))) and not find_head(model):
        return tr("{model} has no head that gives a logit for each word", model=type(model).__name__)
    return None


def _fused_loss(config: object) -> str | None:
    """Name upstream's own switch for a fused loss, if one is on."""
    if getattr(config, "use_fused_linear_cross_entropy", False):
        return "use_fused_linear_cross_entropy"
    has_length = getattr(config, "loss_subbatch_sequence_length", 1) > 0  # or PaddleFormers makes the whole logits
    if has_length and getattr(config, "use_fused_head_and_loss_fn", False):
        return "use_fused_head_and_loss_fn"
    return None


def can_chunk(trainer: UpstreamTrainer) -> bool:
    """Tell whether it can be chosen for the user: there is a head, and none of their code gets to see the logits."""
    layers = provenance.layers_of(trainer)
    code = [trainer.compute_loss, trainer.training_step]
    if trainer.criterion is not None:
        code.append(trainer.criterion)
    has_users_code = provenance.users_code_in(layers) or not all(map(is_known_code, code))
    return not (has_users_code or any(map(_has_soft_labels, layers)) or chunking_refusal(trainer))


def _has_soft_labels(layer: paddle.nn.Layer) -> bool:
    return any(vars(layer).get(name) for name in ("label_smoothing", "soft_label"))
