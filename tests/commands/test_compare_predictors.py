"""`compare`, on runs whose unit is a call."""

import json
import random
import signal
import time

import paddle
import pytest

from paddle_trainer import Tracer
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from paddle_trainer.session.calls.predictors import _CallTimes
from paddle_trainer.trace import records
from paddle_trainer.trace.reader import TraceError
from paddle_trainer.units import MIB
from tests.commands.test_compare import MEMORY, TIME
from tests.commands.test_summary import HOSTILE, check_tidy
from tests.report import runs, services
from tests.report.services import CALL, OF_TRAINING, PEAK, calls, predictor, serving


@pytest.fixture
def compare(tmp_path, capsys):
    """Writes any records of calls that are given. Returns the exit status and what was printed."""

    def run(*flags, **sides):
        for name, record in sides.items():
            services.write(tmp_path / name, serving(record))
        capsys.readouterr()
        status = main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), *map(str, flags)])
        return status, capsys.readouterr().out

    return run


def verdicts(result):
    status, printed = result
    return status, [check["verdict"] for check in json.loads(printed)["checks"]]


def test_predictors_are_matched_by_name(compare):
    a = calls(predictor("det"), predictor(HOSTILE), predictor("cls"))
    b = calls(predictor(HOSTILE, time=2 * CALL, need=40 * MIB, distinct_shapes=6), predictor("det"))
    figures = json.loads(compare("--json", a=a, b=b)[1])
    assert {name: change["percent"] for name, change in figures["predictors"][HOSTILE].items()} == {
        "calls": 0,
        "distinct_shapes": 100,
        "peak_bytes": -50,
        **dict.fromkeys(("typical_seconds", "median_seconds", "p99_seconds"), 100),
    }
    assert figures["predictors"]["cls"]["calls"] == {"a": 1000, "b": None, "percent": None}
    assert (figures["a"]["unit"], figures["a"]["calls"], figures["notes"]) == ("call", 3000, [])

    status, text = compare(TIME, 10, MEMORY, 5)
    check_tidy(text, height=60)
    assert status == 1 and "median 10.0 ms 20.0 ms +10.0 ms +100.0%" in " ".join(text.split())
    assert "finished, 3,000 calls" in text and not OF_TRAINING.search(text)


def test_it_notes_other_inputs_other_load_and_failures(compare):
    b = calls(predictor(usual_shapes=((1, 3, 80, 60),), overlapped=900, failed=4))
    inputs, load, failures = json.loads(compare("--json", a=calls(), b=b)[1])["notes"]
    assert "1 x 3 x 80 x 60 in B" in inputs and "90% in B" in load and "4 in B" in failures


@pytest.mark.parametrize(
    ("b", "limit", "expected"),
    [
        (predictor(time=CALL * 105 // 100), 10, (0, ["ok"])),
        (predictor(time=CALL * 102 // 100), 1, (0, ["noise"])),
        (predictor(time=CALL * 115 // 100), 10, (1, ["regression"])),
        (predictor(stretches=[100 * CALL, *[CALL] * 13, 9 * CALL]), 10, (0, ["ok"])),  # a slow start, and one pause
        (predictor(stretches=[CALL // 2, 3 * CALL] * 7 + [CALL // 2]), 10, (2, ["unknown"])),
        (predictor(stretches=[CALL // 2, CALL, 2 * CALL] * 5), 10, (2, ["unknown"])),  # within the limit, by luck
        (predictor(stretches=[CALL] * 7), 10, (2, ["unknown"])),
        (predictor(stretches=[], spread=None, failed=1000), 10, (2, ["unknown"])),
        (predictor("renamed"), 10, (2, ["unknown"])),
    ],
)
def test_the_verdict_on_time(compare, b, limit, expected):
    assert verdicts(compare("--json", TIME, limit, a=calls(), b=calls(b))) == expected


@pytest.mark.parametrize(
    ("b", "expected"),
    [
        (calls(), (0, ["ok", "ok"])),
        (calls(peak=PEAK + 20 * MIB), (0, ["noise", "ok"])),
        (calls(peak=2 * PEAK), (2, ["unknown", "ok"])),
        (calls(predictor(is_layer=True), peak=PEAK + 20 * MIB), (1, ["regression", "ok"])),
        (calls(predictor(is_layer=True), peak=2 * PEAK, overlaps=True), (2, ["unknown", "ok"])),
        (calls(predictor(need=160 * MIB), peak=2 * PEAK, overlaps=True), (1, ["regression", "ok"])),
        (calls(out_of_memory=services.failed_call()), (1, ["regression"])),
    ],
)
def test_the_verdict_on_memory(compare, b, expected):
    assert verdicts(compare("--json", MEMORY, 5, a=calls(), b=b)) == expected


@pytest.mark.parametrize(
    ("error", "count", "expected"),
    [("KeyboardInterrupt", 900, 0), ("KeyboardInterrupt", 300, 2), ("ValueError", 900, 2)],
)
def test_a_service_that_was_stopped_counts_if_it_ran_long_enough(compare, tmp_path, error, count, expected):
    services.write(tmp_path / "b", [*serving(calls(predictor(calls=count))), records.Exit(status=1, error=error)])
    assert compare(MEMORY, 5, a=calls())[0] == expected


def test_calls_cannot_be_timed_against_steps(compare, tmp_path):
    runs.write(tmp_path / "a")
    assert verdicts(compare("--json", TIME, 10, b=calls())) == (2, ["unknown"])


def test_inputs_of_many_sizes_raise_no_alarm_and_do_not_hide_a_slowdown(compare):
    chance = random.Random(0)

    def record(slowdown):
        times = _CallTimes()
        for _ in range(3000):
            wall = slowdown * CALL * chance.choice((1, 2, 8)) * chance.lognormvariate(0, 0.3)
            times.add(int(wall), is_typical=True)
        return calls(predictor(stretches=times.stretches(), spread=times.spread()))

    for _ in range(10):
        assert compare(TIME, 10, a=record(1), b=record(1))[0] == 0
        assert compare(TIME, 10, b=record(1.3))[0] == 1


class Sleeper(paddle.nn.Linear):
    def forward(self, rows, seconds):
        time.sleep(seconds)
        return paddle.tile(super().forward(rows), [1000, 1])


def serve_until_stopped(folder, rows, seconds):
    model = Sleeper(100, 100)
    with Tracer(folder), paddle.no_grad():
        for _ in range(12):
            model(paddle.ones([rows, 100]), seconds)
        time.sleep(600)


def test_real_services_that_were_stopped_by_sigterm_get_a_verdict(start_child, compare, tmp_path):
    def has_answered(folder):
        try:
            return summarize(tmp_path / folder).calls == 12
        except TraceError:
            return False

    for folder, rows, seconds in (("a", 2, 0), ("b", 4, 0.1)):
        child = start_child(serve_until_stopped, folder, rows, seconds)
        child.wait_until(lambda folder=folder: has_answered(folder), timeout=40)
        child.send_signal(signal.SIGTERM)
        child.wait()
    assert verdicts(compare("--json", MEMORY, 20, TIME, 10)) == (1, ["regression", "ok", "regression"])
