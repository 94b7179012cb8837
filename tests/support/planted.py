"""Jobs with a leak or a peak planted in them, and healthy ones that look alike. Sizes follow from a seed.

Each function changes a `Job`, and returns the holder's path or a piece of the line that should be named first.
"""

import collections
import ctypes
import functools
import logging
import queue
import types

import numpy as np
import paddle

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import KIB, MIB
from tests.support import models, stack
from tests.support.training import make_trainer

LEAKS, PEAKS, HEALTHY = {}, {}, {}
CACHE, ROWS = {}, []


def among(cases):
    return lambda function: cases.setdefault(function.__name__, function)


class Planted(models.Mlp):
    def __init__(self, job):
        super().__init__(hidden=job.width)
        self.job, self.extra = job, job.extra()

    def forward(self, features, labels=None):
        loss, logits = super().forward(features, labels)
        return loss + self.job.in_forward(self, self.hidden(features)), logits


class Job:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.width = int(self.random.integers(2, 5)) * 512
        self.side = int(self.random.integers(200, 400))
        self.host_bytes = int(self.random.integers(4, 7)) * MIB
        self.in_forward = lambda model, hidden: 0
        self.extra = lambda: None
        self.callbacks = []
        self.rows = models.mlp_rows(1024)
        self.arguments = {"max_steps": int(self.random.integers(22, 30)), "per_device_train_batch_size": 32}

    def tensor(self):
        return paddle.ones([self.side, self.side])

    def array(self):
        return np.ones(self.host_bytes, np.uint8)

    def on(self, action, event="on_step_end", name="Keeper", **attributes):
        """`action` gets the callback, the step and the model."""

        def method(callback, args, state, control, model, **_):
            action(callback, state.global_step, model)

        callback = type(name, (stack.TrainerCallback,), {event: method, "__module__": __name__})()
        vars(callback).update(attributes)
        self.callbacks.append(callback)

    def evaluates(self, every=6):
        self.arguments |= {"evaluation_strategy": "steps", "eval_steps": every, "per_device_eval_batch_size": 512}


def run(case, seed=0, folder="out"):
    """What should be named first, and the run's summary."""
    job = Job(seed)
    expected = (LEAKS | PEAKS | HEALTHY)[case](job)
    make_trainer(folder, Planted(job), job.rows, callbacks=job.callbacks, logging_steps=100, **job.arguments).train()
    return expected, summarize(folder)


def named_first(case, summary):
    if case in PEAKS:
        return summary.lines[0].text
    leaks = [finding for finding in summary.findings if finding.id == "memory_growth"]
    holders = [holder for finding in leaks for holder in finding.evidence.get("holders", ())]
    return holders[0].path if holders else "native" if any("native" in leak.message for leak in leaks) else ""


def extra_loss(model):
    return model.activation(model.hidden(paddle.ones([64, 16]))).tanh().mean()


@among(LEAKS)
def copies_of_a_weight(job):
    job.on(lambda self, _, model: self.values.append(model.hidden.weight.detach().clone()), name="History", values=[])
    return "History.values"


@among(LEAKS)
def losses_with_graphs(job):
    job.on(lambda self, _, model: self.values.append(extra_loss(model)), name="LossHistory", values=[])
    return "LossHistory.values"


@among(LEAKS)
def a_running_total(job):
    job.on(lambda self, _, model: setattr(self, "total", self.total + extra_loss(model)), total=0)
    return "Keeper.total"


@among(LEAKS)
def a_list_on_the_model(job):
    job.in_forward = lambda model, hidden: vars(model).setdefault("seen", []).append(hidden.detach()) or 0
    return "Planted.seen"


@among(LEAKS)
def a_list_on_a_layer(job):
    job.in_forward = lambda model, hidden: vars(model.head).setdefault("seen", []).append(hidden.detach()) or 0
    return "Planted.head.seen"


@among(LEAKS)
def a_global_dict(job):
    job.on(lambda _, step, __: CACHE.update({step: job.tensor()}))
    return "planted.py:CACHE"


@among(LEAKS)
def a_global_list_of_arrays(job):
    job.on(lambda *_: ROWS.append(job.array()))
    return "planted.py:ROWS"


@among(LEAKS)
def a_closure(job):
    kept = []
    job.in_forward = lambda _, hidden: kept.append(hidden.detach()) or 0
    return "planted.py:a_closure:kept"


def remember(tensor, memory=[]):  # noqa: B006
    memory.append(tensor)


@among(LEAKS)
def a_default_argument(job):
    job.on(lambda *_: remember(job.tensor()))
    return "planted.py:remember:memory"


@functools.cache
def table(step, size):
    return np.ones(size, np.uint8)


@among(LEAKS)
def an_unbounded_cache(job):
    job.on(lambda _, step, __: table(step, job.host_bytes))
    return "planted.py:table's cache"


class Registry:
    entries = collections.deque()  # noqa: RUF012


@among(LEAKS)
def an_attribute_of_a_class(job):
    job.on(lambda *_: Registry.entries.append({"weights": (job.tensor(),)}))
    return "Registry.entries"


@among(LEAKS)
def a_list_in_a_dict(job):
    job.on(lambda self, *_: self.history["logits"].append(job.tensor()), history=collections.defaultdict(list))
    return 'Keeper.history["logits"]'


@among(LEAKS)
def a_tensor_that_is_extended(job):
    job.on(lambda self, *_: setattr(self, "all", paddle.concat([self.all, job.tensor()])), all=job.tensor())
    return "Keeper.all"


@among(LEAKS)
def a_queue_that_nobody_reads(job):
    job.on(lambda self, *_: self.outbox.put(types.SimpleNamespace(data=job.array().tobytes())), outbox=queue.Queue())
    return "Keeper.outbox.queue"


class Slotted:
    __slots__ = ("items",)


@among(LEAKS)
def a_slot(job):
    holder = Slotted()
    holder.items = []
    job.on(lambda self, *_: self.holder.items.append(job.tensor().numpy()), holder=holder)
    return "Slotted.items"


class CachingRows(models.Rows):
    def __init__(self, rows, size):
        super().__init__(rows)
        self.cache, self.size = {}, size

    def __getitem__(self, index):
        self.cache[f"row {index}"] = np.ones(self.size, np.uint8)
        return super().__getitem__(index)


@among(LEAKS)
def a_data_sets_cache(job):
    job.rows = CachingRows(job.rows.rows, job.host_bytes // 32)
    return "CachingRows.cache"


@among(LEAKS)
def a_cache_in_the_workers(job):
    job.rows = CachingRows(models.mlp_rows(4096).rows, job.host_bytes // 16)
    job.arguments |= {"dataloader_num_workers": 2, "max_steps": 45}
    return "CachingRows.cache"


@among(LEAKS)
def at_each_evaluation(job):
    job.evaluates()
    job.on(lambda self, *_: self.results.append(paddle.ones([2048, job.side * 8])), "on_evaluate", results=[])
    return "Keeper.results"


@among(LEAKS)
def at_each_save(job):
    job.arguments |= {"save_strategy": "steps", "save_steps": 6}
    job.on(lambda self, *_: self.copies.append(np.ones(6 * job.host_bytes, np.uint8)), "on_save", copies=[])
    return "Keeper.copies"


@among(LEAKS)
def a_log_handler(job):
    handler = logging.Handler()
    handler.records = []
    handler.emit = handler.records.append
    logger = logging.Logger("planted")
    logger.addHandler(handler)
    job.on(lambda self, *_: self.logger.info("%s", job.tensor()), logger=logger)
    return "Keeper.logger.handlers[*].records"


@among(LEAKS)
def native_memory(job):
    allocate = ctypes.CDLL(None).malloc
    allocate.restype = ctypes.c_void_p
    job.on(lambda *_: ctypes.memset(allocate(job.host_bytes), 1, job.host_bytes))
    return "native"


@among(PEAKS)
def a_short_lived_tensor(job):
    def in_forward(model, hidden):
        noise = paddle.ones([job.side * 8, 2048]).mean()
        return 0 * noise

    job.in_forward = in_forward
    return "noise = paddle.ones"


@among(PEAKS)
def pairwise_distances(job):
    def in_forward(model, hidden):
        small = hidden.tanh()
        pairs = (small.unsqueeze(0) * small.unsqueeze(1)).tanh()
        return pairs.mean() + small.mean()

    job.in_forward = in_forward
    return "pairs = "


@among(PEAKS)
def a_variable_that_is_reused(job):
    def in_forward(model, hidden):
        scores = hidden.unsqueeze(0) + hidden.unsqueeze(1)
        scores = paddle.nn.functional.softmax(scores)
        return scores.mean()

    job.in_forward = in_forward
    return "scores = paddle.nn.functional.softmax"


@among(PEAKS)
def a_loop_of_small_steps(job):
    def in_forward(model, hidden):
        wide = paddle.concat([hidden] * 8).tanh()
        for _ in range(40):
            hidden = hidden.sigmoid()
        return hidden.mean() + wide.mean()

    job.in_forward = in_forward
    return "hidden = hidden.sigmoid()"


def expand(hidden):
    scratch = paddle.concat([hidden] * 8)
    return paddle.concat([scratch, scratch]).exp()


@among(PEAKS)
def a_helpers_result(job):
    job.in_forward = lambda _, hidden: expand(hidden).mean()
    return "return paddle.concat"


@among(HEALTHY)
def nothing(job):
    pass


@among(HEALTHY)
def unfreezing(job):
    """Each step, one more layer gets gradients and optimizer state."""

    def begin(self, step, model):
        for weight in model.extra.parameters():
            weight.stop_gradient = True

    def in_forward(model, hidden):
        return functools.reduce(lambda values, layer: layer(values), model.extra, hidden[:, :256]).mean()

    job.in_forward = in_forward
    job.extra = lambda: paddle.nn.LayerList(paddle.nn.Linear(256, 256) for _ in range(30))
    job.on(begin, "on_train_begin")
    job.on(lambda _, step, model: setattr(model.extra[-step].weight, "stop_gradient", False))


@among(HEALTHY)
def a_bounded_window(job):
    job.on(lambda self, *_: self.last.append(job.tensor()), last=collections.deque(maxlen=4))


@among(HEALTHY)
def a_list_that_is_emptied(job):
    job.on(lambda self, step, _: self.batch.append(job.tensor()) if step % 5 else self.batch.clear(), batch=[])


@among(HEALTHY)
def numbers(job):
    job.on(lambda self, _, model: self.values.append(extra_loss(model).item()), values=[])


@among(HEALTHY)
def detached_losses(job):
    job.on(lambda self, _, model: self.values.append(extra_loss(model).detach()), values=[])


@among(HEALTHY)
def one_jump(job):
    job.on(lambda self, step, _: step == 12 and self.once.append(paddle.ones([2048, 2048])), once=[])


@among(HEALTHY)
def the_latest_result(job):
    job.evaluates(4)
    job.on(lambda self, *_: setattr(self, "latest", paddle.ones([2048, job.side * 8])), "on_evaluate")


@among(HEALTHY)
def saving(job):
    job.evaluates(5)
    job.arguments |= {"save_strategy": "steps", "save_steps": 5}


@among(HEALTHY)
def garbage_in_cycles(job):
    def litter(*_):
        cycle = [job.tensor()]
        cycle.append(cycle)

    job.on(litter)


@among(HEALTHY)
def workers(job):
    job.arguments |= {"dataloader_num_workers": 2}


@among(HEALTHY)
def passing_arrays(job):
    job.on(lambda _, step, __: np.ones(step * 512 * KIB).sum())


@among(HEALTHY)
def a_moving_average(job):
    job.on(lambda self, _, model: setattr(self, "mean", 0.9 * self.mean + 0.1 * model.hidden.weight.detach()), mean=0)
