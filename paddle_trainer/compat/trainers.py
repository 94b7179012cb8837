"""The insides of PaddleNLP's and PaddleFormers' trainers that tracing and fitting need."""

import contextlib
from collections.abc import Iterator

from paddle_trainer.compat.patching import Role, Subscriber
from paddle_trainer.compat.private import PrivateAttribute
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Batch, Call, UpstreamTrainer

_PREPARE_INPUTS = PrivateAttribute("_prepare_inputs", Phrase("probing the loss for micro-batches"))


def prepare_inputs(trainer: UpstreamTrainer, batch: Batch) -> Batch:
    """Put a batch on the device, as the trainer does before a pass."""
    prepared: Batch = _PREPARE_INPUTS.of(trainer)(batch)
    return prepared


@contextlib.contextmanager
def around_callback_events(trainer: UpstreamTrainer, hook: Call) -> Iterator[None]:
    """Inside, `call_event` goes through `hook`, for every handler of the class that this trainer's has."""
    with contextlib.closing(Subscriber(Role.TRACING)) as subscriber:
        subscriber.subscribe(type(trainer.callback_handler), "call_event", hook)
        yield


def batches_set_aside(trainer: UpstreamTrainer) -> object:
    """A pipeline, and `EmbeddingTrainer`, collect a step's batches and run them all in its last pass."""
    held = vars(trainer)
    return held.get("_pp_data_buffer") or held.get("accum_data")


def unambiguous_pad_id(*tokenizers: object) -> int | None:
    """The padding token's id. None if it also ends a text, because the two could not be told apart."""
    for tokenizer in tokenizers:
        pad_id = _token_id(tokenizer, "pad")
        if pad_id is not None:
            return None if pad_id == _token_id(tokenizer, "eos") else pad_id
    return None


def _token_id(tokenizer: object, kind: str) -> int | None:
    if not getattr(tokenizer, f"_{kind}_token", True):  # asking for one that is not set logs an error
        return None
    token_id = getattr(tokenizer, f"{kind}_token_id", None)
    return token_id if isinstance(token_id, int) else None
