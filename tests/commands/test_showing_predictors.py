"""`summary`, `watch` and the trace for Perfetto, on runs whose unit is a call."""

import time
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from paddle_trainer import Tracer
from paddle_trainer.analysis.following import FollowedRun
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.host.processes import this_process
from paddle_trainer.report import watch
from paddle_trainer.report.screen import Screen
from paddle_trainer.trace import records
from paddle_trainer.trace.calls_file import write_calls_file
from paddle_trainer.units import GIB, MIB, SECOND
from tests.commands.test_summary import HOSTILE, check_tidy, show
from tests.report import runs, services
from tests.report.services import CALL, OF_TRAINING, PEAK, calls, level, predictor, serving
from tests.report.test_chrome import export as export_for_perfetto
from tests.report.test_chrome import named
from tests.session.predicting import Scaler, export, image, load, predict
from tests.session.test_predictors import overlapping_layers, photo_among_thumbnails


def squeezed(text):
    return " ".join(text.split())


def watch_screen(run):
    summary = run.refresh()
    return Screen().text(watch.screen_lines(run, summary, Screen()))


def crowd():
    """As many predictors as a trace can have, with the widest names and figures."""
    shapes = ((1000, 3, 30_000, 40_000),) * 16
    peak = records.ModelCall(number=987_654_321, shapes=shapes, bytes=1000 * MIB)
    odd = {"calls": 10**9, "overlapped": 5, "distinct_shapes": 10_000, "has_more_shapes": True, "peak": peak}
    names = [HOSTILE, *(f"{'文字识别模型' * 5}{number}" for number in range(31))]
    return [predictor(name, time=(index + 1) * CALL, **odd) for index, name in enumerate(names)]


def test_the_summary_has_a_row_for_each_predictor_and_no_word_of_training(tmp_path, capsys):
    quick = predictor("rec", time=46_000, need=MIB, failed=2, overlapped=7, distinct_shapes=1200)
    screen = show(capsys, services.write(tmp_path, serving(calls(predictor(), quick))))
    check_tidy(screen)
    for text in (
        "90.0 MiB of tensors in call 71 of det, input 1 x 3 x 300 x 400",
        "det 1,000 3 10.0 ms 30.0 ms 200.0 ms 80.0 MiB 71 peak with 1 x 3 x 300 x 400",
        "rec * 1,000 1,200 0.046 ms 0.138 ms 0.920 ms 1.0 MiB 71 2 failed, 7 overlapped",
    ):
        assert text in squeezed(screen)
    assert not OF_TRAINING.search(screen)


@pytest.mark.parametrize("count", [3, 14, 32])
@pytest.mark.parametrize("ranks", [1, 6])
def test_any_number_of_predictors_fits_one_screen_beside_a_finding(tmp_path, capsys, count, ranks):
    record = calls(*crowd()[:count], overlaps=True, out_of_memory=services.failed_call(HOSTILE))
    for rank in range(ranks):
        services.write(tmp_path, serving(record), rank=rank, world_size=ranks)
    for screen, height in ((show(capsys, tmp_path), 48), (watch_screen(FollowedRun(tmp_path)), watch.HEIGHT)):
        check_tidy(screen, height)
        rows = [line for line in screen.splitlines() if "10,000+" in line]
        assert "[/x] *" in rows[0] and "987,654,321" in rows[0] and "out_of_memory" in screen
        assert len(rows) == count or f"{count - len(rows)} more, with" in screen
        assert not OF_TRAINING.search(screen)


def test_training_with_predictors_keeps_its_steps_and_fits(tmp_path, capsys):
    *body, end = runs.unfinished(runs.training(), "out_of_memory")
    for rank in range(6):
        runs.write(tmp_path, [*body, calls(*crowd()), end], rank=rank, world_size=6)
    screen = show(capsys, tmp_path)
    check_tidy(screen)
    assert "400.0 MiB of tensors at step 1, in backward" in screen and "10,000+" in screen


def test_real_calls_that_overlap_are_marked(isolated, tmp_path, capsys):
    isolated(overlapping_layers)
    screen = squeezed(show(capsys, tmp_path / "trace"))
    assert "of Waiting, overlapping other calls" in screen and "Waiting * 3 3" in screen
    assert not OF_TRAINING.search(screen)


def test_a_real_oom_is_placed_by_its_call(on_device, tmp_path, capsys):
    with pytest.raises(MemoryError):
        on_device(photo_among_thumbnails, 9999, catches=False)
    for screen in (show(capsys, tmp_path / "trace"), watch_screen(FollowedRun(tmp_path / "trace"))):
        assert "out of memory (MemoryError) in call 9 of det" in screen and "1 failed" in screen


def serve_in_two_bursts():
    model = load(export(Scaler()))
    with Tracer("trace"):
        for gate in ("second", "end"):
            for _ in range(100):
                predict(model, image(20, 30))
            while not Path(gate).exists():
                time.sleep(0.02)
        predict(model, image(200, 300))


def test_watch_follows_a_real_service_to_its_end(start_on_device, tmp_path):
    child, run, plain = start_on_device(serve_in_two_bursts), FollowedRun(tmp_path / "trace"), watch.PlainLines()
    news = []
    for count, gate in ((100, "second"), (200, "end")):
        child.wait_until(lambda count=count: getattr(run.refresh(), "calls", 0) == count)
        screen = watch_screen(run)
        assert f"{count} calls, " in screen and " reserved of " in screen and " resident of " in screen
        news += plain.news(run, run.refresh(), with_progress=True)
        Path(tmp_path, gate).touch()
    child.result()
    followed, whole = run.refresh(), summarize(tmp_path / "trace")
    assert (followed.status, followed.predictors, followed.peak) == ("finished", whole.predictors, whole.peak)
    news += plain.news(run, run.refresh(), with_progress=True)
    counts = [line.split()[1] for line in news if line.startswith("  det:")]
    assert counts == ["100", "200", "201"] and "of tensors in call 201 of det" in "".join(news)
    assert not OF_TRAINING.search(screen + "".join(news))


def live_service(folder, seconds_ago, **header):
    start = [records.StageStart(at=0, stage="test", step=0)]
    started = time.time_ns() - seconds_ago * SECOND
    return next(services.write(folder, start, process=this_process(), started=started, **header).iterdir())


def test_the_rate_is_that_of_the_latest_calls_and_is_dropped_when_they_stop(tmp_path):
    path, run = live_service(tmp_path / "busy", 1005), FollowedRun(tmp_path / "busy")
    assert "step" not in watch_screen(run)
    levels = [level(1, 0), level(10, 1000 * SECOND)]  # it was idle for long, and a burst began
    record = calls(predictor(calls=410), at=1002 * SECOND, levels=levels)
    write_calls_file(path, record)
    assert "410 calls, 200 a second" in watch_screen(run)
    for count, at in ((500, 1020), (530, 1030)):
        write_calls_file(path, replace(record, predictors=[predictor(calls=count)], at=at * SECOND))
        screen = watch_screen(run)
    assert "530 calls, 3.0 a second" in screen
    write_calls_file(live_service(tmp_path / "idle", 2000), record)
    assert "410 calls\n" in watch_screen(FollowedRun(tmp_path / "idle"))


def test_the_sparklines_go_by_time_however_the_levels_are_spaced(tmp_path):
    crowded = [level(number, number, GIB // 4, reserved=GIB) for number in range(1, 200)]
    late = [level(500, 80 * SECOND + 200, GIB, reserved=GIB), level(1000, 100 * SECOND, GIB, reserved=GIB)]
    write_calls_file(live_service(tmp_path, 100, device="gpu:0"), calls(at=100 * SECOND, levels=crowded + late))
    screen = watch_screen(FollowedRun(tmp_path))
    assert f" {'█' * 50} peak 1.00 GiB" in screen and f" ▃{'▂' * 39}{'█' * 10} peak 1.00 GiB" in screen


def test_a_calls_file_that_is_left_behind_does_not_undo_the_last_record(tmp_path):
    path, run = live_service(tmp_path, 10), FollowedRun(tmp_path)
    write_calls_file(path, calls(predictor(calls=900)))
    assert run.refresh().calls == 900
    with path.open("ab") as file:
        file.writelines(msgspec.json.encode(record) + b"\n" for record in serving(calls())[1:])
    assert [run.refresh().calls for _ in range(2)] == [1000, 1000]


def test_perfetto_gets_the_levels_with_the_peak_where_it_was(tmp_path):
    events = export_for_perfetto(services.write(tmp_path, serving(calls(reserved=GIB))))
    peaks = [event["ts"] for event in named(events, "tensors_peak") if event["args"]["bytes"] == PEAK]
    assert peaks == [70 * CALL // 1000]
    assert [event["args"]["count"] for event in named(events, "calls")] == [1, 2, 70, 71, 200, 990, 1000]
    assert {event["args"]["bytes"] for event in named(events, "reserved") + named(events, "process_live")} == {GIB}
