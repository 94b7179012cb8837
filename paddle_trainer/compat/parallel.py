"""Looks inside Paddle's wrappers for several ranks and for compiling, which have no public view of what they hold."""

import contextlib
from collections.abc import Iterable, Iterator

import paddle

from paddle_trainer.authorship import Author, author_of
from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.layout import Layout
from paddle_trainer.protocols import PaddleLayer, Tensor, UpstreamTrainer

_STATIC_FUNCTION = PrivateName(
    "paddle.jit.dy2static.program_translator:StaticFunction",
    Phrase("recognising a model that is compiled with to_static"),
)
_GRADIENT_OF = PrivateName("paddle:Tensor._grad_ivar", Phrase("finding the gradients"))  # `grad` warns and may copy
_ALL_REDUCE_GRADIENTS = PrivateName(
    "paddle.distributed.fleet.utils.hybrid_parallel_util:fused_allreduce_gradients_with_group",
    Phrase("splitting batches under data parallelism"),
)
_STAGE_3_FLOW = PrivateAttribute("_task_flow", Phrase("following sharding stage 3"))
_STAGE_3_BUFFERS = PrivateAttribute("_grad_storages", Phrase("redoing a step under sharding stage 3"))
_WRAPPED_MODEL_NAMES = ("_layers", "_layer")


def is_static(model: PaddleLayer) -> bool:
    """Tell whether any part of the model is compiled with `to_static`."""
    return any(isinstance(layer.forward, _STATIC_FUNCTION.value) for layer in model.sublayers(include_self=True))


def unwrapped(model: PaddleLayer) -> PaddleLayer:
    """Return the model inside any wrappers for several ranks."""
    if author_of(type(model)) is Author.PADDLE:
        children = dict(model.named_children())
        for name in _WRAPPED_MODEL_NAMES:
            if name in children:
                return unwrapped(children[name])
    return model


def weights_of(parameters: Iterable[Tensor | None]) -> Iterator[Tensor | None]:
    """Yield each tensor that may hold these parameters' values."""
    for parameter in parameters:
        yield parameter
        yield shard_of(parameter)


def gradients_of(parameters: Iterable[Tensor]) -> Iterator[Tensor | None]:
    """Yield each tensor that may hold these parameters' gradients."""
    for parameter in parameters:
        yield _GRADIENT_OF(parameter)
        yield getattr(parameter, "main_grad", None)
        yield getattr(parameter, "bw_storage", None)  # the shard under stage 3


def densely_trained(model: PaddleLayer) -> list[Tensor]:
    """List the parameters whose gradients are as large as they are, which a sparse embedding's is not."""
    layers = model.sublayers(include_self=True)
    sparse = {id(parameter) for layer in layers if vars(layer).get("_sparse") for parameter in layer.parameters()}
    return [each for each in model.parameters() if not each.stop_gradient and id(each) not in sparse]


def clear_gradients(trainer: UpstreamTrainer) -> None:
    """Drop what backward has added since the last update. Sharding stage 3's own way works only after a step."""
    wrapper = trainer.model_wrapped
    if Layout.of_trainer(trainer).sharding_stage == 3:
        drop_gradient_shards(wrapper)
        for storage in _STAGE_3_BUFFERS.of(wrapper).values():
            storage.buffer.zero_()
    else:
        trainer.optimizer.clear_grad()


# Data parallelism


def without_synchronising(model: PaddleLayer) -> contextlib.AbstractContextManager[None]:
    """Return a context inside which backward does not all-reduce the gradients."""
    if isinstance(model, paddle.DataParallel):
        return model.no_sync()  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def average_gradients(model: paddle.DataParallel) -> None:
    """All-reduce the gradients, as backward would have."""
    parameters = [each for each in model.parameters() if not (each.stop_gradient or getattr(each, "no_sync", False))]
    here = [_GRADIENT_OF(parameter) is not None for parameter in parameters]
    anywhere = paddle.to_tensor(here, "int32")
    paddle.distributed.all_reduce(anywhere, group=model.group)
    for parameter, is_here, is_anywhere in zip(parameters, here, anywhere.tolist(), strict=True):
        if is_anywhere and not is_here:  # only other ranks' samples have used it
            (parameter * 0).sum().backward()
    _ALL_REDUCE_GRADIENTS(parameters, model.group)


# Sharding stage 3


def is_stage_3(wrapper: PaddleLayer) -> bool:
    return type(wrapper).__name__ == "GroupShardedStage3"


def gathered_parameters(wrapper: PaddleLayer) -> dict[str, Tensor]:
    """Return, by name, the whole weights that stage 3 holds just now: those of the running layer and the next."""
    if not is_stage_3(wrapper):
        return {}
    return {name: whole for name, (whole, _) in _STAGE_3_FLOW.of(wrapper).full_param.items()}


def forget_gathered_parameters(wrapper: PaddleLayer) -> None:
    """Give a new wrapper tables of its own. Otherwise all of stage 3's models share them, by the parameters' names."""
    flow = _STAGE_3_FLOW.of(wrapper)
    flow.full_param, flow.full_grad, flow.use_calc = {}, {}, {}


def shard_of(parameter: Tensor | None) -> Tensor | None:
    """Return what stage 3 keeps of a parameter that it has freed."""
    return getattr(parameter, "fw_storage", None)


def is_sharded(parameter: Tensor) -> bool:
    return shard_of(parameter) is not None


def drop_gradient_shards(model: PaddleLayer) -> None:
    """Free them, as stage 3 does at each optimizer step."""
    for parameter in model.parameters():
        if hasattr(parameter, "bw_storage"):
            parameter.bw_storage = None
