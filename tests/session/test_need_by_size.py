"""What a predictor's calls need, against the size of their inputs."""

import random

from paddle_trainer import Tracer
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.session.calls.predictors import NeedBySize
from paddle_trainer.trace.records import ModelCall
from tests.session.predicting import Segmenter, export, image, load, predict
from tests.support import stack


def sized(lengths):
    needs = NeedBySize()
    for number, length in enumerate(lengths, 1):
        needs.add(ModelCall(number=number, shapes=((2,), (2, length))), need=10 * length)
    return needs.calls()


def test_few_sizes_each_keep_their_first_neediest_call():
    kept = [(call.elements, call.shape, call.number, call.bytes) for call in sized([128, 100, 128, 110])]
    assert kept == [(202, (2, 100), 2, 1000), (222, (2, 110), 4, 1100), (258, (2, 128), 1, 1280)]


def test_any_number_of_sizes_leaves_few_real_calls_over_their_whole_range():
    noise = random.Random(0)
    lengths = [round(2 ** noise.uniform(1, 24)) for _ in range(20_000)]
    calls = sized(lengths)
    assert 16 <= len(calls) <= 32 and calls[0].shape[1] < 8 and calls[-1].shape[1] == max(lengths)
    assert all(call.bytes == 10 * lengths[call.number - 1] == 10 * call.shape[1] for call in calls)


def serve_three_sizes():
    predictor = load(export(Segmenter()))
    with Tracer("trace"):
        for height in (100, 400, 25, 100, 25):
            predict(predictor, image(height, 100))


@stack.needs_peak_reset
def test_a_predictors_need_rises_with_its_input_and_is_never_above_the_runs_peak(isolated, tmp_path):
    isolated(serve_three_sizes)
    summary = summarize(tmp_path / "trace")
    (predictor,) = summary.predictors
    small, middle, large = predictor.by_input_size
    assert [call.shape[2] for call in (small, middle, large)] == [25, 100, 400]
    assert small.bytes < middle.bytes < large.bytes == predictor.peak_bytes <= summary.peak.tensor_bytes
    assert (large.call, large.elements) == (2, 3 * 400 * 100)
