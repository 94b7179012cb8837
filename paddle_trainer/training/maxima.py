"""Upstream logs Paddle's peak counters, which the recorder keeps resetting. This puts the true values back."""

from typing import Any

from paddle_trainer.capture.recorder import existing_recorder
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import SAMPLED
from paddle_trainer.training.hooks import Call
from paddle_trainer.units import GIB, MIB


def log_true_maxima(call: Call, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    _correct(logs)
    return call(logs, *args, **kwargs)


@harmless
def _correct(logs: dict[str, Any]) -> None:
    recorder = existing_recorder()
    if recorder is None:
        return
    if "optimizer_peak_mib" in logs and recorder.tensor_quality == SAMPLED:
        logs["phase_peaks_exact"] = 0
    if recorder.device.is_cpu:
        return
    for name, peak in zip(("allocated", "reserved"), recorder.lifetime_peaks(), strict=True):
        if peak is not None and f"max_memory_{name}" in logs:
            logs[f"max_memory_{name}"] = peak / GIB
        if peak is not None and f"gpu_max_memory_{name}" in logs:
            logs[f"gpu_max_memory_{name}"] = peak // MIB
