"""Small models, exported and served as their users would."""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.inference import Config, create_predictor

from paddle_trainer.analysis.summary import summarize
from tests.support import device, stack


class Segmenter(nn.Layer):
    """13 KiB of weights."""

    def __init__(self, channels=16):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2D(3, channels, 3, padding=1), nn.ReLU(), nn.Conv2D(channels, channels, 3, padding=1), nn.ReLU()
        )
        self.head = nn.Conv2D(channels, 1, 1)

    def forward(self, image):
        return self.head(self.body(image))


class Scaler(nn.Layer):
    """Needs sixteen channels as `Segmenter` does, and next to no time on the test device."""

    def __init__(self):
        super().__init__()
        self.scale = self.create_parameter([1, 16, 1, 1])

    def forward(self, image):
        return nn.functional.relu(image.sum(1, keepdim=True) * self.scale).sum(1, keepdim=True)


def export(model, name="det"):
    path = Path(name, "inference")
    paddle.jit.save(model, str(path), input_spec=[paddle.static.InputSpec([None, 3, None, None], name="image")])
    return path


def configure(path, *, onednn=False):
    config = Config(f"{path}.{'pdmodel' if stack.OLD_PADDLE else 'json'}", f"{path}.pdiparams")
    config.disable_glog_info()
    if paddle.get_device().startswith(device.NAME):
        config.enable_custom_device(device.NAME, 0)
    elif paddle.get_device() != "cpu":
        config.enable_use_gpu(0, 0)
    elif onednn:
        config.enable_mkldnn()
    else:
        config.disable_mkldnn()
    return config


def load(path, **options):
    return create_predictor(configure(path, **options))


def image(height, width, batch=1):
    return np.ones((batch, 3, height, width), "float32")


def predict(predictor, array):
    predictor.get_input_handle("image").copy_from_cpu(array)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def findings(folder, finding_id):
    return [finding for finding in summarize(folder / "trace").findings if finding.id == finding_id]


def causes(folder):
    return [finding.evidence.get("cause") for finding in findings(folder, "memory_growth")]
