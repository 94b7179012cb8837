"""Under PaddleFormers' command, a job that is too large for its device fits by a budget, with the stock losses."""

import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB
from tests.formers_cli.jobs import BF16, EVALUATING, losses, needs_formers, run_command, work, work_within, write_job
from tests.support import device
from tests.support.ranks import run_ranks

pytestmark = [needs_formers, device.needs_plugin]

CAPACITY = 40 * MIB
MODEL = {"vocab_size": 4000}
LARGE = {"device": device.NAME, "packing": True, "per_device_train_batch_size": 4, "max_steps": 3}


def add_keys(folder, text):
    with (folder / "job.yaml").open("a") as file:
        file.write(text)


def test_sft_with_evaluation_fits_by_a_key_in_the_file(on_device, tmp_path):
    write_job(tmp_path, MODEL, **LARGE, **EVALUATING)
    stock = on_device(work, tmp_path, "output_dir=./stock", traced=False)
    with pytest.raises(MemoryError):
        on_device(work_within, CAPACITY, tmp_path, traced=False)

    add_keys(tmp_path, "memory_budget: 100%\n")
    fitted = on_device(work_within, CAPACITY, tmp_path)
    assert losses(fitted) == pytest.approx(losses(stock), abs=1e-5)
    assert losses(fitted, "eval_loss") == pytest.approx(losses(stock, "eval_loss"), abs=1e-5)
    assert len(losses(fitted)) == 3 and losses(fitted, "eval_loss")


def test_dpo_fits_by_the_budget_of_run_and_logs_the_same_rewards(on_device, tmp_path):
    write_job(tmp_path, MODEL, stage="DPO", fine_tuning="lora", **LARGE)
    stock = on_device(work, tmp_path, "output_dir=./stock", traced=False)
    with pytest.raises(MemoryError):
        on_device(work_within, CAPACITY, tmp_path, traced=False)

    fitted = on_device(work, tmp_path, budget="40MiB")  # The device has room, so only the budget holds it back.
    assert summarize(tmp_path / "out").peak.reserved_bytes <= CAPACITY
    for name in ("loss", "rewards/chosen", "rewards/rejected"):
        assert len(losses(fitted, name)) == 3
        assert losses(fitted, name) == pytest.approx(losses(stock, name), abs=1e-4)


def test_two_ranks_fit_with_the_commands_default_sharding_and_precision(start_on_device, tmp_path):
    write_job(tmp_path, MODEL, **LARGE, **BF16)
    stock, _ = run_ranks(start_on_device, work, tmp_path, "output_dir=./stock", traced=False)
    with pytest.raises(MemoryError):
        run_ranks(start_on_device, work_within, CAPACITY, tmp_path, traced=False)

    fitted, _ = run_ranks(start_on_device, work_within, CAPACITY, tmp_path, "memory_budget=100%")
    assert losses(stock)[-1] < losses(stock)[0] - 0.3  # It learns.
    assert losses(fitted) == pytest.approx(losses(stock), abs=5e-3)  # bfloat16 rounds each part's gradient


def test_the_whole_command_takes_a_budget_to_both_of_its_ranks(start_on_device, device_environment, tmp_path):
    write_job(tmp_path, MODEL, continue_training=False, sharding="", **LARGE)
    stock, _ = run_ranks(start_on_device, work, tmp_path, "output_dir=./stock", "max_steps=2", traced=False)

    small_device = device_environment | {"TESTDEV_CAPACITY": str(CAPACITY)}
    options = ["--memory-budget", "100%"]
    finished = run_command(tmp_path, "max_steps=2", ranks=2, options=options, **small_device)
    assert finished.returncode == 0, finished.stdout
    assert losses(finished.stdout) == pytest.approx(losses(stock), abs=1e-5)
    assert finished.stdout.count("the trace is in") == 1
    summary = summarize(tmp_path / "out")
    assert [(rank.status, rank.steps.count) for rank in summary.ranks] == [("finished", 2)] * 2
    assert len(list((tmp_path / "out/trace").iterdir())) == 2


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("memory_budgt: 24GB", "not used by the PdArgumentParser: {'memory_budgt'}"),
        ("memory_budget: 24", "memory_budget needs a number and its unit, not 24"),
        ('auto_micro_batch: "false"', "auto_micro_batch must be True, False or None, not 'false'"),
        ("trace_dir: 20270101", "trace_dir must be a path, not 20270101"),
    ],
)
def test_a_bad_key_of_ours_is_refused_by_name_before_anything_is_made(isolated, tmp_path, line, complaint):
    add_keys(write_job(tmp_path), line)
    with pytest.raises(ValueError, match=complaint):
        isolated(work, tmp_path)
    assert not (tmp_path / "out").exists()
