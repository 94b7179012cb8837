"""The program's signal handlers, wherever in our code a signal comes."""

import signal
import sys
from pathlib import Path

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from tests.session import loops
from tests.session.test_tracer import tracer

STEPS = 4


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


def signal_in_step(step, place, folder):
    """Whether it was sent, whether the program caught an exception, and the steps that the trace has after it."""
    from paddle_trainer import Tracer

    model = loops.Net()
    optimizer, was_caught = loops.adam(model), False
    with Tracer(folder):
        train(model, optimizer, step - 1)
        sender = SignalAtCall(place)
        try:
            with sender:
                train(model, optimizer, 1)
        except TimeoutError:
            was_caught = True
        train(model, optimizer, STEPS)
    summary = summarize(folder)
    assert summary.status == "finished" and summary.steps.count >= step - 1 + STEPS, (place, summary.steps)
    assert sys.getrecursionlimit() == 1000
    return sender.was_sent, was_caught, summary


def time_out(*_):
    raise TimeoutError


def save(*_):
    paddle.save({"step": 1}, "state")


def signal_all_over(handler, step, stride):
    import gc

    gc.disable()  # a full collection at each end of each trace would take most of the time
    sys.setrecursionlimit(1000)
    signal.signal(signal.SIGALRM, handler)
    outcomes = []
    for place in range(1, 10**6, stride):
        was_sent, was_caught, summary = signal_in_step(step, place, f"trace{place}")
        if not was_sent:
            return outcomes
        outcomes.append((was_caught, summary.steps.count))
    return None


@pytest.mark.parametrize(("step", "stride"), [(2, 97), (4, 5)], ids=["the measured step", "a later step"])
def test_a_handlers_exception_reaches_the_program_and_tracing_goes_on(isolated, faults_only_warn, capsys, step, stride):
    outcomes = isolated(signal_all_over, time_out, step, stride)
    assert len(outcomes) > 20 and all(was_caught for was_caught, _ in outcomes)
    assert "Tracing failed" not in (errors := capsys.readouterr().err) and "Exception ignored" not in errors


@pytest.mark.parametrize(("step", "stride"), [(2, 97), (4, 5)], ids=["the measured step", "a later step"])
def test_a_handler_may_save(isolated, step, stride):
    outcomes = isolated(signal_all_over, save, step, stride)
    assert len(outcomes) > 20 and set(outcomes) == {(False, step + STEPS)}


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
