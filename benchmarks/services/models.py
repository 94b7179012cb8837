"""The services' models, and the few lines with which a user exports, loads and calls one."""

from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import inference, nn
from paddle.static import InputSpec

WORDS, FEATURES = 5000, 256


def classifier() -> nn.Layer:
    return nn.Sequential(
        *(nn.Conv2D(3, 8, 3, stride=2), nn.ReLU(), nn.Conv2D(8, 16, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 10), nn.Softmax()),
    )


def matting() -> nn.Layer:
    return nn.Sequential(nn.Conv2D(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2D(4, 1, 1), nn.Sigmoid())


def line_reader() -> nn.Layer:
    layers = []
    for inputs, outputs in ((3, 8), (8, 16), (16, 16), (16, 32)):
        layers += [nn.Conv2D(inputs, outputs, 3, stride=(2, 1), padding=1), nn.BatchNorm2D(outputs), nn.Hardswish()]
    return nn.Sequential(*layers, nn.Conv2D(32, 40, (2, 1)))


def text_encoder() -> nn.Layer:
    return nn.Sequential(nn.Embedding(WORDS, 64), nn.Linear(64, FEATURES), nn.Tanh())


def ranker(width: int = 512) -> nn.Layer:
    return nn.Sequential(nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, 1))


def export_all() -> None:
    pictures, rows = InputSpec([None, 3, None, None]), InputSpec([None, FEATURES])
    for name, model, inputs in (
        ("classifier", classifier(), pictures),
        ("matting", matting(), pictures),
        ("line_reader", line_reader(), pictures),
        ("text_encoder", text_encoder(), InputSpec([None, None], "int64")),
        ("ranker", ranker(), rows),
        ("large_ranker", ranker(49152), rows),
    ):
        model.eval()
        paddle.jit.save(model, str(Path(name, "inference")), input_spec=[inputs])


def load(name: str, *, onednn: bool = False) -> Any:
    config = inference.Config(f"{name}/inference.json", f"{name}/inference.pdiparams")
    config.disable_glog_info()
    if paddle.get_device() != "cpu":
        config.enable_custom_device(paddle.get_device().partition(":")[0], 0)
    elif onednn:
        config.enable_mkldnn()
    else:
        config.disable_mkldnn()
    return inference.create_predictor(config)


def predict(predictor: Any, array: np.ndarray) -> np.ndarray:
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(array)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def picture(height: int, width: int) -> np.ndarray:
    return np.full((1, 3, height, width), 0.5, "float32")


def sentence(length: int) -> np.ndarray:
    return np.arange(length, dtype="int64")[None] % WORDS


def candidates(count: int) -> np.ndarray:
    return np.full((count, FEATURES), 0.1, "float32")
