"""Which field counts as unusual, on made-up series of shapes."""

import math
import random

import pytest

from paddle_trainer.analysis.usual_shapes import MOST_FIELDS, UsualShapes, times_the_usual


def verdicts(series):
    usual = UsualShapes()
    for shapes in series:
        yield usual.unusual(shapes)
        usual.add(shapes)


def scales(sides, every=1):
    def series(generator):
        for _ in range(300 // every):
            side = generator.choice(sides)
            yield from [{"image": (8, 3, side, side)}] * every

    return series


ORDINARY = {
    "PP-YOLOE": scales(range(320, 769, 32)),
    "YOLOX": scales(range(480, 801, 32), every=10),
    "half to double": scales([256, 384, 512, 640, 768, 896, 1024]),
    "progressive": lambda _: ({"image": (8, 3, 128 + step, 128 + step)} for step in range(300)),
    "boxes": lambda generator: ({"gt_bbox": (8, max(generator.choices(range(40), k=8)), 4)} for _ in range(300)),
    "text lines": lambda generator: ({"x": (6, 3, 48, generator.randint(320, 1400))} for _ in range(300)),
    "a small last batch": lambda _: ({"x": (1 if step % 10 == 9 else 64, 16)} for step in range(300)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_variation_is_not_unusual(name):
    runs = [list(verdicts(ORDINARY[name](random.Random(seed)))) for seed in range(10)]
    assert all(len(run) == 300 for run in runs)
    assert [field for run in runs for field in run if field] == []


def test_the_largest_of_the_fields_that_grew_alike_is_named():
    def batch(boxes):
        return {"gt_class": (4, boxes, 1), "image": (4, 3, 640, 640), "gt_bbox": (4, boxes, 4)}

    *before, field = verdicts(map(batch, [9, 11, 11, 0, 11, 16, 900]))
    assert not any(before)
    assert (field.name, field.usual, field.ordinary) == ("gt_bbox", (4, 11, 4), (4, 16, 4))
    assert times_the_usual(field) == 900 / 11


@pytest.mark.parametrize("calls", [1, 8, 1000])
def test_the_verdict_needs_neither_every_call_nor_the_absence_of_its_own(calls):
    usual, huge = UsualShapes(), {"x": (1, 3, 1500, 2000)}
    for _ in range(calls):
        usual.add({"x": (1, 3, 200, 300)})
    before = usual.unusual(huge)
    assert times_the_usual(before) == 50 and usual.is_outdone_by(huge)
    usual.add(huge)
    assert usual.unusual(huge) == before and not usual.is_outdone_by(huge)


def test_a_size_that_has_become_common_is_not_unusual():
    series = [{"x": (5000 if step % 4 == 3 else 50,)} for step in range(100)]
    assert not any(list(verdicts(series))[20:])


def test_memory_is_bounded_whatever_the_shapes_and_names():
    usual = UsualShapes()
    for call in range(1, 20_000):
        usual.add({"x": (call, 3), f"field_{call}": (1,)})
    fields = vars(usual)["_fields"]
    assert len(fields) == MOST_FIELDS
    assert len(vars(fields["x"])["_counts"]) < 16 * math.log2(60_000)
