"""Why a service grows: each cause is named, and its advice is followed."""

import asyncio
import collections
import contextlib
import ctypes
import io
import json
import re

import numpy as np
import paddle
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_trainer import Tracer
from paddle_trainer.compat.device import current_device
from paddle_trainer.session.calls.levels import thin
from paddle_trainer.trace.records import Level
from paddle_trainer.units import MIB
from tests.session.predicting import Scaler, Segmenter, causes, export, findings, image, load, predict
from tests.support import device, stack
from tests.support.programs import run_python

WIDTHS = np.random.default_rng(0).permutation(300) + 100
needs_paddle_3 = pytest.mark.skipif(stack.OLD_PADDLE, reason="Paddle 2's predictors keep their buffers in other ways")


def resident():
    return psutil.Process().memory_info().rss


def serve_widths(height=32, *, onednn, multiple=1, after_each=None):
    """Return how much resident memory grew."""
    predictor = load(export(Segmenter()), onednn=onednn)
    with Tracer("trace"):
        predict(predictor, image(height, 100))
        before = resident()
        for width in WIDTHS:
            predict(predictor, image(height, -(-width // multiple) * multiple))
            if after_each:
                after_each()
        return resident() - before


def in_a_new_process(folder, remedy, call):
    """Follow advice that sets a variable of the environment."""
    environment = dict(re.findall(r"([A-Z_]+)=(\d+)", remedy.text))
    assert environment
    done = run_python("-c", f"from {__name__} import *; print({call})", cwd=folder, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@needs_paddle_3
def test_case_55_growth_with_each_new_shape_and_three_fixes(isolated, tmp_path):
    growth = isolated(serve_widths, onednn=True)
    [finding] = findings(tmp_path, "memory_growth")
    assert finding.evidence["cause"] == "shape_cache" and finding.evidence["distinct_shapes"] == 300
    assert growth / 2 < finding.evidence["bytes"] < growth
    assert [remedy.id for remedy in finding.remedies] == ["round_shapes", "onednn", "onednn_capacity"]
    assert in_a_new_process(tmp_path, finding.remedies[2], "serve_widths(onednn=True)") < growth / 3
    assert causes(tmp_path) == []
    assert isolated(serve_widths, onednn=True, multiple=100) < growth / 3
    assert causes(tmp_path) == []
    # Without oneDNN, malloc keeps 13 to 42 MiB of freed buffers, by chance. Trimming frees those, and no cache.
    assert isolated(serve_widths, onednn=True, after_each=trim) > growth / 2
    assert isolated(serve_widths, onednn=False, after_each=trim) < growth / 10
    assert causes(tmp_path) == []


def trim():
    ctypes.CDLL("libc.so.6").malloc_trim(0)


def serve_fragments(after_each=None):
    """One request decodes into many blocks, and the last of them outlives it."""
    predictor = load(export(Segmenter(4)))
    results = []
    with Tracer("trace"):
        before = resident()
        for number in range(24):
            tiles = [np.ones(MIB // 4, "uint8") for _ in range(600 if number == 12 else 4)]
            results += tiles[-1:] if number == 12 else []
            predict(predictor, image(8, 8))
            del tiles
            if after_each:
                after_each()
        return resident() - before


def test_memory_that_malloc_keeps_is_no_leak_and_both_fixes_give_it_back(isolated, tmp_path):
    growth = isolated(serve_fragments)
    [finding] = findings(tmp_path, "memory_growth")
    assert (finding.evidence["cause"], finding.severity) == ("allocator", "info") and "no leak" in finding.message
    assert finding.evidence["bytes"] == pytest.approx(growth, rel=0.25)
    assert in_a_new_process(tmp_path, finding.remedies[0], "serve_fragments()") < growth / 4
    assert causes(tmp_path) == []
    assert isolated(serve_fragments, trim) < growth / 4
    assert causes(tmp_path) == []


def one_large_image(*, is_layer, releases):
    model = Scaler()
    model.eval()
    predictor = load(export(model))
    with Tracer("trace"), paddle.no_grad():
        for size in [(900, 900)] + [(100, 150)] * 30:
            model(paddle.to_tensor(image(*size))) if is_layer else predict(predictor, image(*size))
            if releases and size == (900, 900):
                paddle.device.empty_cache() if is_layer else predictor.try_shrink_memory()
        return current_device().reserved().current()


@pytest.mark.parametrize(("is_layer", "call"), [(False, "try_shrink_memory()"), (True, "empty_cache()")])
def test_case_56_the_allocators_cache_that_image_and_how_to_release_it(on_device, tmp_path, is_layer, call):
    reserved = on_device(one_large_image, is_layer=is_layer, releases=False)
    [finding] = findings(tmp_path, "memory_growth")
    evidence = finding.evidence
    assert (evidence["cause"], evidence["reserved_bytes"], finding.severity) == ("allocator", reserved, "info")
    assert "no leak" in finding.message and "1 x 3 x 900 x 900" in finding.message and call in finding.remedies[0].text
    assert on_device(one_large_image, is_layer=is_layer, releases=True) < 0.6 * reserved


def large_page(side, *, releases):
    predictor = load(export(Segmenter()))
    with Tracer("trace"):
        for each in [40] * 8 + [side] + [40] * 8:
            predict(predictor, image(each, each))
            if releases:
                predictor.try_shrink_memory()
        return current_device().allocated().current()


@pytest.mark.skipif(not stack.OLD_PADDLE, reason="Paddle 3 exports models whose predictors keep no buffers")
def test_a_predictor_that_keeps_its_largest_calls_tensors_is_no_leak(isolated, tmp_path):
    kept = isolated(large_page, 800, releases=False)
    [finding] = findings(tmp_path, "memory_growth")
    assert finding.evidence["cause"] == "allocator" and finding.evidence["bytes"] == pytest.approx(kept, rel=0.1)
    assert "try_shrink_memory" in finding.remedies[1].text
    for side, releases in ((finding.remedies[0].settings["input_side"], False), (800, True)):
        assert isolated(large_page, side, releases=releases) < kept / 4
        assert causes(tmp_path) == []


def keep_outputs(*, no_grad):
    """Return what the list had kept, by Paddle's counter."""
    model, outputs = Segmenter(), []
    model.eval()
    counter = current_device().allocated()
    with Tracer("trace"), paddle.no_grad() if no_grad else contextlib.nullcontext():
        for _ in range(30):
            outputs.append(model(paddle.to_tensor(image(64, 64))).mean())
    kept = counter.current()
    outputs.clear()
    return kept - counter.current()


def test_case_58_outputs_that_keep_their_graphs_need_no_grad(isolated, tmp_path):
    kept = isolated(keep_outputs, no_grad=False)
    [finding] = findings(tmp_path, "memory_growth")
    [holder] = finding.evidence["holders"]
    assert (finding.evidence["cause"], finding.remedies[0].id) == ("held", "no_grad")
    assert holder.path.endswith("keep_outputs:outputs") and holder.bytes == pytest.approx(kept, rel=0.05)
    assert isolated(keep_outputs, no_grad=True) < kept / 100
    assert causes(tmp_path) == []


def keep_masks(masks, *, is_layer):
    model = Segmenter(4)
    model.eval()
    predictor = load(export(model))
    with Tracer("trace"), paddle.no_grad():
        for _ in range(30):
            output = model(paddle.to_tensor(image(16, 16))) if is_layer else predict(predictor, image(16, 16))
            masks.append(np.full((800, 800), float(output[0, 0, 0, 0])))


@pytest.mark.parametrize("is_layer", [False, True])
def test_case_59_a_list_of_masks_with_the_rate_for_each_image(isolated, tmp_path, is_layer):
    isolated(keep_masks, [], is_layer=is_layer)
    [finding] = findings(tmp_path, "memory_growth")
    assert finding.evidence["cause"] == "held" and "keep_masks:masks`, a list of 30 arrays" in finding.message
    assert finding.evidence["bytes_per_call"] == pytest.approx(800 * 800 * 8, rel=0.03)
    assert "step" not in finding.message + finding.advice and "deque with maxlen" in finding.advice
    isolated(keep_masks, collections.deque(maxlen=20), is_layer=is_layer)
    assert causes(tmp_path) == []


def leak_natively():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    ctypes.memset(libc.malloc(MIB // 2), 1, MIB // 2)


def test_memory_is_native_only_when_the_other_causes_are_ruled_out(isolated, tmp_path):
    isolated(serve_widths, onednn=False, after_each=leak_natively)
    [finding] = findings(tmp_path, "memory_growth")
    assert finding.evidence["cause"] == "native" and "between the model's calls" in finding.message
    assert finding.evidence["bytes_per_call"] == pytest.approx(MIB / 2, rel=0.1)


@needs_paddle_3
def test_a_leak_and_a_shape_cache_are_told_apart_when_every_shape_is_new(isolated, tmp_path):
    isolated(serve_widths, onednn=True, after_each=leak_natively)
    assert sorted(causes(tmp_path)) == ["native", "shape_cache"]


def keep_errors(errors):
    predictor = load(export(Segmenter(4)))

    def handle(number):
        upload = image(400, 400)
        predict(predictor, upload[:, :, :8, :8].copy())
        if number >= 300 and number % 5 == 0:
            raise ValueError

    with Tracer("trace"):
        for number in range(500):
            try:
                handle(number)
            except ValueError as error:
                errors.append(error)


def test_a_late_and_rare_leak_of_exceptions_is_not_taken_for_native_memory(isolated, tmp_path):
    isolated(keep_errors, [])
    [finding] = findings(tmp_path, "memory_growth")
    [holder] = finding.evidence["holders"]
    assert holder.path.endswith("errors") and holder.bytes == pytest.approx(holder.count * 3 * 400 * 400 * 4, rel=0.1)


def worker_task():
    predictor = load(export(Segmenter(4)))

    async def archive(queue):
        uploads = []
        while True:
            uploads.append(await queue.get())

    async def serve():
        queue = asyncio.Queue()
        task = asyncio.create_task(archive(queue))
        for _ in range(50):
            predict(predictor, image(8, 8))
            await queue.put(image(400, 400))
            await asyncio.sleep(0)
        task.cancel()

    with Tracer("trace"):
        asyncio.run(serve())


def test_the_variables_of_a_waiting_task_are_searched(isolated, tmp_path):
    isolated(worker_task)
    [finding] = findings(tmp_path, "memory_growth")
    assert finding.evidence["holders"][0].path.endswith("archive:uploads")


def write_into_one_buffer(kind):
    predictor = load(export(Segmenter(4)))
    ring, log = np.empty((100, MIB), "uint8"), io.BytesIO()
    with Tracer("trace"):
        for number in range(90):
            predict(predictor, image(8, 8))
            if kind == "ring":
                ring[number] = 1
            else:
                log.write(bytes(MIB))


def test_one_buffer_is_a_leak_if_it_grows_and_none_if_it_only_fills(isolated, tmp_path):
    isolated(write_into_one_buffer, "ring")
    assert causes(tmp_path) == []
    isolated(write_into_one_buffer, "log")
    [finding] = findings(tmp_path, "memory_growth")
    assert finding.evidence["holders"][0].path.endswith(":log")


def train_on_ever_more_tiles():
    """Each step makes more tiles than the last, and only the last tile of each step stays."""
    model, last_tiles = paddle.nn.Linear(4, 4), collections.deque(maxlen=2)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    with Tracer("trace"):
        before = resident()
        for step in range(1, 50):
            last_tiles.append([np.ones(MIB // 4, "uint8") for _ in range(10 * step)][-1])
            model(paddle.ones([2, 4])).mean().backward()
            optimizer.step()
        return resident() - before


def test_in_training_too_what_malloc_keeps_is_not_called_native(isolated, tmp_path):
    growth = isolated(train_on_ever_more_tiles)
    [finding] = findings(tmp_path, "memory_growth")
    assert finding.evidence["cause"] == "allocator"
    assert in_a_new_process(tmp_path, finding.remedies[0], "train_on_ever_more_tiles()") < growth / 4


def predictor_for_each_request(made):
    path = export(Segmenter(4))
    with Tracer("trace"):
        for _ in range(40):
            made.append(load(path))
            predict(made[-1], image(100, 100))


def test_predictors_that_pile_up_are_counted(isolated, tmp_path):
    isolated(predictor_for_each_request, [])
    assert any("40 are alive" in finding.message for finding in findings(tmp_path, "memory_growth"))
    isolated(predictor_for_each_request, collections.deque(maxlen=1))
    assert causes(tmp_path) == []


def ever_larger_images():
    device.return_freed_memory()
    model = Scaler()
    model.eval()
    with Tracer("trace"), paddle.no_grad():
        for side in range(100, 700, 10):
            inputs = paddle.to_tensor(image(side, side))
            outputs = model(inputs)
    return outputs.shape[-1]


def test_ever_larger_inputs_are_no_leak(isolated, tmp_path):
    isolated(ever_larger_images)
    assert set(causes(tmp_path)) <= {"allocator"}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 10**6), st.integers(0, 10**9)), min_size=1, max_size=300))
def test_thinning_keeps_both_ends_and_every_peak(readings):
    calls, levels = 0, []
    blank = dict.fromkeys(Level.__struct_fields__, 0)
    for gap, peak in readings:
        calls += gap
        levels.append(Level(**blank | {"calls": calls, "rss_peak": peak}))
    kept = thin(levels, 4)
    assert (kept[0].calls, kept[-1].calls) == (levels[0].calls, calls)
    assert max(level.rss_peak for level in kept) == max(peak for _, peak in readings)
    assert len(kept) < 180
