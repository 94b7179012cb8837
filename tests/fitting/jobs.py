"""Jobs that are put together from awkward parts, each of which switches on at some step, and counts its calls."""

import numpy as np

from paddle_trainer.fitting import cap


def always_nearly_full():
    """No headroom is ever enough. So whatever can be offloaded is, and whatever can be split is split to one row."""
    cap._TEMPORARIES = 1 << 40


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not np.array_equal(found[name], expected[name])] == []
