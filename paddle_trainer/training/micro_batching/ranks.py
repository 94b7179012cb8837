"""Micro-batches on several ranks. Each rank splits as it must, and all take part in the same collectives."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients_with_group

from paddle_trainer.capture.oom import is_out_of_memory
from paddle_trainer.microbatch.errors import UnsplittableError
from paddle_trainer.training.parallel import sharding_stages, split_model_modes
from paddle_trainer.training.tracing import Tracing

# These count backward passes to know when to communicate.
_OVERLAPS = ("stage1_overlap", "sd_sharding_comm_overlap", "sd_shardingv1_comm_overlap", "dp_comm_overlap")


def refuse_unsupported_modes(trainer: Any) -> None:
    if mode := next(_unsupported_modes(trainer), None):
        raise UnsplittableError(
            f"Micro-batches do not work with {mode}. Leave out micro_batch_size, auto_micro_batch and memory_budget, "
            "and use gradient_accumulation_steps."
        )


def _unsupported_modes(trainer: Any) -> Iterator[str]:
    args = trainer.args
    stages = sharding_stages(args)
    yield from split_model_modes(args)
    yield from (f"sharding {stage}" for stage in ("stage2", "stage3") if stage in stages)
    options = str(getattr(args, "sharding_parallel_config", ""))
    yield from (name for name in _OVERLAPS if stages and (name in options or getattr(args, name, False)))
    if getattr(trainer, "using_fleet_model", False):
        yield "a PaddleFleet model"
    if args.past_index >= 0:
        yield "past_index, which carries state from each row to the same row of the next batch"


def without_synchronising(model: Any) -> contextlib.AbstractContextManager[None]:
    return model.no_sync() if isinstance(model, paddle.DataParallel) else contextlib.nullcontext()


@contextlib.contextmanager
def synchronised_once(model: Any) -> Iterator[None]:
    """`DataParallel` averages gradients during backward, where a rank could not go back on a failure. So it is kept
    from that, and they are averaged at the end if this batch was to do so."""
    is_due = isinstance(model, paddle.DataParallel) and model.grad_need_sync
    with without_synchronising(model):
        yield
    if is_due:
        _average_gradients(model)


def _average_gradients(model: Any) -> None:
    parameters = [each for each in model.parameters() if not (each.stop_gradient or getattr(each, "no_sync", False))]
    here = [parameter._grad_ivar() is not None for parameter in parameters]
    anywhere = paddle.to_tensor(here, "int32")
    paddle.distributed.all_reduce(anywhere, group=model.group)
    for parameter, is_here, is_anywhere in zip(parameters, here, anywhere.tolist(), strict=True):
        if is_anywhere and not is_here:  # only other ranks' rows have used it
            (parameter * 0).sum().backward()
    fused_allreduce_gradients_with_group(parameters, model.group)


@contextlib.contextmanager
def stopping_together(tracing: Tracing | None) -> Iterator[None]:
    """If one rank cannot fit its batch, the others stop with a clear error and do not wait for its gradients."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, UnsplittableError):
            if tracing:
                tracing.failed(error)  # before the others do, so that the trace shows who was first
            with contextlib.suppress(Exception):
                failed_ranks(failed=True)
        raise
    if ranks := failed_ranks(failed=False):
        raise RuntimeError(
            f"Stopping, because rank {', '.join(map(str, ranks))} could not fit its batch at any micro-batch size."
        )


def failed_ranks(*, failed: bool) -> list[int]:
    """A collective that every rank must reach, so that none is left waiting for one that has stopped."""
    own, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    if ranks == 1:
        return []
    flags = paddle.to_tensor([failed and rank == own for rank in range(ranks)], "int32")
    paddle.distributed.all_reduce(flags)
    return [rank for rank, flag in enumerate(flags.tolist()) if flag]
