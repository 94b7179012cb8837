"""What tracing costs a service: `python benchmarks/calls.py time` or `memory`. Exits 1 if a target is missed.

`time`: whole runs differ by more than the cost, so traced and untraced calls take turns in one process. For an untraced
call Paddle's own functions are put back. The time of our background threads is added to the traced calls'.
`memory`: a million calls of a tiny model on ever new shapes, beside an untraced process.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import paddle
import psutil
from paddle import inference, nn

from paddle_trainer import Tracer
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import KIB, MIB

CALL_SECONDS = 0.01
MOST_COST = 0.01
MOST_GROWTH = MIB
TRACE_BOUND = 4 * MIB
WARM_UP = 200
PATCHED = [(inference.Predictor, "run"), (nn.Layer, "__call__")]


def convolutions(blocks: int, channels: int) -> nn.Layer:
    layers = [nn.Conv2D(3, channels, 3, padding=1)]
    for _ in range(blocks):
        layers += [nn.Conv2D(channels, channels, 3, padding=1), nn.BatchNorm2D(channels), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1))
    model.eval()
    return model


def through_inference(model: nn.Layer, folder: Path) -> Callable[[np.ndarray], object]:
    paddle.jit.save(model, str(folder / "model"), input_spec=[paddle.static.InputSpec([1, 3, None, None], name="x")])
    config = inference.Config(str(folder / "model.json"), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    config.disable_mkldnn()
    predictor = inference.create_predictor(config)
    handle, output = predictor.get_input_handle("x"), predictor.get_output_names()[0]

    def predict(image: np.ndarray) -> object:
        handle.copy_from_cpu(image)
        predictor.run()
        return predictor.get_output_handle(output).copy_to_cpu()

    return predict


def through_layer(model: nn.Layer, _: Path) -> Callable[[np.ndarray], object]:
    return paddle.no_grad()(lambda image: model(paddle.to_tensor(image)).numpy())


def seconds_of(predict: Callable[[np.ndarray], object], image: np.ndarray) -> float:
    began = time.thread_time()
    predict(image)
    return time.thread_time() - began


def image_for_10_ms(predict: Callable[[np.ndarray], object]) -> np.ndarray:
    for side in range(8, 400, 2):
        image = np.ones((1, 3, side, side), "float32")
        if min(seconds_of(predict, image) for _ in range(3)) >= 0.95 * CALL_SECONDS:
            break
    return image


def seconds_of_hidden_threads() -> float:
    """The processor's time in Python threads that `threading` does not list, which are ours."""
    hidden = sys._current_frames().keys() - {thread.ident for thread in threading.enumerate()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in hidden)


def take_turns(predict: Callable[[np.ndarray], object], image: np.ndarray, untraced: list, pairs: int) -> tuple:
    """Return the mean untraced call, what tracing adds to it, and the standard error of that."""
    ways = {False: untraced, True: [vars(owner)[name] for owner, name in PATCHED]}
    for _ in range(WARM_UP):
        predict(image)
    times: dict[bool, list[float]] = {False: [], True: []}
    in_background = seconds_of_hidden_threads()
    for pair in range(pairs):
        for is_traced in (pair % 2 == 0, pair % 2 == 1):
            for (owner, name), function in zip(PATCHED, ways[is_traced], strict=True):
                setattr(owner, name, function)
            times[is_traced].append(seconds_of(predict, image))
    in_background = seconds_of_hidden_threads() - in_background
    for (owner, name), function in zip(PATCHED, ways[True], strict=True):
        setattr(owner, name, function)
    added = np.subtract(times[True], times[False])
    # The background's work goes by the clock, and half of the time was untraced.
    return statistics.mean(times[False]), added.mean() + in_background / pairs / 2, added.std() / pairs**0.5


def cost_of_a_call(through: Callable, pairs: int, *, in_thread: bool) -> tuple:
    with tempfile.TemporaryDirectory() as folder:
        predict = through(convolutions(blocks=16, channels=32), Path(folder))
        arguments = predict, image_for_10_ms(predict), [vars(owner)[name] for owner, name in PATCHED], pairs
        with Tracer(folder), ThreadPoolExecutor(1) as pool:
            return pool.submit(take_turns, *arguments).result() if in_thread else take_turns(*arguments)


def in_new_process(function: Callable, *args: object, **kwargs: object) -> tuple:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=silence) as pool:
        return pool.submit(function, *args, **kwargs).result()


def silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def check_time(pairs: int) -> bool:
    shares = []
    for label, through, in_thread in (
        ("Paddle Inference", through_inference, False),
        ("51 layers, in a thread", through_layer, True),
        ("51 layers, in the main thread", through_layer, False),
    ):
        call, added, error = in_new_process(cost_of_a_call, through, pairs, in_thread=in_thread)
        shares.append(added / call)
        print(f"{label}: {1e6 * added:.0f} ± {1e6 * error:.0f} µs on {1e3 * call:.1f} ms, {added / call:.2%}")
    return max(shares) <= MOST_COST


def serve(calls: int, *, is_traced: bool) -> tuple:
    """Return resident memory and the bytes on disk after each tenth, and what the trace shows in the end."""
    resident, on_disk, shown = [], [], None
    pixels = np.ones(3 * 2000 * 2000, "float32")
    with tempfile.TemporaryDirectory() as folder:
        predict, trace = through_inference(nn.AdaptiveAvgPool2D(1), Path(folder)), Path(folder, "trace")
        with Tracer(trace) if is_traced else contextlib.nullcontext():
            for call in range(1, calls + 1):
                height, width = (2000, 2000) if call == 1234 else (1 + call % 101, 1 + call % 211)
                predict(pixels[: 3 * height * width].reshape(1, 3, height, width))
                if call % (calls // 10) == 0:
                    resident.append(psutil.Process().memory_info().rss)
                    with contextlib.suppress(FileNotFoundError):  # a draft that has just been renamed
                        on_disk.append(sum(file.stat().st_size for file in trace.glob("*")))
        if is_traced:
            summary = summarize(trace)
            shown = summary.calls, summary.predictors[0].peak_call, [finding.id for finding in summary.findings]
    return resident, on_disk, shown


def check_memory(calls: int) -> bool:
    untraced, _, _ = in_new_process(serve, calls, is_traced=False)
    traced, on_disk, shown = in_new_process(serve, calls, is_traced=True)
    ours = np.subtract(traced, untraced)
    print("After each tenth, resident MiB above an untraced run:", *(f"{size / MIB:.1f}" for size in ours))
    print("The trace, KiB:", *(size // KIB for size in on_disk))
    print(f"It shows {shown[0]:,} calls, the peak in call {shown[1]:,}, and the findings {shown[2]}.")
    return ours[-1] - ours[0] <= MOST_GROWTH and max(on_disk) <= TRACE_BOUND and shown[:2] == (calls, 1234)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("time", "memory"))
    parser.add_argument("--pairs", type=int, default=3000)
    parser.add_argument("--calls", type=int, default=1_000_000)
    args = parser.parse_args()
    return int(not (check_time(args.pairs) if args.what == "time" else check_memory(args.calls)))


if __name__ == "__main__":
    sys.exit(main())
