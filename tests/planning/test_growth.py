import math

import pytest

SIZES = {
    "constant": lambda rows, length: 4096,
    "tokens": lambda rows, length: 256 * rows * length,
    "scores": lambda rows, length: 16 * rows * length**2,
    "causal mask": lambda rows, length: 8 * length**2,
    "shifted labels": lambda rows, length: 4000 * rows * (length - 1),
    "prefix": lambda rows, length: 16 * rows * (length + 10) ** 2,
    "pairs of rows": lambda rows, length: 4096 * rows**2,
}


def extrapolate(alignment, sizes):
    import numpy as np

    from paddle_trainer.planning.forecast import Shape
    from paddle_trainer.planning.growth import Growth
    from paddle_trainer.planning.probes import sequence_shapes

    shapes = sequence_shapes(2048)[:-1]
    seen = [[math.ceil(SIZES[name](*shape) / alignment) * alignment for name in sizes] for shape in shapes]
    return Growth(shapes, np.array(seen, float), alignment).at(Shape(16, 2048)).tolist()


def test_sizes_are_extrapolated_exactly(isolated):
    assert isolated(extrapolate, 1, list(SIZES)) == [size(16, 2048) for size in SIZES.values()]


def test_an_allocators_rounding_is_not_taken_for_growth(isolated):
    names = ["constant", "tokens", "scores", "shifted labels"]
    assert isolated(extrapolate, 512, names) == pytest.approx([SIZES[name](16, 2048) for name in names], rel=0.002)
