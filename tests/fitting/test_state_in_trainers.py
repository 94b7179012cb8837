"""`offload_optimizer_state` under a Trainer. The truth is the same job on a roomy device, with the state on it."""

import logging
import sys

import paddle
import pytest
from paddle.distributed import fleet

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.compat.device import current_device, is_on_host
from paddle_trainer.compat.optimizer_state import made_state
from paddle_trainer.compat.optimizers import innermost
from paddle_trainer.report.page import render_page
from paddle_trainer.report.sentences import describe_offload
from paddle_trainer.trace.reader import find_run
from paddle_trainer.units import MIB, format_bytes
from tests.fitting import cases
from tests.support import device, models, stack
from tests.support.modes import Mode
from tests.support.once import once
from tests.support.training import callback, keep_logs, step_logs

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
WEIGHTS = 7.76 * MIB  # of that model. With its gradients and Adam's state, it takes four times as much.
SMALL_DEVICE = int(4 * WEIGHTS / 1.5)
SAVING = {"save_strategy": "steps", "save_steps": 2}
ON = {"offload_optimizer_state": True}
ADAPTING = [{"auto_micro_batch": True}, {"memory_budget": "100%"}]
slow = pytest.mark.slow


def train(output_dir, mode=None, *, capacity=None, config=WIDE, checkpoint=None, prepare=None, **arguments):
    """Three steps, with a decay and a clip that has work to do. `prepare` gets the trainer and a list for notes."""
    if capacity:
        device.set_device_capacity(capacity)
    if paddle.get_device() != "cpu":
        device.make_asynchronous()
    mode, logs, noted, said = mode or Mode(), [], [], cases.messages(logging.INFO)
    settings = {"max_steps": 3, "per_device_train_batch_size": 1, "weight_decay": 0.1, "max_grad_norm": 0.1}
    if stack.FORMERS:
        settings |= {"sharding": "", "split_param": False}  # its defaults need mixed precision
        vars(fleet.fleet).setdefault("_hcg", "none")  # without one it cannot resume in a single process
    settings |= {"skip_memory_metrics": True} | arguments
    trainer = mode.trainer(output_dir, config=config, callbacks=[keep_logs(logs)], **settings)
    if prepare:
        prepare(trainer, noted)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    peak = current_device().allocated().peak()
    if mode.layout == "stage3":
        trainer.model_wrapped.get_all_parameters()
    state = [tensor for tensor in made_state(innermost(trainer.optimizer)) if tensor.size > 1]
    return {
        "losses": [log["loss"] for log in step_logs(logs)],
        "weights": {name: array.tobytes() for name, array in models.weights(trainer.model).items()},
        "is_on_host": {is_on_host(tensor) for tensor in state},
        "peak": peak,
        "said": said,
        "noted": noted,
    }


def assert_same_bits(found, expected):
    assert found["losses"] == expected["losses"][-len(found["losses"]) :]
    assert [name for name, bits in expected["weights"].items() if found["weights"][name] != bits] == []


def retries(said):
    return [line for line in said if "Trying again" in line]


@pytest.fixture
def roomy(on_device, tmp_path_factory):
    """The run with the state on the device, and its checkpoint of step 2."""

    def run():
        folder = tmp_path_factory.mktemp("roomy")
        return on_device(train, folder, **SAVING) | {"checkpoint": folder / "checkpoint-2"}

    return once("the roomy run", run)


def state_files(checkpoint):
    paths = [path for path in checkpoint.rglob("*") if path.is_file()]
    names = {str(path.relative_to(checkpoint)): path for path in paths}
    return {name: path.read_bytes() for name, path in names.items() if "optimizer" in name or "master" in name}


@pytest.mark.parametrize("setting", [ON, *ADAPTING], ids=str)
def test_a_model_of_one_and_a_half_devices_trains_saves_and_resumes(on_device, tmp_path, roomy, setting):
    found = on_device(train, tmp_path, capacity=SMALL_DEVICE, **SAVING | setting)
    assert_same_bits(found, roomy)
    assert found["is_on_host"] == {True} and not retries(found["said"])
    assert state_files(tmp_path / "checkpoint-2") == state_files(roomy["checkpoint"]) != {}
    resumed = on_device(train, tmp_path / "again", capacity=SMALL_DEVICE, checkpoint=roomy["checkpoint"], **setting)
    assert_same_bits(resumed, roomy)
    assert len(resumed["losses"]) == 1


def test_without_it_that_model_does_not_fit(on_device, tmp_path, roomy):
    assert roomy["peak"] > 1.5 * SMALL_DEVICE and roomy["is_on_host"] == {False}
    with pytest.raises((MemoryError, OSError)):
        on_device(train, tmp_path, capacity=SMALL_DEVICE, offload_activations=True)


def case(layout, precision, *marks, **keywords):
    name = "-".join([layout, precision, *keywords])
    return pytest.param(Mode(layout, precision), keywords, id=name, marks=marks)


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("mode", "keywords"),
    [
        case("single", "fp16-O2", config={"lora": True}, gradient_accumulation_steps=2),
        case("single", "bf16-O2-master-grad", unified_checkpoint=True),
        case("single", "fp32", slow, unified_checkpoint=True),
        case("single", "fp16-O1", slow),
        case("single", "fp32", slow, optim="adamw_mini"),
        case("data", "fp32", slow),
        case("stage1", "fp32", slow),
        case("stage1", "bf16-O2-master-grad", slow, unified_checkpoint=True),
        case("stage2", "fp16-O2"),
        case("stage3", "fp32", slow),
        case("stage3", "bf16-O2", slow),
        case("tensor", "bf16-O2", slow),
        case("pipeline", "fp32", slow),
    ],
)
def test_each_mode_saves_the_stock_checkpoint_and_resumes_with_it_on_or_off(start_on_device, tmp_path, mode, keywords):
    def run(folder, **more):
        return mode.run(start_on_device, train, tmp_path / folder, **{"config": {}} | keywords | more)

    expected, found = run("stock", **SAVING), run("ours", **SAVING | ON)
    stocks, ours = tmp_path / "stock/checkpoint-2", tmp_path / "ours/checkpoint-2"
    assert state_files(ours) == state_files(stocks) != {}
    expected += run("stock again", checkpoint=ours)
    found += run("ours again", checkpoint=stocks, **ON)
    for rank, truth in zip(found, expected, strict=True):
        assert_same_bits(rank, truth)
        assert (rank["is_on_host"], truth["is_on_host"]) == ({True}, {False})


@slow
@stack.needs_paddlenlp_3
def test_tensor_parallel_gathers_the_state_for_a_unified_checkpoint(start_on_device, tmp_path):
    """Paddle gathers only to the first rank of a plug-in device, so the second rank's files are noise in any run."""
    files = []
    for name, setting in (("stock", {}), ("ours", ON)):
        keywords = {"config": {}, "unified_checkpoint": True, **SAVING, **setting}
        Mode("tensor", "bf16-O2").run(start_on_device, train, tmp_path / name, **keywords)
        saved = state_files(tmp_path / name / "checkpoint-2")
        files.append({name: content for name, content in saved.items() if "00001-of" in name})
    assert files[0] == files[1] and len(files[0]) == 2


@slow
@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("mode", "keywords"),
    [
        case("data", "fp32"),
        case("single", "fp32", unified_checkpoint=True),
        case("data", "fp32", unified_checkpoint=True),
    ],
)
def test_no_loader_has_the_state_whole_on_any_ranks_device(start_on_device, tmp_path, mode, keywords):
    def run(folder, **more):
        return mode.run(start_on_device, train, tmp_path / folder, prepare=note_peak_of_loading, **keywords | more)

    run("first", **SAVING)
    for rank in run("again", checkpoint=tmp_path / "first/checkpoint-2", **ON):
        assert rank["noted"][0] < 2.5 * WEIGHTS  # upstream loads the weights beside the model's
    assert run("stock again", checkpoint=tmp_path / "first/checkpoint-2")[0]["peak"] > 4 * WEIGHTS


def note_peak_of_loading(trainer, noted):
    trainer.add_callback(callback(on_train_begin=lambda *_, **__: noted.append(current_device().allocated().peak())))


def train_on_paddle_2(output_dir, **keywords):
    paddle.set_device(device.CARD or device.NAME)
    return train(output_dir, **keywords)


@pytest.mark.skipif(not stack.OLD_PADDLE, reason="the other tests cover Paddle 3")
def test_paddle_2_gives_the_same_bits_and_checkpoints(fork_server, device_environment, tmp_path):
    """It does not count a plug-in device's memory, so the usual fixtures skip it."""
    with fork_server("cpu", "trainer", **device_environment).children(tmp_path) as start:
        expected = start(train_on_paddle_2, tmp_path / "stock", **SAVING).result()
        found = start(train_on_paddle_2, tmp_path / "ours", **SAVING | ON).result()
        checkpoint = tmp_path / "stock/checkpoint-2"
        resumed = start(train_on_paddle_2, tmp_path / "again", checkpoint=checkpoint, **ON).result()
    assert state_files(tmp_path / "ours/checkpoint-2") == state_files(tmp_path / "stock/checkpoint-2") != {}
    for run in (found, resumed):
        assert_same_bits(run, expected)
        assert run["is_on_host"] == {True}


def snapshot_as_on_cuda(trainer, noted):
    """Take a snapshot as `use_async_save` does. On CUDA the state is pinned, and `pin_memory` then copies nothing."""
    paddle.Tensor.pin_memory = lambda tensor: tensor.cpu()
    save, snapshot = trainer.save_model, []

    def save_and_snapshot(*args, **kwargs):
        save(*args, **kwargs)
        snapshot[:] = [tensor.pin_memory() for tensor in made_state(trainer.optimizer)]

    trainer.save_model = save_and_snapshot
    trainer.add_callback(callback(on_step_begin=lambda state, **_: state.global_step == 2 and note()))
    trainer.add_callback(callback(on_step_end=lambda state, **_: state.global_step == 3 and note()))

    def note():
        noted.append([tensor.numpy().tobytes() for tensor in snapshot if tensor.size > 1])


@stack.needs_paddlenlp_3
def test_a_snapshot_that_is_saved_in_the_background_does_not_see_the_next_update(on_device, tmp_path):
    before, after = on_device(train, tmp_path, config={}, prepare=snapshot_as_on_cuda, **SAVING | ON)["noted"]
    assert before == after != []


# When it leaves by itself


@pytest.mark.parametrize("setting", ADAPTING, ids=str)
def test_it_stays_on_a_device_with_room_for_it(on_device, tmp_path, roomy, setting):
    found = on_device(train, tmp_path, capacity=int(1.25 * roomy["peak"]), **setting)
    assert found["is_on_host"] == {False}
    assert found["losses"] == pytest.approx(roomy["losses"], rel=1e-5)


def shrink_the_device_after_a_step(trainer, noted):
    """As another process on the card does."""

    def shrink(state, **_):
        if state.global_step == 1:
            paddle.device.empty_cache()
            device.set_device_capacity(int(3.8 * WEIGHTS))

    trainer.add_callback(callback(on_step_begin=shrink))


def test_it_leaves_in_the_middle_of_a_run_and_no_lighter_pass_is_tried_in_vain(on_device, tmp_path):
    job = {"rows": models.causal_rows(6), "per_device_train_batch_size": 2}  # the loader has read them all by then
    found = on_device(train, tmp_path, prepare=shrink_the_device_after_a_step, auto_micro_batch=True, **job)
    assert retries(found["said"]) == ["Out of memory. Trying again with offload_optimizer_state=True."]
    assert found["is_on_host"] == {True}
    assert_same_bits(found, on_device(train, tmp_path, **job))


@slow
def test_it_leaves_when_the_lightest_pass_does_not_fit_beside_it(on_device, tmp_path):
    rows = models.causal_rows(4, 256)
    expected = on_device(train, tmp_path, rows=rows)
    found = on_device(train, tmp_path, capacity=int(4.7 * WEIGHTS), auto_micro_batch=True, rows=rows)
    assert found["is_on_host"] == {True} and retries(found["said"])
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-5)


def wrap_in_own_code(trainer, noted):
    trainer.model.lm_head.register_forward_post_hook(lambda *_: noted.append("forward"))


@pytest.mark.parametrize("setting", ADAPTING, ids=str)
def test_it_leaves_for_the_users_code_too_which_runs_no_more_often(on_device, tmp_path, roomy, setting):
    found = on_device(train, tmp_path, capacity=SMALL_DEVICE, prepare=wrap_in_own_code, **setting)
    assert_same_bits(found, roomy)
    assert found["noted"] == ["forward"] * 3


def fail(output_dir, **keywords):
    said = cases.messages()
    with pytest.raises((MemoryError, OSError)) as error:
        train(output_dir, **{"auto_micro_batch": True, "per_device_train_batch_size": 32} | keywords)
    return retries(said), str(error.value)


@pytest.mark.parametrize(
    ("keywords", "remedy"),
    [
        ({"capacity": SMALL_DEVICE, "offload_optimizer_state": False}, "Set offload_optimizer_state=True"),
        ({"capacity": int(2 * WEIGHTS)}, "LoRA"),
        ({"capacity": int(2 * WEIGHTS), "prepare": wrap_in_own_code}, "LoRA"),
    ],
    ids=["forbidden", "gradients", "own code"],
)
def test_a_failure_that_no_lever_can_cure_is_not_retried_and_says_what_would(on_device, tmp_path, keywords, remedy):
    retried, message = on_device(fail, tmp_path, **keywords)
    assert retried == []
    assert remedy in message.partition("No lighter pass can help")[2]
    assert f"not frozen {format_bytes(WEIGHTS)}" in message


def test_the_summary_and_the_page_give_what_moved_in_a_step(on_device, tmp_path):
    on_device(train, tmp_path, skip_memory_metrics=False, gradient_accumulation_steps=2, **ON)
    summary = summarize(tmp_path)
    assert summary.offload.optimizer_bytes == pytest.approx(2 * WEIGHTS, rel=0.002)
    assert summary.offload.activation_bytes == 0 and 0 < summary.offload.seconds < summary.stages["train"].seconds
    assert summary.breakdown.optimizer < 0.01 * WEIGHTS
    assert describe_offload(summary).startswith("up to 15.5 MiB of optimizer state in a step")
    assert describe_offload(summary) in render_page({"en": summary}, find_run(tmp_path))


def test_on_a_cpu_it_says_that_it_does_nothing(isolated, tmp_path):
    found = isolated(train, tmp_path, config={}, **ON)
    assert len(found["losses"]) == 3 and sum("does nothing on a CPU" in line for line in found["said"]) == 1


# Upstream's own switches

UPSTREAMS_SWITCH = "tensorwise_offload_optimizer" if stack.FORMERS else "offload_optim"


def name_the_device(trainer, noted):
    """PaddleNLP moves the state back to a device that it knows by name."""
    sys.modules[stack.StockTrainer.__module__].get_env_device = lambda: current_device().kind


@pytest.mark.parametrize("setting", [ON, *ADAPTING], ids=str)
def test_upstreams_own_switch_works_beside_ours_and_beside_a_budget(on_device, tmp_path, roomy, setting):
    found = on_device(train, tmp_path, prepare=name_the_device, **{UPSTREAMS_SWITCH: True} | setting)
    assert_same_bits(found, roomy)
    assert found["is_on_host"] == {True}
    assert not any("visits the device" in line for line in found["said"])
    assert any(f"does nothing beside {UPSTREAMS_SWITCH}" in line for line in found["said"]) == (setting == ON)
