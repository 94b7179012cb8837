"""Runs a toolkit in a network namespace of its own, with its downloads and its checks of hosts switched off."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from paddle_trainer.analysis.summary import Summary, summarize

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(__file__).resolve().parents[2]),
    "OMP_NUM_THREADS": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "HF_HUB_OFFLINE": "1",
    "PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True",
    "PADDLE_PDX_CACHE_HOME": "paddlex_cache",
    "PADDLE_OCR_BASE_DIR": "paddleocr_cache",
}


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str
    peak: int  # MiB of resident memory, by the kernel's count

    def check(self) -> "Outcome":
        if self.status:
            raise RuntimeError(f"exit status {self.status}:\n{self.errors[-3000:]}")
        return self


def python(
    arguments: Sequence[object],
    variables: Mapping[str, str] = {},
    limit: int | None = None,
    interpreter: object = sys.executable,
) -> Outcome:
    """`limit` is in MiB of address space, as with `ulimit -v`."""
    command = ["unshare", "--map-root-user", "--net"]
    if limit:
        command += ["prlimit", f"--as={limit << 20}"]
    command += map(str, [interpreter, *arguments])
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, env=ENVIRONMENT | variables, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        return Outcome(os.waitstatus_to_exitcode(status), output.read(), errors.read(), usage.ru_maxrss >> 10)


def traced(
    arguments: Sequence[object], variables: Mapping[str, str] = {}, limit: int | None = None
) -> tuple[Outcome, Summary]:
    trace = tempfile.mkdtemp(prefix="trace-", dir=".")
    outcome = python(["-m", "paddle_trainer", "run", "--trace-dir", trace, *arguments], variables, limit)
    return outcome, summarize(trace)
