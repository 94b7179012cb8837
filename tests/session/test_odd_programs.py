"""Programs that do what tracing could disturb or misread."""

import contextlib
import copy
import pickle
import random
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from tests.session import loops
from tests.session.loops import ROWS, STEPS, Net
from tests.session.test_tracer import samples, tracer, trained
from tests.support import models, stack


def count_in_another_thread():
    shared, counted, is_over = 0, [0], threading.Event()

    def count():
        nonlocal shared
        while not is_over.is_set():
            shared += 1
            counted[0] += 1

    class Reader(Net):
        def forward(self, image):
            seen = set()
            while thread.is_alive() and len(seen) < 30:
                seen.add(shared)
            return super().forward(image)

    sys.setswitchinterval(1e-5)
    thread = threading.Thread(target=count)
    model = Reader()
    optimizer = loops.adam(model)
    with tracer():
        for step in range(2):
            thread.start() if step else None
            loss = model(paddle.ones([ROWS, 192])).mean()
            if step:
                is_over.set()
                thread.join()
            loops.update(optimizer, loss)
    return shared, counted[0]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python writes variables back around every traced call")
def test_following_lines_undoes_nothing_that_another_thread_assigns(isolated):
    shared, counted = isolated(count_in_another_thread)
    assert shared == counted > 0


def shadow_a_closures_variable():
    scale, seen = 100, []

    class Shadows(Net):
        def forward(self, image):
            seen.append((scale, [2 * scale for scale in range(3)]))
            return super().forward(image)

    with tracer():
        loops.plain(Shadows())
    return seen


def test_a_comprehensions_variable_keeps_its_own_value(isolated):
    """Before Python 3.12 it has a frame to itself."""
    assert isolated(shadow_a_closures_variable) == [(100, [0, 2, 4])] * STEPS


def define_by_exec():
    model = Net()
    optimizer = loops.adam(model)
    exec("scale = 2")
    with tracer():
        for _ in range(3):
            loops.update(optimizer, model(paddle.ones([ROWS, 192])).mean())
    return eval("scale")


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="exec no longer leaves a variable behind")
def test_a_variable_that_exec_made_stays(isolated):
    assert isolated(define_by_exec) == 2


def save_in_another_process():
    with tracer(), ProcessPoolExecutor(1) as pool:
        loops.plain()
        pool.submit(paddle.save, {"step": np.ones(1)}, "state").result()
        return list(pool.submit(paddle.load, "state", return_numpy=True).result())


def test_save_and_load_can_be_sent_to_another_process(isolated):
    assert isolated(save_in_another_process) == ["step"]


def busy_program(is_traced):
    """It sums the model up, copies and saves in the middle of passes, and exports between them."""
    paddle.seed(0), random.seed(0), np.random.seed(0)
    with tracer() if is_traced else contextlib.nullcontext():
        model = Net()
        optimizer = loops.adam(model)
        paddle.summary(model, (1, 3, 8, 8))
        for step, (image, _) in enumerate(loops.epochs(loops.loader())):
            outputs = model(image)
            kept = copy.deepcopy(outputs.detach()), copy.deepcopy(image)
            if not stack.OLD_PADDLE:
                pickle.loads(pickle.dumps(image))
            paddle.save({"outputs": outputs, "kept": kept}, "outputs")
            loops.update(optimizer, outputs.square().mean())
            if step == 3:
                spec = paddle.static.InputSpec([None, 3, 8, 8])
                paddle.jit.save(copy.deepcopy(model), "exported/net", [spec])
        exported = paddle.jit.load("exported/net")(image).numpy()
    return models.weights(model), exported, random.random(), np.random.rand()


def test_summaries_copies_and_exports_change_nothing(isolated, tmp_path):
    np.testing.assert_equal(isolated(busy_program, True), isolated(busy_program, False))
    summary = summarize(tmp_path)
    assert (summary.steps.count, samples(summary), summary.settings.model.name) == (STEPS, STEPS * ROWS, "Net")


def train_past_the_loader(how):
    model = Net()
    optimizer = loops.adam(model)
    with tracer():
        batches = {
            "listed": lambda: list(loops.loader()) * 2,
            "one_batch": lambda: [next(iter(loops.loader()))] * STEPS,
            "only_to_evaluate": lambda: [(paddle.ones([ROWS, 3, 8, 8]), None)] * STEPS,
        }[how]()
        for image, _ in batches:
            loops.update(optimizer, model(image).mean())
            if how == "only_to_evaluate":
                loops.evaluate(model)


@pytest.mark.parametrize("how", ["listed", "one_batch", "only_to_evaluate"])
def test_samples_count_where_a_loader_does_not_feed_each_step(isolated, tmp_path, how):
    isolated(train_past_the_loader, how)
    assert samples(summarize(tmp_path)) == STEPS * ROWS


@stack.needs_peak_reset
def test_a_derivative_in_the_loss_is_a_part_of_forward(isolated, tmp_path):
    isolated(trained, "gradient_penalty", width=2048)
    summary = summarize(tmp_path)
    [whole] = [layer for layer in summary.layers if layer.name == ""]
    hidden = ROWS * 3 * 8 * 2048 * 4  # each call keeps one for tanh, and the derivative keeps more
    assert whole.calls == 2 and whole.activation_bytes > 3 * hidden
    assert any("paddle.grad" in line.text for line in summary.lines)


def stop_in_the_measured_pass():
    before, model = paddle.nn.Layer.__call__, Net()
    optimizer = loops.adam(model)
    with tracer():
        loops.update(optimizer, model(paddle.ones([ROWS, 192])).mean())
        model(paddle.ones([ROWS, 192]))
    return paddle.nn.Layer.__call__ is before, sys.gettrace()


def test_a_block_that_ends_inside_the_measured_pass_leaves_no_patch(isolated):
    assert isolated(stop_in_the_measured_pass) == (True, None)


def in_a_thread():
    def train():
        with tracer():
            loops.plain()

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()


def test_a_tracer_follows_the_thread_that_opened_it(isolated, tmp_path):
    isolated(in_a_thread)
    assert summarize(tmp_path).steps.count == STEPS


def leak_beside_other_things():
    model = Net()
    optimizer = loops.adam(model)
    state = ({"best": 0}, paddle.ones([1024]), [])
    assert vars(model)
    with tracer():
        for _ in range(24):
            loops.update(optimizer, model(paddle.ones([ROWS, 192])).mean())
            state[2].append(paddle.ones([512, 512]))


@stack.needs_peak_reset
def test_a_holder_among_unlike_things_in_a_function_that_calls_vars(isolated, tmp_path):
    isolated(leak_beside_other_things)
    [leak] = [finding for finding in summarize(tmp_path).findings if finding.evidence.get("memory") == "tensors"]
    holder = leak.evidence["holders"][0]
    assert holder.path.endswith("leak_beside_other_things:state[*]")
    assert holder.bytes == pytest.approx(24 * 512 * 512 * 4, rel=0.1)


def swap_in_a_callback():
    seen = []

    class Swaps(stack.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            trainer.callback_handler.eval_dataloader = state.global_step

    class Reads(stack.TrainerCallback):
        def on_step_end(self, args, state, control, eval_dataloader=None, **kwargs):
            seen.append(eval_dataloader)

    trainer = stack.Trainer(
        models.Mlp(),
        args=stack.arguments("out", skip_memory_metrics=False),
        train_dataset=models.mlp_rows(),
        data_collator=models.collate,
        callbacks=[Swaps(), Reads()],
    )
    trainer.train()
    return seen


def test_a_callback_sees_what_the_one_before_gave_the_handler(isolated):
    assert isolated(swap_in_a_callback) == [1, 2, 3, 4]


def train_with_a_hand_written_optimizer():
    class SignMomentum:
        def __init__(self, parameters):
            self.parameters, self.moments = parameters, [paddle.zeros_like(each) for each in parameters]

        @paddle.no_grad()
        def step(self):
            for parameter, moment in zip(self.parameters, self.moments, strict=True):
                parameter.subtract_(0.01 * moment.add_(parameter.grad).sign())

    from paddle_trainer import Tracer

    model = paddle.nn.Linear(256, 256, bias_attr=False)
    optimizer = SignMomentum(model.parameters())
    with Tracer("trace", optimizer=optimizer):
        for _ in range(5):
            model(paddle.ones([2, 256])).sum().backward()
            optimizer.step()
    return summarize("trace")


def test_an_optimizer_that_is_not_paddles_has_steps_and_state(isolated):
    summary = isolated(train_with_a_hand_written_optimizer)
    assert summary.steps.count == 5 and summary.breakdown.optimizer == 256 * 256 * 4


def predict_halving_the_batch(then):
    class Tight(paddle.nn.Linear):
        def forward(self, rows):
            if len(rows) > 2:
                raise MemoryError
            return super().forward(rows)

    from paddle_trainer import Tracer

    model = Tight(4, 4)
    with contextlib.suppress(KeyError), Tracer("trace"), paddle.no_grad():
        for rows in (8, 4, 2)[: 2 if then == "gives up" else 3]:
            with contextlib.suppress(MemoryError):
                model(paddle.ones([rows, 4]))
        if then == "fails":
            raise KeyError
    return summarize("trace").status


@pytest.mark.parametrize(("then", "status"), [("ends", "finished"), ("fails", "failed"), ("gives up", "out_of_memory")])
def test_a_prediction_that_fits_makes_good_one_that_did_not(isolated, then, status):
    assert isolated(predict_halving_the_batch, then) == status
