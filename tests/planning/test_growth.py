"""The formulas of sizes: found from batches of several shapes or from two small models, and replayed."""

import math

import pytest

from paddle_trainer.planning.estimate.widths import RatioSolver
from paddle_trainer.planning.forecast import PassForecast, Shape, SizedChange
from paddle_trainer.planning.formula import Formula
from paddle_trainer.planning.growth import fit_formula
from paddle_trainer.planning.probes import sequence_shapes

SIZES = {
    "constant": lambda rows, length: 4096,
    "tokens": lambda rows, length: 256 * rows * length,
    "scores": lambda rows, length: 16 * rows * length**2,
    "causal mask": lambda rows, length: 8 * length**2,
    "shifted labels": lambda rows, length: 4000 * rows * (length - 1),
    "prefix": lambda rows, length: 16 * rows * (length + 10) ** 2,
    "pairs of rows": lambda rows, length: 4096 * rows**2,
}


def extrapolate(name, alignment):
    shapes = sequence_shapes(2048)[:-1]
    seen = {shape: math.ceil(SIZES[name](*shape) / alignment) * alignment for shape in shapes}
    return fit_formula(seen, alignment).at(Shape(16, 2048).dimensions)


@pytest.mark.parametrize("name", SIZES)
def test_sizes_are_extrapolated_exactly(name):
    assert extrapolate(name, 1) == SIZES[name](16, 2048)


@pytest.mark.parametrize("name", ["constant", "tokens", "scores", "shifted labels"])
def test_an_allocators_rounding_is_not_taken_for_growth(name):
    assert extrapolate(name, 512) == pytest.approx(SIZES[name](16, 2048), rel=0.002)


@pytest.mark.parametrize(
    "size",
    [
        lambda rows, length, groups: 4 * rows * groups * length**2,
        lambda rows, length, groups: 8 * rows * (length - 1),
        lambda rows, length, groups: 2 * length * (groups + 2),
        lambda rows, length, groups: 4 * rows * length + 4,
    ],
)
def test_two_small_models_tell_a_size_at_any_widths(size):
    first, second = {"rows": 2, "length": 32, "groups": 11}, {"rows": 7, "length": 47, "groups": 2}
    true = {"rows": 64, "length": 32768, "groups": 8}
    assert RatioSolver(first, second).solve(size(**first), size(**second)).at(true) == size(**true)


def test_a_replay_peaks_where_the_larger_batch_does_and_caps_a_lever():
    weight, logits = Formula.of(1000), Formula.of(10, "chunk")
    changes = [SizedChange("weight", 1, weight), SizedChange("weight", -1, weight), SizedChange("logits", 1, logits)]
    one_pass = PassForecast(changes, 3, alignment=8, limits={"chunk": Formula.of(1, "rows", "length")})
    assert one_pass.under({"chunk": 500}).timeline(Shape(2, 8)).peak == 1000
    assert one_pass.under({"chunk": 500}).timeline(Shape(3, 101)).peak == 3032
    assert one_pass.under({"chunk": 500}).timeline(Shape(8, 101)).peak == 5000
