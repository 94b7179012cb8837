"""The names and shapes of a batch's fields, whatever its form."""

import numpy as np
import paddle

from paddle_trainer.capture.fields import fields_of_batch, fields_of_call


class Detector(paddle.nn.Layer):
    def forward(self, photos, wanted=None, *more):
        return photos


def zeros(*shape):
    return np.zeros(shape, "uint8")


def test_keys_positions_and_lists_of_samples():
    batch = {
        "image": zeros(2, 3, 8, 8),
        "gt_bbox": [zeros(5, 4), zeros(900, 4)],
        "targets": [{"boxes": zeros(7, 4), "id": 3}, {"boxes": zeros(2, 4), "id": 4}],
        "meta": {"scale_factor": zeros(2, 2), "paths": ["a", "b"]},
        "pair": (zeros(2, 6), zeros(2, 9)),
        "gt_poly": [[zeros(8), zeros(20)], [zeros(6)]],
        "tokens": [[1] * 1000] * 2,
        "empty": [],
    }
    assert fields_of_batch(batch) == {
        "image": (2, 3, 8, 8),
        "gt_bbox": (2, 900, 4),
        "targets.boxes": (2, 7, 4),
        "meta.scale_factor": (2, 2),
        "pair[0]": (2, 6),
        "pair[1]": (2, 9),
        "gt_poly": (2, 2, 20),
    }
    assert fields_of_batch([zeros(2, 3), zeros(2)]) == {"batch[0]": (2, 3), "batch[1]": (2,)}
    assert fields_of_batch([zeros(3, 4)] * 100) == {"batch": (100, 3, 4)}


def test_a_key_that_may_be_data_becomes_its_position():
    batch = {"image": zeros(1), "alice_smith": zeros(2), 4711: zeros(3), "meta": {"病历": zeros(4)}}
    assert list(fields_of_batch(batch)) == ["image", "<2>", "<3>", "meta.<1>"]
    assert list(fields_of_call(Detector(), (), {"wanted": zeros(1), "alice_smith": zeros(2)}, None)) == [
        "wanted",
        "<2>",
    ]


def test_a_batch_that_holds_itself_ends():
    batch = {"image": zeros(1), "items": []}
    batch["items"] += [batch] * 300
    assert fields_of_batch(batch)["image"] == (1,)


def test_a_field_with_only_a_position_is_named_as_the_parameter_that_takes_it():
    image, label, resized = zeros(2, 3, 8, 8), zeros(2), zeros(2, 3, 16, 16)
    model = Detector()
    assert fields_of_call(model, (image,), {}, [image, label]) == {"photos": image.shape, "batch[1]": (2,)}
    assert fields_of_call(model, (image,), {}, {"image": image}) == {"image": image.shape}
    assert fields_of_call(model, (resized,), {}, {"image": image}) == {"image": image.shape, "photos": resized.shape}
    assert fields_of_call(model, ({"image": image},), {}, None) == {"image": image.shape}
    assert list(fields_of_call(model, (image, label, resized), {}, None)) == ["photos", "wanted", "args[2]"]
