"""The calls of Paddle's that tracing, levers and forecasts subscribe to."""

from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.language import Phrase

LAYER_CALL = EntryPoint("paddle.nn:Layer.__call__", feature=Phrase("following a model's layers"))
COMPILED_CALL = EntryPoint(
    "paddle.jit.dy2static.program_translator:StaticFunction.__call__", feature=Phrase("following to_static functions")
)
STATIC_RUN = EntryPoint("paddle.static:Executor.run", feature=Phrase("noticing a static graph"))
# Every way of starting backward ends here. Gradient checkpointing starts one inside another.
BACKWARD = EntryPoint("paddle.base.core:eager.run_backward", feature=Phrase("following backward"))
GRAD = EntryPoint("paddle.base.core:eager.run_partial_grad", feature=Phrase("following paddle.grad"))

CREATE_PARAMETER = EntryPoint(
    "paddle.base.layer_helper_base:LayerHelperBase.create_parameter", feature=Phrase("tracing while a model is built")
)
LOAD = EntryPoint("paddle:load", feature=Phrase("tracing while a checkpoint is loaded"))
SAVE = EntryPoint("paddle:save", feature=Phrase("tracing checkpoints"))
LOADER_START = EntryPoint("paddle.io:DataLoader.__iter__", feature=Phrase("timing the loader"))
LOADER_NEXT = EntryPoint(
    "paddle.io.dataloader.dataloader_iter:_DataLoaderIterSingleProcess.__next__",
    "paddle.io.dataloader.dataloader_iter:_DataLoaderIterMultiProcess.__next__",
    feature=Phrase("timing the loader"),
)
SCALED_STEP = EntryPoint(
    "paddle.amp:AmpScaler.minimize",
    "paddle.amp:GradScaler.step",
    feature=Phrase("counting the steps that a scaler skips"),
)


def creates_graph(args: tuple[object, ...]) -> bool:
    """Whether a call of `GRAD` has `create_graph`, as in a gradient penalty. Such a call is a part of forward."""
    return any(args[4:5])


def retains_graph(args: tuple[object, ...]) -> bool:
    """Whether a call of `BACKWARD` has `retain_graph`."""
    return bool(args[2])
