"""The checks of fitting and forecasts. Each trains a small Llama, and compares it with a plain run or a counter."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.commands.doctor.results import CheckResult, judged
from paddle_trainer.installation import TRAINER_MODULES, installed_trainers
from paddle_trainer.language import Phrase, tr
from paddle_trainer.planning.estimate.upstream import small_llama
from paddle_trainer.protocols import PaddleLayer, Tensor
from paddle_trainer.trace.records import EXACT, UNAVAILABLE
from paddle_trainer.units import GIB

_WORDS = 8000
_ROWS, _LENGTH = 8, 128  # so that the peak is above those of the other checks, which Paddle 2 cannot reset
_PART = 2
_CHUNK = 64
_IGNORED = -100
_FORECAST_TOLERANCE = 0.02
_GRADIENT_TOLERANCE = 1e-5
_TF32_GRADIENT_TOLERANCE = 1e-3  # A GPU multiplies in TF32.
_MORE_THAN_ANY_MEMORY = 2**20 * GIB


class _StepOutcome(NamedTuple):
    gradient: NDArray[np.float64]
    most_rows: int  # that went through the model together
    peak: int | None  # of tensors, above what was there before. None unless it is exact.


def check_forecast() -> CheckResult:
    recorder = get_recorder()
    if recorder.tensors is None:
        return CheckResult(UNAVAILABLE, tr("Paddle does not count this device's memory"))
    if sys.platform == "win32":
        return CheckResult(UNAVAILABLE, tr("Paddle's profiler has too coarse a clock on Windows"))
    is_half = not recorder.device.is_cpu
    with _trainer(small_llama(_WORDS), max_steps=2, fp16=is_half, fp16_opt_level="O1") as trainer:
        forecast = trainer.plan_memory().peak()
        span = recorder.open()
        trainer.train()
        level = span.close().tensors
    assert level
    precision = "float16" if is_half else "float32"
    detail = tr(
        "{forecast:bytes} forecast for {peak:bytes}, in {precision}",
        forecast=forecast,
        peak=level.peak,
        precision=precision,
    )
    return judged(abs(forecast - level.peak) <= _FORECAST_TOLERANCE * level.peak, detail)


def check_chunked_loss() -> CheckResult:
    whole, chunked = _whole_pass(), _one_pass(loss_chunk_size=_CHUNK)
    if not (whole.peak and chunked.peak):
        return _judge(chunked, True, tr("chunks of {size}", size=_CHUNK))
    return _judge(
        chunked, chunked.peak < whole.peak / 2, tr("{share:.0%} of the peak", share=chunked.peak / whole.peak)
    )


def check_micro_batches() -> CheckResult:
    split = _one_pass(micro_batch_size=_PART)
    return _judge(
        split, split.most_rows < _ROWS, tr("{part} of {whole} samples at a time", part=split.most_rows, whole=_ROWS)
    )


def check_recovery() -> CheckResult:
    """Provoke the allocator's own error in the middle of backward, without filling the GPU."""
    if sys.platform == "win32" and get_recorder().device.is_cpu:
        return CheckResult(UNAVAILABLE, tr("on Windows, Paddle raises no error when the host runs out"))
    refusals = 0

    def exhaust(gradient: Tensor) -> None:
        nonlocal refusals
        if gradient.shape[0] == _ROWS:
            refusals += 1
            paddle.empty([_MORE_THAN_ANY_MEMORY // 4], dtype="float32")

    recovered = _one_pass(exhaust, auto_micro_batch=True)
    return _judge(recovered, refusals > 0, tr("the step redone after an OOM"))


def _judge(found: _StepOutcome, has_worked: bool, what: str) -> CheckResult:
    truth = _whole_pass().gradient
    error = np.linalg.norm(found.gradient - truth) / np.linalg.norm(truth)
    tolerance = _GRADIENT_TOLERANCE
    if get_recorder().device.is_cuda:
        tolerance = _TF32_GRADIENT_TOLERANCE
    return judged(
        has_worked and bool(error <= tolerance), tr("{what}, gradient off by {error:.0e}", what=what, error=error)
    )


@cache
def _whole_pass() -> _StepOutcome:
    return _one_pass()


def _one_pass(in_backward: Callable[[Tensor], None] | None = None, **arguments: object) -> _StepOutcome:
    model, recorder = small_llama(_WORDS), get_recorder()
    rows: list[int] = []
    gradients: list[NDArray[np.float64]] = []

    def watch(_layer: PaddleLayer, _inputs: object, embedded: Tensor) -> None:
        rows.append(embedded.shape[0])
        if in_backward and not embedded.stop_gradient:
            embedded.register_hook(in_backward)

    class GradientKeeper(paddle.optimizer.AdamW):  # type: ignore[misc]
        def step(self) -> None:
            gradients.extend(each.grad.numpy().astype(np.float64).ravel() for each in model.parameters())

    model.get_input_embeddings().register_forward_post_hook(watch)
    schedule = paddle.optimizer.lr.StepDecay(0.01, step_size=1)
    with _trainer(model, (GradientKeeper(schedule, parameters=model.parameters()), schedule), **arguments) as trainer:
        span = recorder.open()
        trainer.train()
        level = span.close().tensors
    peak = None
    if level and recorder.tensor_quality == EXACT:
        peak = level.peak - level.start
    return _StepOutcome(np.concatenate(gradients), max(rows), peak)


@contextmanager
def _trainer(
    model: PaddleLayer, optimizers: tuple[object, object] = (None, None), **arguments: object
) -> Iterator[Any]:
    ours = import_module(TRAINER_MODULES[installed_trainers()[0]])
    quiet = {"save_strategy": "no", "report_to": ["none"], "disable_tqdm": True, "skip_memory_metrics": True}
    plain = {"max_steps": 1, "per_device_train_batch_size": _ROWS, "amp_master_grad": False}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        args = ours.TrainingArguments(folder, device=paddle.get_device(), **quiet | plain | arguments)
        yield ours.Trainer(model, args=args, train_dataset=_UnevenRows(), optimizers=optimizers)


class _UnevenRows(paddle.io.Dataset):  # type: ignore[misc]
    """Rows that differ in their number of labels, so that parts of a batch do not weigh the same."""

    def __len__(self) -> int:
        return _ROWS

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        tokens = np.random.default_rng(index).integers(1, _WORDS, _LENGTH + 1)
        return {"input_ids": tokens[:-1], "labels": np.where(np.arange(_LENGTH) < 12 * index, _IGNORED, tokens[1:])}


CHECKS = {
    Phrase("forecast"): check_forecast,
    Phrase("chunked loss"): check_chunked_loss,
    Phrase("micro-batches"): check_micro_batches,
    Phrase("OOM recovery"): check_recovery,
}
