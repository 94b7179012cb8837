"""Runs a toolkit's script as `python` would, with fixed seeds, and notes in `clock.json` when each backward began."""

import json
import random
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import paddle


def main() -> None:
    times = []
    backward = paddle.Tensor.backward

    def clocked_backward(*args: Any, **kwargs: Any) -> None:
        times.append(time.perf_counter())
        backward(*args, **kwargs)

    paddle.Tensor.backward = clocked_backward
    for seed in (random.seed, np.random.seed, paddle.seed):
        seed(0)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    Path("clock.json").write_text(json.dumps(times))


if __name__ == "__main__":
    main()
