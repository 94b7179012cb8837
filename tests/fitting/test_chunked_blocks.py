"""`block_chunk_size` gives the gradient of whole rows, and leaves the user's code as it runs without it."""

import contextlib
import zlib  # noqa: F401  Paddle 2.6 crashes unless zlib is loaded before it.
from functools import partial

import numpy as np
import paddle
import pytest

from paddle_trainer.compat.operators import LINEAR, MATMUL
from paddle_trainer.compat.patching import intercepted
from paddle_trainer.levers.chunked_blocks import parts
from paddle_trainer.levers.chunked_blocks.blocks import BlockChunking, BlockChunks
from tests.fitting import cases, test_families
from tests.fitting.test_families import LENGTH, ROWS
from tests.support import stack

slow = partial(pytest.param, marks=pytest.mark.slow)
INNER = 24  # the width of test_families' MLPs, which no other axis has
LISTED = [path for path in (*parts._ATTENTIONS, *parts._MLPS) if path.startswith(f"{stack.UPSTREAM}.transformers.")]
FAMILIES = sorted({path.split(".")[2] for path in LISTED})


def chunking(model, size, warnings=None):
    def warn(message):
        assert warnings is not None, message
        warnings.append(message)

    return BlockChunking(model, BlockChunks(size), warn).applied()


@contextlib.contextmanager
def noting_shapes(shapes):
    """Of the products that any code makes, and of what `where` makes, as for a mask."""

    def note(operator, *args, **kwargs):
        result = operator(*args, **kwargs)
        shapes.add(tuple(result.shape))
        return result

    with MATMUL.subscribed(note, always=True), LINEAR.subscribed(note, always=True):
        with intercepted(paddle, "where", note, always=True):
            yield


def outputs_and_gradient(model, batch, context, **options):
    """Every token has a cotangent, so those in the padding count too."""
    paddle.seed(1)
    shapes = set()
    with context, noting_shapes(shapes):
        inputs = {name: paddle.to_tensor(values) for name, values in batch.items()}
        outputs = test_families.tensors_in(model(**inputs, **options))
        random = np.random.default_rng(0)
        cotangents = [paddle.to_tensor(random.standard_normal(each.shape), each.dtype) for each in outputs]
        sum((output * each).sum() for output, each in zip(outputs, cotangents, strict=True)).backward()
    return cases.flat(outputs), test_families.take_gradient(model), shapes


def compare(make, batch, size=5 * ROWS, around=lambda model: contextlib.nullcontext(), **options):
    """Returns the larger distance from whole rows, and which of a whole row's large tensors were made all the same."""
    expected = outputs_and_gradient(test_families.ready(make, True), batch, contextlib.nullcontext(), **options)
    model = test_families.ready(make, True)
    with chunking(model, size):
        found = outputs_and_gradient(model, batch, around(model), **options)
    return max(map(cases.distance, found[:2], expected[:2])), large_among(found[2])


def large_among(shapes):
    large = set()
    for shape in shapes:
        if shape[-2:] == (LENGTH, INNER):
            large.add("mlp")
        if len(shape) == 4 and shape[2] == LENGTH <= shape[3]:
            large.add("mask" if shape[1] == 1 else "scores")
    return large


def causal_lm(family, **config):
    [kind] = [kind for kind in test_families.heads_of(family) if "ForCausalLM" in kind.__name__][:1]
    return test_families.build(kind, **test_families.OVERRIDES.get(family, {}) | config)


def judge_family(family):
    """Rows with padding on either side, and with grouped queries. Chunks of 5 leave 2 positions, and of 11 leave 1."""
    make = partial(causal_lm, family, num_key_value_heads=1)
    batches = [test_families.masked(), {"input_ids": test_families.tokens()}]
    return [compare(make, batch, positions * ROWS) for batch, positions in zip(batches, (5, 11), strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_listed_family_is_the_same_in_chunks_and_makes_nothing_large(isolated, family):
    stays_whole = {"gpt": {"mlp"}, "mistral": {"mask", "scores"}, "qwen": {"mask", "scores"}}.get(family, set())
    for distance, large in isolated(judge_family, family):
        assert distance < 1e-5 and large <= stays_whole
