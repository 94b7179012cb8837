"""Advice in a toolkit's keys, sized to finish the run. benchmarks/toolkits/advice.py follows it in the real ones."""

import contextlib

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.capture.parameters import model_name
from paddle_trainer.compat.toolkits import running_toolkits
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding
from tests.session import vision_jobs
from tests.session.vision_jobs import inside, install, train
from tests.support import device

BATCH_KEYS = {
    "ppocr": ("-o Train.loader.batch_size_per_card={}", "Train.loader.batch_size_per_card"),
    "ppdet": ("-o TrainReader.batch_size={}", "TrainReader.batch_size"),
    "paddleseg": ("--batch_size {}", "--batch_size"),
    "ppcls": ("-o DataLoader.Train.sampler.batch_size={}", "DataLoader.Train.sampler.batch_size"),
}
SIZE_KEYS = {
    None: "size",
    "ppocr": "Eval.dataset.transforms.DetResizeForTest.image_shape",
    "ppdet": "EvalReader.sample_transforms.Resize.target_size",
    "paddleseg": "test_config.crop_size",
    "ppcls": "DataLoader.Eval.dataset.transform_ops.CropImage.size",
}


def remedies_of(summary):
    assert summary.status == "out_of_memory"
    return finding(summary, "out_of_memory").remedies


@pytest.mark.parametrize(("toolkit", "mebibytes"), list(zip(BATCH_KEYS, (26, 40, 54, 70), strict=True)))
def test_the_first_advice_is_the_toolkits_own_key_and_finishes_the_run(on_device, toolkit, mebibytes):
    capacity = mebibytes * MIB
    first, budget, *_ = remedies_of(on_device(train, toolkit, capacity, batch=48))
    words, key = BATCH_KEYS[toolkit]
    [batch] = first.settings.values()
    assert first.settings == {key: batch} and first.text.startswith(words.format(batch) + " ")
    assert budget.settings == {"memory_budget": "90%"} and "optimizer" not in first.text
    assert on_device(train, toolkit, capacity, batch).status == "finished"
    assert on_device(train, toolkit, capacity, 4 * batch).status == "out_of_memory"


@pytest.mark.parametrize(
    "job",
    [{"sides": (64, 96, 128)}, {"sides": (32, 128, 64)}, {"classes": 40}, {"depth": 1}],
    ids=["larger images to come", "after a step that fitted", "many classes", "few layers"],
)
def test_the_advised_batch_leaves_room_for_what_the_failed_pass_never_reached(on_device, job):
    first, *_ = remedies_of(on_device(train, "paddleseg", 32 * MIB, batch=64, **job))
    assert on_device(train, "paddleseg", 32 * MIB, first.settings["--batch_size"], **job).status == "finished"


def test_with_a_sampler_its_own_key_is_advised_for_its_largest_scale(on_device):
    job = {"batch": 64, "sides": (64, 128, 96)}
    first, *_ = remedies_of(on_device(train, "ppocr", 40 * MIB, first_bs=64, **job))
    batch = first.settings["Train.sampler.first_bs"]
    assert first.text.startswith(f"-o Train.sampler.first_bs={batch} Train.loader.batch_size_per_card={batch} ")
    assert on_device(train, "ppocr", 40 * MIB, first_bs=batch, **job).status == "finished"


def test_it_says_when_even_one_sample_may_not_fit(on_device):
    job = {"sides": (256,) * 2}
    first, *_ = remedies_of(on_device(train, "ppdet", 20 * MIB, batch=2, **job))
    assert first.settings == {"TrainReader.batch_size": 1, "memory_budget": "90%"} and "may not fit" in first.text
    first, *_ = remedies_of(on_device(train, "ppdet", 20 * MIB, batch=1, **job))
    assert first.id == "memory_budget"


def test_a_bare_loop_gets_a_batch_that_fits_too(on_device):
    budget, smaller, *_ = remedies_of(on_device(train, None, 30 * MIB, batch=48))
    assert budget.id == "memory_budget" and smaller.settings["batch_size"] > 1
    assert on_device(train, None, 30 * MIB, smaller.settings["batch_size"]).status == "finished"


def test_under_paddlex_the_key_is_paddlexs(on_device, monkeypatch):
    monkeypatch.setenv("PADDLE_PDX_PADDLEDETECTION_PATH", "/private/folder")
    summary = on_device(train, "ppdet", 20 * MIB, batch=48)
    assert remedies_of(summary)[0].text.startswith("-o Train.batch_size=")
    assert "private" not in repr(summary)


@pytest.mark.parametrize("toolkit", SIZE_KEYS)
def test_evaluation_on_whole_images_after_small_crops_is_given_a_size(on_device, toolkit):
    job = {"capacity": 60 * MIB, "batch": 2, "sides": (128,) * 3}
    first, *_ = remedies_of(on_device(train, toolkit, eval_size=(1024, 2048), **job))
    height, width = first.settings[SIZE_KEYS[toolkit]]
    if toolkit in ("paddleseg", "ppcls"):
        height, width = width, height
    assert 128 <= height < width and height % 32 == width % 32 == 0
    assert on_device(train, toolkit, eval_size=(height, width), **job).status == "finished"


def test_evaluation_keeps_its_size_if_fewer_samples_will_do(on_device):
    job = {"capacity": 30 * MIB, "batch": 2, "eval_size": (64, 64)}
    first, *_ = remedies_of(on_device(train, "ppocr", eval_batch=256, **job))
    batch = first.settings["Eval.loader.batch_size_per_card"]
    assert batch > 8 and on_device(train, "ppocr", eval_batch=batch, **job).status == "finished"


def build_and_look_at_a_photo(width, photo):
    from paddle_trainer import Tracer

    device.set_device_capacity(24 * MIB)
    with contextlib.suppress(MemoryError), Tracer():
        model = paddle.nn.Sequential(*(paddle.nn.Linear(width, width) for _ in range(3)))
        model(paddle.ones([*photo, width]))
    return summarize("trace")


@pytest.mark.parametrize(
    ("width", "photo", "is_the_weights"), [(32, (1500, 2000), False), (1536, (1,), True), (4096, (1,), True)]
)
def test_the_weights_are_blamed_only_when_it_is_the_weights(on_device, width, photo, is_the_weights):
    [remedy] = remedies_of(on_device(build_and_look_at_a_photo, width, photo))
    assert remedy.id == ("smaller_model" if is_the_weights else "not_the_weights")


def recognise(imported, main="/home/job.py", loop=None):
    install("__main__", __file__=main)
    for name, version in imported.items():
        install(name, __version__=version)
    return inside(loop, running_toolkits)


@pytest.mark.parametrize(
    ("program", "found"),
    [
        (({"paddleseg": "2.8.0"}, "/home/tools/train.py"), {}),  # it only borrows a model
        (({"ppocr": None, "ppdet": None}, "/home/job.py", "ppdet"), {"ppdet": "unknown"}),
        (({"ppocr": None}, "/kit/tools/infer/predict_det.py"), {"ppocr": "unknown"}),
        (({"picodet_postprocess": None}, "/kit/deploy/python/infer.py"), {"ppdet": "unknown"}),
        (({"paddleseg": "2.8.0"}, "/kit/deploy/python/infer.py"), {"paddleseg": "2.8.0"}),
        (({"paddleocr": "3.7.0", "paddlex": "my secret build"},), {"paddleocr": "3.7.0", "paddlex": "unknown"}),
        (({}, "/kit/deploy/python/infer.py"), {}),
    ],
)
def test_a_toolkit_is_recognised_by_what_runs(isolated, program, found):
    assert isolated(recognise, *program) == found


def assembled(name, module, **parts):
    model = type(name, (paddle.nn.Layer,), {"__module__": module})()
    for attribute, part in parts.items():
        setattr(model, attribute, assembled(part, module) if isinstance(part, str) else part)
    return model


def name_models():
    detectors = [
        assembled("BaseModel", "ppocr.modeling", backbone=backbone, head="DBHead")
        for backbone in ("MobileNetV3", "ResNet")
    ]
    others = [
        assembled("DistillationModel", "ppcls.arch", student=detectors[0], teacher=detectors[1]),
        assembled("YOLOv3", "ppdet.modeling", backbone="CSPResNet", yolo_head="PPYOLOEHead"),
        assembled("BaseModel", "mine"),
        vision_jobs.Segmenter(),
    ]
    names = list(map(model_name, [detectors[0], *others]))
    install("tools.program")
    for algorithm in ("DB++", "my secret plan"):
        install("__main__", config={"Architecture": {"algorithm": algorithm}})
        names.append(model_name(detectors[1]))
    return names


def test_a_model_is_named_by_its_architecture(isolated):
    assert isolated(name_models) == [
        *("DB (MobileNetV3)", "DistillationModel (MobileNetV3, ResNet)", "PPYOLOE", "BaseModel", "Segmenter"),
        *("DB++ (ResNet)", "DB (ResNet)"),
    ]
