"""The program's signal handlers, wherever in our code a signal comes."""

import signal
import sys
from pathlib import Path

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from tests.session import loops
from tests.session.test_tracer import tracer
from tests.support import models, stack


class SignalAtCall:
    """Raises a signal as the nth function of ours begins, which is where Python looks for signals."""

    def __init__(self, place):
        import paddle_trainer

        self.calls, self.was_sent = 0, False
        self._place, self._folder = place, str(Path(paddle_trainer.__file__).parent)

    def __enter__(self):
        sys.setprofile(self._count)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)

    def _count(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(self._folder):
            self.calls += 1
            if self.calls == self._place:
                self.was_sent = True
                signal.raise_signal(signal.SIGALRM)


def train(model, optimizer, steps):
    for _ in range(steps):
        loops.update(optimizer, model(paddle.ones([loops.ROWS, 192])).mean())


def step_with_a_signal(model, optimizer, place):
    """Whether the program caught an exception. None if the step has fewer calls of ours."""
    sender = SignalAtCall(place)
    try:
        with sender:
            train(model, optimizer, 1)
    except TimeoutError:
        return True
    return False if sender.was_sent else None


def time_out(*_):
    raise TimeoutError


def save(*_):
    paddle.save({"step": 1}, "state")


def signal_at_each_call(handler):
    """Each step with a signal is followed by two without."""
    signal.signal(signal.SIGALRM, handler)
    model, limit, caught = loops.Net(), sys.getrecursionlimit(), []
    optimizer = loops.adam(model)
    with tracer():
        train(model, optimizer, 3)
        while None not in caught:
            caught.append(step_with_a_signal(model, optimizer, len(caught) + 1))
            train(model, optimizer, 2)
    assert sys.getrecursionlimit() == limit
    return caught[:-1]


@pytest.mark.parametrize("handler", [time_out, save])
def test_a_handler_may_raise_or_save_at_any_call_of_ours(isolated, tmp_path, handler):
    caught = isolated(signal_at_each_call, handler)
    assert len(caught) > 100 and set(caught) == {handler is time_out}
    summary = summarize(tmp_path)
    whole_steps = 3 + 2 * len(caught) + caught.count(False) + 3
    assert summary.status == "finished" and whole_steps <= summary.steps.count <= whole_steps + caught.count(True)


def signal_in_the_measured_step(handler):
    signal.signal(signal.SIGALRM, handler)
    model, limit, caught = loops.Net(), sys.getrecursionlimit(), []
    optimizer = loops.adam(model)
    while None not in caught:
        with tracer(f"trace{len(caught)}"):
            train(model, optimizer, 1)
            caught.append(step_with_a_signal(model, optimizer, 1 + 151 * len(caught)))
            train(model, optimizer, 2)
    assert sys.getrecursionlimit() == limit
    return caught[:-1]


@pytest.mark.slow
@pytest.mark.parametrize("handler", [time_out, save])
def test_likewise_while_layers_are_measured(isolated, tmp_path, capsys, handler):
    caught = isolated(signal_in_the_measured_step, handler)
    assert len(caught) > 8 and set(caught) == {handler is time_out}
    assert {summarize(trace).status for trace in tmp_path.glob("trace*")} == {"finished"}
    assert "Exception ignored" not in capsys.readouterr().err


def press_ctrl_c_inside_our_code(times):
    from paddle_trainer.log import harmless

    seen = []

    @harmless
    def ours():
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        seen.append("ours ended")

    with tracer():
        try:
            ours()
        except KeyboardInterrupt:
            seen.append("interrupted")
    return seen


def test_a_second_ctrl_c_does_not_wait(isolated):
    assert isolated(press_ctrl_c_inside_our_code, 1) == ["ours ended", "interrupted"]
    assert isolated(press_ctrl_c_inside_our_code, 2) == ["interrupted"]


def signal_all_over_a_trainer(folder, handler):
    """The signal comes one call later in each step, and the user's own `compute_loss` retries after a timeout."""
    caught = []

    class Retries(stack.Trainer):
        def compute_loss(self, *args, **kwargs):
            try:
                with SignalAtCall(len(caught) + 1) as sender:
                    loss = super().compute_loss(*args, **kwargs)
                    self.log({"seen": 1})
            except TimeoutError:
                caught.append(True)
                return super().compute_loss(*args, **kwargs)
            caught.append(False if sender.was_sent else None)
            return loss

    signal.signal(signal.SIGALRM, handler)
    args = stack.arguments(folder, skip_memory_metrics=False, max_steps=60)
    Retries(models.Mlp(), args=args, train_dataset=models.mlp_rows(), data_collator=models.collate).train()
    return [each for each in caught if each is not None]


@pytest.mark.parametrize("handler", [time_out, save])
def test_likewise_under_a_trainer(isolated, tmp_path, handler):
    caught = isolated(signal_all_over_a_trainer, tmp_path, handler)
    assert len(caught) > 10 and set(caught) == {handler is time_out}
    summary = summarize(tmp_path)
    assert (summary.status, summary.steps.count) == ("finished", 60)
