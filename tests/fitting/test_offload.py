"""`offload_activations` gives the stock trainer's weights bit for bit, whatever saves the tensors."""

import errno
import gc
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest
from paddle.autograd import PyLayer

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.levers.offload import stores
from paddle_trainer.levers.offload.offloader import Offloader
from paddle_trainer.report.sentences import describe_offload
from paddle_trainer.trace.records import Limit, Offload
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.fitting.jobs import always_nearly_full, assert_identical
from tests.planning.common import counted_peak, needs_recompute
from tests.support import models, stack
from tests.support.device import set_device_capacity
from tests.support.modes import Mode
from tests.support.training import make_trainer, records

WIDTH, LENGTH = 32, 16


class Scaled(PyLayer):
    """Saves an input, a parameter, a view and nothing, and asks for them twice."""

    @staticmethod
    def forward(ctx, values, scale):
        ctx.save_for_backward(values, scale, (values * 2).transpose([0, 2, 1])[:, 1:], None)
        return values * scale

    @staticmethod
    def backward(ctx, gradient):
        values, scale, view, nothing = ctx.saved_tensor()
        assert nothing is None and scale.name and ctx.saved_tensor()[0].shape == values.shape
        return gradient * scale + view.mean(), (gradient * values).sum([0, 1])


class InnerGraph(PyLayer):
    """Saves a result that has a graph, and differentiates that."""

    @staticmethod
    def forward(ctx, values):
        values = values.detach()
        values.stop_gradient = False
        with paddle.set_grad_enabled(True):
            result = values.tanh() * 3
        ctx.save_for_backward(values, result)
        return result.detach().clone()

    @staticmethod
    def backward(ctx, gradient):
        values, result = ctx.saved_tensor()
        return paddle.grad(result, values, gradient)[0]


class FilledLater(PyLayer):
    """Saves a buffer that its caller goes on to fill."""

    @staticmethod
    def forward(ctx, values, buffer):
        ctx.save_for_backward(buffer)
        return values * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensor()[0], None


class SavesAView(PyLayer):
    """Its gradient depends on each of the view's values, and on their order."""

    @staticmethod
    def forward(ctx, values, view_of):
        ctx.save_for_backward(view_of(values * 2))
        return values * 1

    @staticmethod
    def backward(ctx, gradient):
        view = ctx.saved_tensor()[0].flatten()
        return gradient * (1 + (view * paddle.linspace(-1, 1, len(view))).sum())


class SavesLists(PyLayer):
    """Paddle keeps whatever it is given, but not under hooks. There a number is an error, and a list a crash."""

    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward([values * 2, values.sin()], [None, 3, (values.cos(), [])], {"power": 2})
        return values * 1

    @staticmethod
    def backward(ctx, gradient):
        [twice, sine], [nothing, factor, (cosine, empty)], options = ctx.saved_tensor()
        assert nothing is None and empty == [] and isinstance(ctx.saved_tensor()[0], list)
        return gradient * (twice + factor * sine - cosine ** options["power"])


def filled_later(model, hidden):
    buffer = paddle.zeros(hidden.shape)
    result = FilledLater.apply(hidden, buffer).tanh().sin()
    buffer.add_(paddle.ones(hidden.shape))
    model.kept = [buffer]
    return result


def own_hooks(model, hidden):
    with paddle.autograd.saved_tensors_hooks(lambda tensor: tensor.numpy(), paddle.to_tensor):
        return hidden.tanh()


def changed_buffer(model, hidden):
    """Backward reads the buffer as it is by then."""
    result = (hidden * model.table).tanh().sin()
    model.table.set_value(model.table * 1.5)
    return result


MIDDLES = {
    "plain": lambda model, hidden: hidden.tanh(),
    "views": lambda model, hidden: paddle.concat([hidden[:, 6:].square(), hidden[:, :6].sin()], 1),
    "transposed": lambda model, hidden: (hidden @ hidden.transpose([0, 2, 1])).tanh() @ hidden,
    "strided": lambda model, hidden: hidden * hidden[:, ::2, 3:4].square().mean(1, keepdim=True),
    "reversed": lambda model, hidden: hidden[:, ::-1].square() + hidden[::-1] * hidden,
    "complex": lambda model, hidden: paddle.fft.ifft(paddle.fft.fft(hidden) * paddle.fft.fft(hidden.tanh())).real(),
    "in place": lambda model, hidden: paddle.nn.functional.relu_(hidden * 2).reshape_(hidden.shape),
    "dropout": lambda model, hidden: paddle.nn.functional.dropout(hidden, 0.3, training=True),
    "batch norm": lambda model, hidden: model.norm(hidden),
    "lstm": lambda model, hidden: model.lstm(hidden)[0],
    "a weight's view": lambda model, hidden: hidden @ model.first.weight.T,
    "pylayer": lambda model, hidden: Scaled.apply(hidden.tanh(), model.scale),
    "pylayer with a reversed view": lambda model, hidden: SavesAView.apply(hidden, lambda each: each[::-1, 10:2:-1]),
    "pylayer with overlapping windows": lambda model, hidden: SavesAView.apply(
        hidden, lambda each: each.unfold(1, 3, 2)
    ),
    "pylayer with a graph": lambda model, hidden: InnerGraph.apply(hidden),
    "pylayer with lists": lambda model, hidden: SavesLists.apply(hidden),
    "pylayer with a buffer": filled_later,
    "hooks of its own": own_hooks,
    "a buffer that changes": changed_buffer,
}


class Net(paddle.nn.Layer):
    def __init__(self, middle="plain", depth=3, width=WIDTH):
        super().__init__()
        paddle.seed(0)
        self.middle = middle
        self.embedding = paddle.nn.Embedding(models.VOCABULARY, width)
        self.first = paddle.nn.Linear(width, width)
        self.rest = paddle.nn.LayerList(paddle.nn.Linear(width, width) for _ in range(depth))
        self.norm, self.lstm = paddle.nn.BatchNorm1D(LENGTH), paddle.nn.LSTM(width, width)
        self.scale = self.create_parameter([width])
        self.register_buffer("table", paddle.ones([LENGTH, width]))

    def forward(self, input_ids, labels=None):
        hidden = MIDDLES[self.middle](self, self.first(self.embedding(input_ids)))
        for layer in self.rest:
            hidden = hidden + layer(hidden).tanh()
        rows = hidden.mean(1)
        return paddle.nn.functional.cross_entropy(rows @ rows.T, paddle.arange(len(rows))), rows


def two_backward_passes(model, inputs):
    loss, rows = model(**inputs)
    loss.backward(retain_graph=True)
    rows.square().mean().backward()
    return loss.detach()


def two_forward_passes(model, inputs):
    loss = model(**inputs)[0] * model(**inputs)[0]
    loss.backward()
    return loss.detach()


def gradient_penalty(model, inputs):
    hidden = model.embedding(inputs["input_ids"])
    score = model.first(hidden).tanh().square().sum()
    loss = paddle.grad(score, hidden, create_graph=True)[0].square().mean()
    loss.backward()
    return loss.detach()


def unused_graph(model, inputs):
    model(**inputs)
    return two_forward_passes(model, inputs)


STEPS = {each.__name__: each for each in (two_backward_passes, two_forward_passes, gradient_penalty, unused_graph)}


def trainer_of(output_dir, model, step=None, *, base=None, rows=None, **arguments):
    base = base or stack.Trainer
    own = {"training_step": lambda self, model, inputs: STEPS[step](model, self._prepare_inputs(inputs))}
    kind = type("Mine", (base,), own if step else {})
    rows = rows or models.causal_rows(16, LENGTH)
    return make_trainer(output_dir, model, rows, trainer_class=kind, **{"max_steps": 3} | arguments)


def trained(trainer):
    trainer.train()
    return models.weights(trainer.model)


def both_ways(output_dir, middle="plain", step=None, **arguments):
    expected = trained(trainer_of(output_dir, Net(middle), step, base=stack.StockTrainer, skip_memory_metrics=True))
    always_nearly_full()
    found = trained(trainer_of(output_dir, Net(middle), step, offload_activations=True, **arguments))
    return found, expected, records(output_dir, Offload)


@pytest.mark.parametrize("middle", MIDDLES)
def test_whatever_saves_a_tensor_gets_it_back(isolated, tmp_path, middle):
    found, expected, moved = isolated(both_ways, tmp_path, middle)
    assert_identical(found, expected)
    assert [each.step for each in moved] == [1, 2, 3]


@pytest.mark.parametrize("step", STEPS)
def test_a_step_may_use_its_graph_as_it_likes(isolated, tmp_path, step):
    found, expected, moved = isolated(both_ways, tmp_path, step=step)
    assert_identical(found, expected)
    assert len(moved) == 3


@pytest.mark.parametrize("middle", ["plain", "pylayer", "dropout"])
def test_on_a_device_they_wait_in_host_memory(on_device, tmp_path, middle):
    found, expected, moved = on_device(both_ways, tmp_path, middle)
    assert_identical(found, expected)
    assert len(moved) == 3


def overwrite_a_saved_tensor(output_dir):
    def overwriting(model, hidden):
        result = hidden.exp()
        return result.scale_(2)

    MIDDLES["overwriting"] = overwriting
    errors = []
    for arguments in ({"base": stack.StockTrainer, "skip_memory_metrics": True}, {"offload_activations": True}):
        with pytest.raises((RuntimeError, OSError)) as error:
            trainer_of(output_dir, Net("overwriting"), **arguments).train()
        errors.append(str(error.value))
        paddle.set_grad_enabled(True)
    return errors


def test_a_saved_tensor_that_is_overwritten_is_an_error_as_in_paddle(isolated, tmp_path):
    assert all("modified by an inplace operation" in each for each in isolated(overwrite_a_saved_tensor, tmp_path))


def overwrite_a_global(output_dir):
    """`set_value` escapes Paddle's check, so the stock trainer needs a copy to get the right gradient."""

    def train(read, **arguments):
        queue = paddle.ones([WIDTH, WIDTH]) / WIDTH

        def with_a_queue(model, hidden):
            result = (hidden @ read(queue)).tanh().sin().cos()
            queue.set_value(queue * 1.5)
            return result

        MIDDLES["with a queue"] = with_a_queue
        return trained(trainer_of(output_dir, Net("with a queue"), **arguments))

    expected = train(paddle.clone, base=stack.StockTrainer, skip_memory_metrics=True)
    always_nearly_full()
    return train(lambda queue: queue, offload_activations=True), expected


def test_a_tensor_comes_back_with_the_values_that_forward_used(isolated, tmp_path):
    assert_identical(*isolated(overwrite_a_global, tmp_path))


def inside_the_programs_hooks(output_dir):
    with paddle.autograd.saved_tensors_hooks(lambda tensor: tensor.numpy(), paddle.to_tensor):
        return both_ways(output_dir)


def test_hooks_around_the_whole_run_keep_their_tensors(isolated, tmp_path):
    found, expected, moved = isolated(inside_the_programs_hooks, tmp_path)
    assert_identical(found, expected)
    assert not moved


def llama_both_ways(output_dir, case, **levers):
    expected = trained(cases.build(output_dir, cases.CASES[case](), learning_rate=0.01, **levers))
    always_nearly_full()
    settings = {"offload_activations": True, "skip_memory_metrics": False, "learning_rate": 0.01}
    return trained(cases.build(output_dir, cases.CASES[case](), **settings, **levers)), expected


@pytest.mark.parametrize(
    ("case", "levers"),
    [
        ("llama with lora", {"micro_batch_size": 3, "gradient_accumulation_steps": 2}),
        ("llama", {"loss_chunk_size": 8, "recompute_layers": 1}),
        pytest.param("llama with recompute", {}, marks=needs_recompute),
    ],
    ids=["micro-batches", "chunks and recompute", "upstream's recompute"],
)
def test_it_combines_with_the_other_levers(isolated, tmp_path, case, levers):
    assert_identical(*isolated(llama_both_ways, tmp_path, case, **levers))
    assert records(tmp_path, Offload)


def train_in_mode(output_dir, mode, *, offloads):
    if offloads:
        always_nearly_full()
    trainer = mode.trainer(output_dir, max_steps=2, offload_activations=offloads)
    trainer.train()
    if mode.layout == "stage3":
        trainer.model_wrapped.get_all_parameters()
    return models.weights(trainer.model)


MODES = [Mode(precision=each) for each in ("fp16-O1", "bf16-O2-master-grad")]
MODES += [Mode(each) for each in ("data", "stage2", "stage3", "tensor", "pipeline")]


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_every_layout_and_precision_trains_as_it_did(start_on_device, tmp_path, mode):
    expected = mode.run(start_on_device, train_in_mode, tmp_path / "stock", offloads=None)
    found = mode.run(start_on_device, train_in_mode, tmp_path / "offloaded", offloads=True)
    for pair in zip(found, expected, strict=True):
        assert_identical(*pair)
    assert all(rank.offload.activation_bytes for rank in summarize(tmp_path / "offloaded").ranks)


def deep_trainer(output_dir, **arguments):
    """The second of its batches has four times the activations of the others: about 50 MiB."""
    rows = [*models.causal_rows(8, 128).rows, *models.causal_rows(8, 512).rows, *models.causal_rows(8, 128).rows]
    case = {"model": Net(depth=24, width=64), "rows": models.Rows(rows)}
    return cases.build(output_dir, case, per_device_train_batch_size=8, max_steps=3, learning_rate=0.01, **arguments)


def train_deep(output_dir, capacity, **arguments):
    if capacity:
        set_device_capacity(capacity)
    return trained(deep_trainer(output_dir, **arguments)), counted_peak()


def test_only_a_batch_that_would_not_fit_is_moved(on_device, tmp_path):
    expected, peak = on_device(train_deep, tmp_path / "roomy", None)
    capacity = 26 * MIB
    assert peak > 2 * capacity
    found, _ = on_device(train_deep, tmp_path, capacity, offload_activations=True, skip_memory_metrics=False)
    assert_identical(found, expected)
    [moved] = records(tmp_path, Offload)
    assert moved.step == 2
    assert peak - capacity < moved.activations < peak - capacity / 2
    summary = summarize(tmp_path)
    assert (summary.offload.activation_bytes, summary.offload.optimizer_bytes) == (moved.activations, 0)
    assert 0 < summary.offload.seconds < summary.stages["train"].seconds
    assert "MiB of activations in a step" in describe_offload(summary)


def train_large_head(output_dir, capacity=None):
    """Gives the peak and the size of the head, which is far larger than any activation."""
    if capacity:
        set_device_capacity(capacity)
    model = models.llama(vocab_size=16384, hidden_size=64)
    arguments = {"loss_chunk_size": 4, "offload_activations": True, "max_steps": 2, "skip_memory_metrics": False}
    make_trainer(output_dir, model, models.causal_rows(), **arguments).train()
    return summarize(output_dir).peak.tensor_bytes, bytes_of(model.lm_head.weight)


def test_room_is_kept_for_one_gradient_of_a_chunked_head_and_not_for_five(on_device, tmp_path):
    peak, head = on_device(train_large_head, tmp_path / "roomy")
    on_device(train_large_head, tmp_path, peak + 3 * head)
    assert not records(tmp_path, Offload)


def train_without_offloading(output_dir):
    with pytest.raises(MemoryError) as error:
        deep_trainer(output_dir, memory_budget="26MiB", offload_activations=False).train()
    return str(error.value)


def test_false_forbids_a_budget_to_offload(on_device, tmp_path):
    assert "It leaves offload_activations as you set it" in on_device(train_without_offloading, tmp_path)


def fill_the_host(output_dir):
    stores.host_limits = lambda: [Limit(kind="cgroup", bytes=psutil.Process().memory_info().rss)]
    with pytest.raises(MemoryError) as error:
        train_deep(output_dir, 26 * MIB, offload_activations=True)
    return str(error.value), paddle.is_grad_enabled()


def test_a_full_host_is_named(on_device, tmp_path):
    message, has_gradients = on_device(fill_the_host, tmp_path)
    assert message.startswith("Out of memory error on CPU: the host has no room") and "cgroup" in message
    assert has_gradients


def fill_the_disk(output_dir):
    always_nearly_full()
    trainer = deep_trainer(output_dir, offload_activations=True)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MIB, resource.RLIM_INFINITY))
    with pytest.raises(OSError, match="offload") as error:
        trainer.train()
    return error.value.errno, str(error.value)


def test_a_full_disk_is_named(isolated, tmp_path):
    number, message = isolated(fill_the_disk, tmp_path)
    assert number == errno.EFBIG
    assert f"Cannot offload activations to a file in {tmp_path}" in message


def catch_a_failure_to_offload(output_dir):
    """As a program does that tries a lighter way after any error."""

    def refuse(store, flat):
        stores.FileStore.put = put
        raise OSError("no room")

    def trying_twice(model, hidden):
        try:
            return hidden.tanh().tanh().tanh()
        except OSError:
            return hidden.tanh().tanh().tanh()

    MIDDLES["trying twice"], put = trying_twice, stores.FileStore.put
    expected = trained(trainer_of(output_dir, Net("trying twice")))
    always_nearly_full()
    model = Net("trying twice")

    def fail_next_time(*_):
        stores.FileStore.put = refuse
        handle.remove()

    handle = model.first.register_forward_post_hook(fail_next_time)
    return trained(trainer_of(output_dir, model, offload_activations=True)), expected, stores.FileStore.put is put


def test_a_failure_that_the_program_catches_leaves_gradients_on(isolated, tmp_path):
    found, expected, has_failed = isolated(catch_a_failure_to_offload, tmp_path)
    assert has_failed
    assert_identical(found, expected)


def left_by_a_failed_hook(failing, saver):
    """The bytes of tensors that outlive the error."""

    def fail(*_):
        raise MemoryError("no room")

    def run_a_pass():
        values = paddle.ones([256, 1024])
        values.stop_gradient = False
        hidden = values.tanh().tanh()
        hooks = (fail, fail) if failing == "pack" else (saved_tensors.SavedTensor, fail)
        with saved_tensors.nestable(), saved_tensors.taken_over(*hooks):
            result = hidden.sin() if saver == "operator" else FilledLater.apply(hidden, hidden)
        result.sum().backward()

    before = get_recorder().tensor_count()
    with pytest.raises((MemoryError, OSError), match="no room"):
        run_a_pass()
    gc.collect()
    return get_recorder().tensor_count() - before


@pytest.mark.parametrize(("failing", "saver"), [("pack", "operator"), ("pack", "pylayer"), ("unpack", "operator")])
def test_a_hook_that_runs_out_of_memory_leaves_no_tensor_behind(isolated, failing, saver):
    assert isolated(left_by_a_failed_hook, failing, saver) == 0


def left_by_a_pass(ending):
    """The bytes of tensors that each pass adds to what outlives its graph."""

    def count_after_a_pass():
        values = paddle.ones([256, 1024])
        values.stop_gradient = False
        loss = (values.tanh() * values).sin().sum()
        if ending == "retained":
            loss.backward(retain_graph=True)
        del values, loss
        gc.collect()
        return get_recorder().tensor_count()

    def growth():
        first = count_after_a_pass()
        return count_after_a_pass() - first

    with Offloader(list, lambda size: None, lambda size: None).holding_saved_tensors(), ThreadPoolExecutor(1) as pool:
        return pool.submit(growth).result() if ending == "in another thread" else growth()


@pytest.mark.parametrize("ending", ["never differentiated", "retained", "in another thread"])
def test_saved_tensors_die_with_their_graph(isolated, ending):
    assert isolated(left_by_a_pass, ending) == 0


def files_in_the_middle_of_a_pass(output_dir):
    always_nearly_full()
    trainer, seen = deep_trainer(output_dir, offload_activations=True), []

    def open_files():
        return [link for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(output_dir)]

    trainer.model.rest[-1].register_forward_post_hook(
        lambda *_: seen.append((open_files(), list(output_dir.iterdir())))
    )
    trainer.train()
    return seen, open_files()


def test_the_file_has_no_name_and_is_closed(isolated, tmp_path):
    (tmp_path / "out").mkdir()
    seen, left = isolated(files_in_the_middle_of_a_pass, tmp_path / "out")
    assert all(len(opened) == 1 and not listed for opened, listed in seen)
    assert not left


def read_the_flag(output_dir):
    with pytest.raises(ValueError, match="offload_activations must be True, False or None"):
        stack.arguments(output_dir, offload_activations="no")
    parser = stack.PdArgumentParser(stack.TrainingArguments)
    common = ["--output_dir", str(output_dir), "--device", "cpu", *["--amp_master_grad", "False"] * stack.FORMERS]
    given = ([], ["--offload_activations", "True"], ["--offload_activations", "False"])
    return [parser.parse_args_into_dataclasses(common + each)[0].offload_activations for each in given]


def test_it_is_a_flag_that_may_be_left_open(isolated, tmp_path):
    assert isolated(read_the_flag, tmp_path) == [None, True, False]


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError):
        assert_identical({"weight": np.float32([1])}, {"weight": np.nextafter(np.float32([1]), 2)})
