"""The input that is to blame for a peak or an OOM, and the layers and lines of that very pass."""

import contextlib
import inspect
import json
import os
import random
import signal

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from paddle_trainer.trace.records import Inputs, PeakPass, Step
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding
from tests.session import loops
from tests.support import device, models, stack
from tests.support.training import make_trainer, records

pytestmark = stack.needs_peak_reset

ANCHORS = 2048


def traced(work, *args, capacity=None, **kwargs):
    from paddle_trainer import Tracer

    if capacity:
        device.set_device_capacity(capacity)
    with contextlib.suppress(MemoryError), Tracer():
        work(*args, **kwargs)
    return summarize("trace")


class Assigner(nn.Layer):
    def forward(self, boxes, gt_bbox):
        corners = gt_bbox.unsqueeze(2).tile([1, 1, ANCHORS, 1])
        return (corners - boxes.unsqueeze(1)).square().mean()


class Detector(nn.Layer):
    """It compares each anchor with each true box, as PP-YOLOE's assigner does."""

    def __init__(self):
        super().__init__()
        self.head, self.assigner = nn.Linear(3 * 8 * 8, 4 * ANCHORS), Assigner()

    def forward(self, image, gt_bbox, **_):
        return self.assigner(self.head(image.flatten(1)).reshape([-1, ANCHORS, 4]), gt_bbox)


def photos(crowded_step=21, most_boxes=None, boxes=900, field="gt_bbox"):
    """Four for each of 24 steps."""
    rows = [{"image": np.ones((3, 8, 8), "float32"), "gt_bbox": np.ones((11, 4), "float32")} for _ in range(96)]
    for row in rows:
        row["gt_class"] = np.ones((11, 1), "float32")
    for row in rows[4 * crowded_step - 4 : 4 * crowded_step]:
        row[field] = np.ones((boxes, row[field].shape[1]), "float32")[:most_boxes]
    return models.Rows(rows)


def detect(**options):
    model = Detector()
    optimizer = loops.adam(model)
    for batch in paddle.io.DataLoader(photos(**options), batch_size=4, collate_fn=models.collate):
        loops.update(optimizer, model(**batch))


def detect_in_a_loop(**options):
    return traced(detect, capacity=160 * MIB, **options)


def detect_in_a_trainer(**options):
    device.set_device_capacity(160 * MIB)
    trainer = make_trainer("out", Detector(), photos(**options), max_steps=24, remove_unused_columns=False)
    trainer._get_train_sampler = lambda: paddle.io.BatchSampler(trainer.train_dataset, batch_size=4)
    with contextlib.suppress(MemoryError):
        trainer.train()
    return summarize("out")


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


@pytest.mark.parametrize("job", [detect_in_a_loop, detect_in_a_trainer])
def test_case_60_a_crowd_of_boxes_is_blamed_and_the_first_advice_finishes_the_run(on_device, job):
    summary = on_device(job)
    found = finding(summary, "out_of_memory")
    assert "`gt_bbox` was 4 x 900 x 4, about 80 times its usual size of 4 x 11 x 4" in found.message
    assert (found.evidence["input"], found.evidence["times_usual"]) == ("gt_bbox", 81.8)

    assert (summary.layer_stage, summary.layer_step, summary.layers_cut_short) == ("train", 21, True)
    corners = 4 * 900 * ANCHORS * 4 * 4
    assigner = next(layer for layer in summary.layers if layer.name == "assigner")
    assert assigner.own_activation_bytes == pytest.approx(corners, rel=0.01) == summary.lines[0].bytes
    assert summary.lines[0].line == line_of(Assigner.forward, "tile")

    assert found.remedies[0].id == "limit_input" and "`gt_bbox` to 4 x 11 x 4" in found.remedies[0].text
    after = on_device(job, most_boxes=found.evidence["ordinary_shape"][1])
    assert (after.status, after.steps.count) == ("finished", 24)


@pytest.mark.parametrize("step", [2, 21])
def test_a_peak_is_traced_to_its_field_even_if_that_came_before_the_usual_ones(isolated, step):
    summary = isolated(traced, detect, crowded_step=step, boxes=110)
    found = finding(summary, "dominant_part")
    assert "`gt_bbox` was 4 x 110 x 4, about 10 times" in found.message and found.remedies[0].id == "limit_input"
    assert summary.peak.step == summary.layer_step == step and not summary.layers_cut_short


def test_a_large_field_that_takes_no_memory_is_not_blamed(isolated):
    summary = isolated(traced, detect, field="gt_class")
    assert "input" not in finding(summary, "dominant_part").evidence


class Segmenter(nn.Layer):
    """A pixel's 3 floats become 16, and then 64."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide, self.head = nn.Linear(3, 16), nn.Linear(16, 64, bias_attr=False), nn.Linear(64, 2)
        self.activation = nn.Tanh()

    def forward(self, image):
        features = self.stem(image)
        wide = self.wide(features)
        return self.head(self.activation(wide))


def image(height, width):
    return paddle.ones([1, height, width, 3])


def predict(sizes, longest=None):
    model = Segmenter()
    model.eval()
    with paddle.no_grad():
        for height, width in sizes:
            model(image(*(longest or (height, width))))


def test_a_tiny_model_that_fails_on_a_huge_photo_is_told_about_the_photo(on_device, tmp_path, capsys):
    sizes = [(200, 300)] * 8 + [(1500, 2000)]
    summary = on_device(traced, predict, sizes, capacity=128 * MIB)
    found = finding(summary, "out_of_memory")
    assert "`image` was 1 x 1500 x 2000 x 3, about 50 times its usual size of 1 x 200 x 300 x 3" in found.message
    assert found.remedies[0].id == "limit_input" and "weights" not in found.advice
    assert (summary.layer_stage, summary.layer_batch_shape) == ("test", (1, 1500, 2000, 3))

    capsys.readouterr()
    assert main(["summary", str(tmp_path / "trace"), "--json"]) == 0
    evidence = json.loads(capsys.readouterr().out)["findings"][0]["evidence"]
    assert (evidence["input_shape"], evidence["usual_shape"]) == ([1, 1500, 2000, 3], [1, 200, 300, 3])
    after = on_device(traced, predict, sizes, evidence["ordinary_shape"][1:3], capacity=128 * MIB)
    assert after.status == "finished"


def predict_with_two_models():
    detector, recogniser = Segmenter(), Segmenter()
    with paddle.no_grad():
        for _ in range(3):
            for _ in range(30):
                recogniser(image(8, 16))
            detector(image(128, 128))


def test_each_model_has_usual_inputs_of_its_own(isolated, tmp_path):
    summary = isolated(traced, predict_with_two_models)
    assert records(tmp_path / "trace", Inputs) == [] and summary.layer_batch_shape == (1, 128, 128, 3)


def be_killed_by_a_photo():
    def kill_if_huge(layer, inputs):
        if inputs[0].shape[1] > 100:
            os.kill(os.getpid(), signal.SIGKILL)

    model = Segmenter()
    model.wide.register_forward_pre_hook(kill_if_huge)
    for side in [20] * 8 + [200]:
        model(image(side, side))


def test_the_input_of_a_pass_that_was_killed_is_named(start_child, tmp_path):
    start_child(traced, be_killed_by_a_photo).wait()
    assert "about 100 times its usual size" in finding(summarize(tmp_path / "trace"), "killed").message


def train_on(sides, evaluated=None):
    model = Segmenter()
    optimizer = loops.adam(model)
    for side in sides:
        loops.update(optimizer, model(image(side, side)).mean())
    if evaluated:
        model.eval()
        with paddle.no_grad():
            model(image(*evaluated))


def own_activations(summary):
    return {layer.name: layer.own_activation_bytes for layer in summary.layers}


def test_case_63_the_layers_and_lines_are_those_of_the_evaluation_that_ran_out(on_device, tmp_path, capsys):
    summary = on_device(traced, train_on, [128] * 3, (1024, 2048), capacity=400 * MIB)
    assert (summary.status, summary.layer_stage, summary.layer_step) == ("out_of_memory", "eval", 3)
    assert finding(summary, "out_of_memory").evidence["layer"] == "wide"
    # The bias is added to a second tensor of the same size.
    assert 1024 * 2048 * 16 * 4 <= own_activations(summary)["stem"] <= 2.01 * 1024 * 2048 * 16 * 4
    assert own_activations(summary)["head"] == 0
    assert [line.line for line in summary.lines] == [line_of(Segmenter.forward, "self.stem")]

    capsys.readouterr()
    main(["summary", str(tmp_path / "trace")])
    screen = " ".join(capsys.readouterr().out.split())
    assert "Largest layers, in evaluation after step 3, batch 1 x 1024 x 2048 x 3, up to the OOM" in screen


def test_the_layers_of_an_evaluation_hold_what_was_alive_at_its_peak(isolated):
    summary = isolated(traced, train_on, [16] * 3, (256, 256))
    floats = 256 * 256 * 4
    expected = {"": 0, "stem": 16 * floats, "wide": 64 * floats, "activation": 64 * floats}
    held = own_activations(summary)
    assert {name: held[name] for name in expected} == pytest.approx(expected, abs=0.01 * floats)
    in_pass = summary.breakdown.activations + summary.breakdown.temporaries
    assert sum(held.values()) == pytest.approx(in_pass, rel=0.01) == sum(line.bytes for line in summary.lines)
    assert (summary.peak.stage, summary.layer_stage) == ("eval", "eval")


def test_an_evaluation_below_the_peak_leaves_the_layers_of_training(isolated):
    summary = isolated(traced, train_on, [128] * 3, (16, 16))
    assert (summary.layer_stage, summary.layer_step, summary.layer_batch_shape) == ("train", 2, (1, 128, 128, 3))


SIDES = range(40, 97, 4)
SCHEDULES = {
    "random": random.Random(0).choices(SIDES, k=60),
    "rising, then random": [*SIDES, *random.Random(1).choices(SIDES, k=60)],
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_multi_scale_training_shows_its_largest_scale_with_few_measured_steps_and_no_alarm(
    isolated, tmp_path, schedule
):
    summary = isolated(traced, train_on, SCHEDULES[schedule])
    assert summary.layer_batch_shape == summary.peak.batch_shape == (1, 96, 96, 3)
    assert own_activations(summary)["activation"] == pytest.approx(96 * 96 * 64 * 4, rel=0.01)
    assert 0 < sum(step.measured for step in records(tmp_path / "trace", Step)) <= 8
    assert records(tmp_path / "trace", Inputs) == []


def test_on_a_device_the_first_pass_is_measured_in_case_it_fails_or_is_the_largest(on_device):
    failed = on_device(traced, train_on, [512], capacity=100 * MIB)
    assert (failed.layer_step, failed.layers_cut_short) == (1, True)
    assert own_activations(failed)["wide"] == pytest.approx(512 * 512 * 64 * 4, rel=0.01)
    assert on_device(traced, train_on, [128, 32, 32]).layer_step == 1
    assert on_device(traced, train_on, [32, 32, 32]).layer_step == 2


def test_calls_of_ever_new_sizes_do_not_grow_the_trace(isolated, tmp_path):
    isolated(traced, predict, [(1, width) for width in range(1, 1500)])
    kinds = [type(record) for record in records(tmp_path / "trace", PeakPass | Inputs)]
    assert 0 < kinds.count(PeakPass) <= 8 and Inputs not in kinds


def evaluate_a_long_text():
    rows = models.classification_rows(16, 8).rows + models.classification_rows(1, 200).rows
    trainer = make_trainer("out", models.bert(), models.Rows(rows[:16]), max_steps=2, per_device_eval_batch_size=1)
    trainer.train()
    trainer.evaluate(models.Rows(rows))
    return summarize("out")


def test_a_trainers_evaluation_has_its_own_layers_and_its_own_unusual_input(isolated):
    summary = isolated(evaluate_a_long_text)
    assert (summary.peak.stage, summary.layer_stage, summary.layer_batch_shape) == ("eval", "eval", (1, 200))
    assert "self_attn" in max(summary.layers, key=lambda layer: layer.own_activation_bytes).name
    assert finding(summary, "dominant_part").evidence["input"] == "input_ids"
