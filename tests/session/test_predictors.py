"""Paddle Inference, and layers that only predict: a call is the unit."""

import contextlib
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from paddle_trainer import Tracer
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.compat.device import current_device
from paddle_trainer.session.calls import journal
from paddle_trainer.units import MIB
from tests.session import loops
from tests.session.predicting import Scaler, Segmenter, configure, export, findings, image, load, predict
from tests.support import device, stack

SIZES = [(20, 30)] * 70 + [(150, 200)] + [(20, 30), (20, 40)] * 5


def two_predictors():
    detector, recognizer = export(Segmenter(), "det"), export(Segmenter(4), "rec")
    early = load(detector)  # before tracing begins
    with Tracer("trace"):
        late, seconds = load(recognizer), 0
        for size in SIZES:
            early.get_input_handle("image").copy_from_cpu(image(*size))
            began = time.perf_counter()
            early.run()
            seconds += time.perf_counter() - began
            output = predict(late, image(8, 32, batch=2))
    assert np.array_equal(output, predict(load(recognizer), image(8, 32, batch=2)))
    return seconds


def test_each_predictor_has_its_name_its_calls_and_the_call_behind_its_peak(isolated, tmp_path):
    seconds = isolated(two_predictors)
    summary = summarize(tmp_path / "trace")
    detector, recognizer = summary.predictors
    assert (summary.status, summary.settings.model.name, summary.is_of_calls) == ("finished", "det + rec", True)
    assert (detector.name, detector.kind, detector.calls, detector.distinct_shapes) == ("det", "inference", 81, 3)
    assert (detector.peak_call, detector.peak_shapes) == (71, [(1, 3, 150, 200)])
    assert (detector.peak_times_usual, detector.usual_shapes) == (50, [(1, 3, 20, 30)])
    assert detector.call_seconds.fastest <= detector.call_seconds.median < detector.call_seconds.slowest
    assert detector.call_seconds.slowest < detector.seconds < seconds
    assert (recognizer.name, recognizer.calls, recognizer.distinct_shapes) == ("rec", 81, 1)
    assert (recognizer.peak_bytes or 0) < MIB
    assert (summary.peak.predictor, summary.peak.call) == ("det", 71)
    assert [finding.id for finding in summary.findings] == ["unusual_input"]
    assert [path.suffix for path in (tmp_path / "trace").iterdir()] == [".jsonl"]


def need_on_the_host():
    """Of one operator. A predictor frees its operators' results in another thread, so a longer model's peak varies."""
    path, counter = export(paddle.nn.Conv2D(3, 16, 3, bias_attr=False)), current_device().allocated()
    untraced, traced = load(path), load(path)
    start = counter.current()
    counter.reset_peak()
    predict(untraced, image(300, 400))
    need = counter.peak() - start
    with Tracer("trace"):
        predict(traced, image(300, 400))
    return need


@stack.needs_peak_reset
def test_a_calls_memory_on_the_host_is_what_an_untraced_call_adds(isolated, tmp_path):
    need = isolated(need_on_the_host)
    assert summarize(tmp_path / "trace").predictors[0].peak_bytes == pytest.approx(need, rel=0.03)


def need_on_the_device(*, is_layer):
    model = Scaler()
    model.eval()
    predictor, counter = load(export(model)), current_device().allocated()
    call = (lambda array: model(paddle.to_tensor(array))) if is_layer else lambda array: predict(predictor, array)
    with paddle.no_grad():
        start = counter.current()
        counter.reset_peak()
        call(image(300, 400))
        need = counter.peak() - start
        with Tracer("trace"):
            call(image(300, 400))
    return need


@pytest.mark.parametrize("is_layer", [False, True])
def test_a_calls_memory_on_a_device_is_what_an_untraced_call_adds(on_device, tmp_path, is_layer):
    need = on_device(need_on_the_device, is_layer=is_layer)
    [predictor] = summarize(tmp_path / "trace").predictors
    assert predictor.device != "cpu" and predictor.peak_bytes == pytest.approx(need, rel=0.03)


def clones_in_threads():
    config = configure(export(Segmenter()))
    with Tracer("trace"):
        first = paddle.inference.create_predictor(config)
        small = load(export(Segmenter(), "small"))

        def work(predictor, size):
            for _ in range(100):
                predict(predictor, image(*size))

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, [first, first.clone(), small], [(100, 100), (100, 100), (8, 8)]))


def test_predictors_in_threads_are_charged_only_with_their_own(isolated, tmp_path):
    isolated(clones_in_threads)
    by_name = {predictor.name: predictor for predictor in summarize(tmp_path / "trace").predictors}
    assert {name: predictor.calls for name, predictor in by_name.items()} == {"det": 200, "small": 100}
    assert 10 * (by_name["small"].peak_bytes or 0) < MIB
    assert stack.OLD_PADDLE or by_name["det"].peak_bytes > MIB  # Paddle 2 shows only the highest peak so far


class Waiting(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(4, 4)

    def forward(self, rows, meeting=None):
        kept = paddle.ones([rows.shape[0], 1 << 18])
        if meeting:
            meeting.wait()
        return self.linear(rows) + kept[:, :4]


def overlapping_layers():
    with Tracer("trace"):
        model, meeting = Waiting(), threading.Barrier(2)
        model.eval()
        with ThreadPoolExecutor(2) as pool:
            pool.submit(model, paddle.ones([2, 4])).result()
            list(pool.map(model, [paddle.ones([1, 4]), paddle.ones([30, 4])], [meeting] * 2))


def test_calls_that_overlap_are_marked_and_charged_to_none(isolated, tmp_path):
    isolated(overlapping_layers)
    summary = summarize(tmp_path / "trace")
    [model] = summary.predictors
    assert (model.name, model.kind, model.calls, model.overlapped_calls) == ("Waiting", "layer", 3, 2)
    assert (model.peak_call, model.peak_shapes) == (1, [(2, 4)])
    assert model.peak_bytes == pytest.approx(2 * MIB, rel=0.01)
    assert summary.peak.overlaps and summary.peak.tensor_bytes > 30 * MIB


def photo_among_thumbnails(side, catches):
    paddle.set_device(device.CARD or device.NAME)
    predictor = load(export(Scaler()))
    device.set_device_capacity(100 * MIB)
    with Tracer("trace"):
        for height, width in [(200, 300)] * 8 + [(1500, 2000), (200, 300)]:
            scale = min(side / width, 1)
            try:
                predict(predictor, image(int(height * scale), int(width * scale)))
            except MemoryError:
                if not catches:
                    raise


def test_case_57_a_huge_photo_is_blamed_and_not_the_weights(on_device, tmp_path):
    with pytest.raises(MemoryError):
        on_device(photo_among_thumbnails, 9999, catches=False)
    summary = summarize(tmp_path / "trace")
    [finding] = summary.findings
    assert (summary.status, summary.last.predictor, summary.last.call) == ("out_of_memory", "det", 9)
    assert "`image` was 1 x 3 x 1500 x 2000, about 50 times its usual size" in finding.message
    assert "`predict`" in finding.message and "weights" not in finding.advice
    on_device(photo_among_thumbnails, finding.remedies[0].settings["input_side"], catches=False)
    assert summarize(tmp_path / "trace").status == "finished"


def test_the_limit_for_an_unusual_input_lowers_the_peak(on_device, tmp_path):
    on_device(photo_among_thumbnails, 900, catches=False)
    before = summarize(tmp_path / "trace")
    [finding] = findings(tmp_path, "unusual_input")
    on_device(photo_among_thumbnails, finding.remedies[0].settings["input_side"], catches=False)
    after = summarize(tmp_path / "trace")
    assert after.peak.tensor_bytes < before.peak.tensor_bytes / 5 and not after.findings


def test_an_oom_that_a_service_catches_is_explained_all_the_same(on_device, tmp_path):
    on_device(photo_among_thumbnails, 9999, catches=True)
    summary = summarize(tmp_path / "trace")
    assert (summary.status, summary.predictors[0].calls, summary.predictors[0].failed_calls) == ("finished", 10, 1)
    [finding] = findings(tmp_path, "out_of_memory")
    assert finding.evidence["times_usual"] == 50 and "caught" in finding.message


def catch_an_oom_in_training():
    model, counter = Scaler(), current_device().allocated()
    optimizer = loops.adam(model)
    device.set_device_capacity(40 * MIB)
    with Tracer("trace"):
        loops.update(optimizer, model(paddle.ones([1, 3, 8, 8])).mean())
        before = counter.current()
        model.register_forward_post_hook(lambda layer, inputs, output: output * paddle.ones([100, 1, 400, 400]))
        with contextlib.suppress(MemoryError):
            model(paddle.ones([1, 3, 400, 400]))
    gc.collect()
    return counter.current() - before


def test_the_post_mortem_keeps_nothing_of_a_pass_whose_oom_was_caught(on_device):
    assert on_device(catch_an_oom_in_training) < MIB


def input_that_does_not_fit():
    predictor = load(export(Scaler()))
    device.set_device_capacity(20 * MIB)
    with Tracer("trace"):
        for size in [(100, 100)] * 8 + [(2000, 2000)]:
            predict(predictor, image(*size))


def test_an_input_that_does_not_even_fit_is_charged_to_its_predictor(on_device, tmp_path):
    with pytest.raises(MemoryError):
        on_device(input_that_does_not_fit)
    [finding] = findings(tmp_path, "out_of_memory")
    assert (finding.evidence["call"], finding.evidence["times_usual"]) == (9, 400)


def killed_in_a_large_call():
    predictor = load(export(Segmenter()))
    with Tracer("trace"):
        for _ in range(10):
            predict(predictor, image(20, 30))
        predictor.register_output_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        predict(predictor, image(200, 300))


def test_a_kill_names_the_call_that_was_running(start_child, tmp_path):
    start_child(killed_in_a_large_call).wait()
    summary = summarize(tmp_path / "trace")
    assert (summary.status, summary.last.call, summary.predictors[0].calls) == ("killed", 11, 10)
    assert "call 11 of det, with an input of 1 x 3 x 200 x 300, about 100 times" in summary.findings[0].message


def read_while_serving():
    predictor = load(export(Segmenter()))
    with Tracer("trace"):
        for _ in range(200):
            predict(predictor, image(8, 8))
        for _ in range(200):
            summary = summarize("trace")
            if summary.calls == 200:
                break
            time.sleep(0.05)
    return summary.status, summary.calls


def test_the_trace_can_be_read_while_the_service_runs(isolated):
    assert isolated(read_while_serving) == ("running", 200)


def loader_for_each_request():
    journal.FULL_TRACE = 10_000
    model, rows = paddle.nn.Linear(4, 4), paddle.io.TensorDataset([paddle.ones([2, 4])])
    sizes = []
    with Tracer("trace") as tracer, paddle.no_grad():
        for _ in range(3):
            for _ in range(80):
                for [batch] in paddle.io.DataLoader(rows, use_buffer_reader=False):
                    model(batch)
            time.sleep(1.1)
            sizes.append(next(tracer.trace_dir.glob("*.jsonl")).stat().st_size)
    return sizes


def test_a_full_trace_stops_growing_and_still_counts_every_call(isolated, tmp_path):
    _, first, last = isolated(loader_for_each_request)
    summary = summarize(tmp_path / "trace")
    assert first == last and (summary.status, summary.calls) == ("finished", 480)


def training_with_a_teacher():
    teacher = load(export(Segmenter(4), "teacher"))
    with Tracer("trace"):
        model = Segmenter(4)
        model(paddle.ones([1, 3, 8, 8]))
        predict(teacher, image(8, 8))
        optimizer = loops.adam(model)
        for _ in range(5):
            target = paddle.to_tensor(predict(teacher, image(8, 8)))
            loops.update(optimizer, (model(paddle.ones([1, 3, 8, 8])) - target).mean())


def test_training_keeps_its_steps_and_lists_only_the_predictor(isolated, tmp_path):
    isolated(training_with_a_teacher)
    summary = summarize(tmp_path / "trace")
    assert (summary.steps.count, summary.is_of_calls, summary.settings.model.name) == (5, False, "Segmenter")
    assert [(predictor.name, predictor.calls) for predictor in summary.predictors] == [("teacher", 6)]
    assert len(list((tmp_path / "trace").iterdir())) == 1


def predict_and_then_train():
    with Tracer("trace"):
        model = Segmenter(4)
        with paddle.no_grad():
            for _ in range(201):
                model(paddle.ones([1, 3, 8, 8]))
        loops.update(loops.adam(model), model(paddle.ones([1, 3, 8, 8])).mean())


def test_training_after_many_predictions_has_its_whole_first_step(isolated, tmp_path):
    isolated(predict_and_then_train)
    summary = summarize(tmp_path / "trace")
    assert (summary.steps.count, summary.predictors) == (1, []) and summary.time.forward > 0
