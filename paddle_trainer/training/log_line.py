"""Shortens the line that upstream prints for each log. Callbacks and loggers still get every key."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping

from paddle_trainer.log import harmless
from paddle_trainer.units import MIB, SECOND, format_bytes, format_duration

_UPSTREAM_LOGGERS = ("PaddleNLP", "PaddleFormers")
_OF_A_STEP = r"(data|forward|backward|forward_backward|optimizer|batch)_(time|peak_mib)|tokens_per_second|padding_share"
_OF_A_STAGE = (
    r"(before_init|init|train|eval|test)_mem_\w+|gpu_mem_max_memory_\w+|cpu_mem_lifetime_peak|\w+_peaks?_exact"
)
_OURS = re.compile(f"{_OF_A_STEP}|{_OF_A_STAGE}")


@contextlib.contextmanager
def printed_short(logs: Mapping[str, object]) -> Iterator[None]:
    def shorten(record: logging.LogRecord) -> bool:
        if isinstance(record.msg, str):
            record.msg = short_line(record.msg, logs) or record.msg
        return True

    loggers = list(map(logging.getLogger, _UPSTREAM_LOGGERS))
    for logger in loggers:
        logger.addFilter(shorten)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(shorten)


@harmless
def short_line(line: str, logs: Mapping[str, object]) -> str:
    """Replace our figures with a few short ones. It keeps the form `name: value, name: value`, which scripts parse."""
    ours = {key: value for key, value in logs.items() if isinstance(value, int | float) and _OURS.fullmatch(str(key))}
    hidden = {f"{key}: {value}" for key, value in ours.items()}
    items = line.split(", ")
    kept = [item for item in items if item not in hidden]
    return line if kept == items else ", ".join([*kept, *_in_brief(ours)])


# no message: these are keys in upstream's line, which scripts parse
def _in_brief(figures: Mapping[str, float]) -> Iterator[str]:
    step, rate = figures.get("batch_time"), figures.get("tokens_per_second")
    if step:
        data = f" (data {figures['data_time'] / step:.0%})" if "data_time" in figures else ""
        yield f"step: {format_duration(step * SECOND)}{data}"
    if rate:
        yield f"tokens/s: {rate:.0f}"
    peaks = [size * MIB for key, size in figures.items() if key.endswith("_peak_mib") and size >= 1]  # in tenths
    peaks += [size for key, size in figures.items() if key.endswith("_mem_tensor_peak") and not key.startswith("init")]
    if peaks:
        is_a_bound = any(
            not flag for key, flag in figures.items() if key.endswith(("tensor_peak_exact", "peaks_exact"))
        )
        yield f"peak: {'at least ' if is_a_bound else ''}{format_bytes(max(peaks)).replace(',', '')}"
