"""What the benchmarks of tracing's cost share: the models, the tools compared, and a fresh process for each run."""

import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import paddle_trainer.nlp as ours

# isort: split

import numpy as np
import paddle
from paddlenlp import trainer as stock
from paddlenlp.transformers import BertConfig, BertForSequenceClassification

R = TypeVar("R")
BATCH, LENGTH, VOCABULARY = 8, 64, 30522
CORES = len(os.sched_getaffinity(0))


def in_fresh_process(function: Callable[..., R], *args: Any) -> R:
    """A fork of this process, which has imported everything and computed nothing."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=silence) as pool:
        return pool.submit(function, *args).result()


def in_new_python(function: Callable[..., R], *args: Any) -> R:
    """For resident memory. A fork starts with no page of any library mapped, so just reading one would count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=silence) as pool:
        return pool.submit(function, *args).result()


def silence() -> None:
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())


def bert(layers: int, hidden: int, heads: int) -> Any:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 4 * hidden}
    return BertForSequenceClassification(BertConfig(VOCABULARY, num_attention_heads=heads, use_cache=False, **sizes))


def small_bert() -> Any:
    return bert(layers=2, hidden=128, heads=2)


def minilm() -> Any:
    """The shape of all-MiniLM-L6-v2. Its trained weights would change no cost."""
    return bert(layers=6, hidden=384, heads=12)


class NearlyEmpty(paddle.nn.Layer):
    """Takes the small BERT's batches and does next to nothing, but for calling `work` in forward and in backward."""

    def __init__(self, work: Callable[[], object] | None = None) -> None:
        super().__init__()
        self.weight = self.create_parameter([1])
        self.layers = paddle.nn.Sequential(*(paddle.nn.Identity() for _ in range(50)))  # as many calls as it makes
        self.work = work
        if work:
            self.weight.register_hook(self._work)

    def _work(self, _: object = None) -> None:
        if self.work:
            self.work()

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> Any:
        self._work()
        return self.layers(self.weight.sum())


class Rows(paddle.io.Dataset):
    def __len__(self) -> int:
        return 1000 * BATCH

    def __getitem__(self, index: int) -> int:
        return index


_IDS = np.random.default_rng(0).integers(1, VOCABULARY, (BATCH, LENGTH))
_BATCH = {"input_ids": _IDS, "attention_mask": np.ones_like(_IDS), "labels": _IDS[:, 0] % 2}


def collate(rows: list[int]) -> dict[str, Any]:
    return dict(_BATCH)


class EachStep(stock.TrainerCallback):
    def __init__(self, action: Callable[[int], object]) -> None:
        self._action = action

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._action(state.global_step)


@contextlib.contextmanager
def trainer_with(
    tool: str, model: Any, steps: int, each_step: Callable[[int], object], threads: int = CORES, **arguments: Any
) -> Iterator[Any]:
    """`tool` is "ours", "stock" for upstream's tracker, or anything else for upstream's Trainer untraced."""
    paddle.base.core.set_num_threads(threads)
    package = ours if tool == "ours" else stock
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "device": "cpu",
            "skip_memory_metrics": tool not in ("ours", "stock"),
            "max_steps": steps,
            "per_device_train_batch_size": BATCH,
            "logging_steps": 100,
            "save_strategy": "no",
            "report_to": ["none"],
            "disable_tqdm": True,
        }
        args = package.TrainingArguments(**settings | arguments)
        yield package.Trainer(model, None, args, collate, Rows(), callbacks=[EachStep(each_step)])


class Stopwatch:
    """Mean seconds a step after the warm-up, on the wall and on the processor."""

    def __init__(self, warm_up: int) -> None:
        self._warm_up = warm_up
        self._start = (0.0, 0.0)
        self.wall = self.processor = 0.0

    def __call__(self, step: int) -> None:
        now = time.perf_counter(), time.process_time()
        if step <= self._warm_up:
            self._start = now
        else:
            self.wall, self.processor = ((now[i] - self._start[i]) / (step - self._warm_up) for i in (0, 1))


def in_turn(tools: Sequence[str], rounds: int, function: Callable[..., R], *args: Any) -> dict[str, list[R]]:
    """Each round runs every tool once, starting with a different one, so that drift hits all alike."""
    results: dict[str, list[R]] = {tool: [] for tool in tools}
    for turn in range(rounds):
        for index in range(len(tools)):
            tool = tools[(turn + index) % len(tools)]
            results[tool].append(in_new_python(function, tool, *args))
    return results


class Turn:
    """Call it at the end of each step. It hands the machine to the next process, and times this one's steps."""

    def __init__(self, own: Any, following: Any, steps: int) -> None:
        self.seconds: list[float] = []
        self.left_out = 0.0  # add to it what the current step should not be charged for
        self._own, self._following, self._steps = own, following, steps
        self._started = 0.0

    def __call__(self, step: int) -> None:
        if step > 1:
            self.seconds.append(time.perf_counter() - self._started - self.left_out)
            self._following.release()
        if step < self._steps and not self._own.acquire(timeout=300):
            raise TimeoutError("another process never finished its step")
        self.left_out, self._started = 0.0, time.perf_counter()


def in_lockstep(
    names: Sequence[str], steps: int, warm_up: int, train: Callable[..., object], *args: Any
) -> dict[str, list[float]]:
    """Runs `train(name, turn, steps, *args)` in a process for each name. They take turns, a step at a time, so that the
    machine's drift cancels. Each should use one thread, since idle ones spin. Gives the mean step of five stretches."""
    context = multiprocessing.get_context("fork")
    batons, results = [context.Semaphore(index == 0) for index in range(len(names))], context.Queue()

    def run(index: int) -> None:
        silence()
        turn = Turn(batons[index], batons[(index + 1) % len(names)], warm_up + steps + 2)
        train(names[index], turn, warm_up + steps + 2, *args)
        results.put((names[index], [float(part.mean()) for part in np.array_split(turn.seconds[warm_up:-1], 5)]))

    processes = [context.Process(target=run, args=(index,)) for index in range(len(names))]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return dict(results.get(timeout=1) for _ in names)


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratios(values: Sequence[float], baselines: Sequence[float]) -> list[float]:
    return [value / baseline for value, baseline in zip(values, baselines, strict=True)]
