"""A job of PaddleFormers' command is killed. Followed to the letter, our advice gives an unbroken run's losses."""

import re
import shutil
import signal
import sys

import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB
from tests.formers_cli.jobs import (
    BF16,
    finish,
    losses,
    needs_formers,
    run_command,
    start,
    work,
    work_within,
    write_job,
)
from tests.support import device
from tests.support.ranks import run_ranks, start_ranks

pytestmark = needs_formers

SAVING = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2}
STOCK = "output_dir=./stock"
# The command runs the file that `custom_register_path` names. A kill from outside could come too late.
KILLER = """
import os, signal
from paddleformers.trainer import Trainer

original = Trainer.{method}

def kill_or_go_on(self, *args, **kwargs):
    if self.state.global_step == {step}:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(self, *args, **kwargs)

Trainer.{method} = kill_or_go_on
"""
IN_STEP_4 = {"method": "training_step", "step": 3}
WHILE_SAVING_STEP_4 = {"method": "_save_flex_optimizer_state", "step": 4}


def killing(folder, moment):
    """The override that makes the job die at this moment."""
    (folder / "killer.py").write_text(KILLER.format(**moment))
    return "custom_register_path=./killer.py"


def follow(advice, folder):
    """Do what the words say, and no more."""
    assert "run the same command" in advice
    for name in re.findall(r"Delete (\S+) from the output folder", advice):
        shutil.rmtree(folder / "out" / name)
    with (folder / "job.yaml").open("a") as file:
        file.writelines(f"{line}\n" for line in re.findall(r"`(\w+: [^`]+)`", advice))


def advice_after_kill(folder):
    return next(each.advice for each in summarize(folder / "out").findings if each.id == "killed")


def test_the_whole_command_resumes_on_one_card_as_its_summary_says(tmp_path):
    write_job(tmp_path, overwrite_output_dir=True, **SAVING)
    unbroken = run_command(tmp_path, STOCK, traced=False)
    killed = run_command(tmp_path, killing(tmp_path, IN_STEP_4))
    assert unbroken.returncode == 0 and killed.returncode != 0, unbroken.stdout + killed.stdout
    assert losses(killed.stdout)[:3] == losses(unbroken.stdout)[:3]  # The launcher repeats the log's end.

    (trace,) = re.findall(r"To read it: paddle-trainer summary (\S+)", killed.stdout)
    printed = finish(start([sys.executable, "-m", "paddle_trainer", "summary", trace], tmp_path)).stdout
    assert "killed at step 4" in printed
    first_advice = re.search(r"^  advice (.*\n(?: .*\n)*)", printed, re.MULTILINE)[1]
    follow(" ".join(first_advice.split()), tmp_path)
    resumed = run_command(tmp_path)
    assert resumed.returncode == 0, resumed.stdout
    assert losses(resumed.stdout) == losses(unbroken.stdout)[2:]
    summary = summarize(tmp_path / "out")
    assert (summary.status, summary.steps.first, summary.steps.last) == ("finished", 3, 5)


def test_the_stock_command_cannot_resume_on_one_card(isolated, tmp_path):
    """Once it can, `compat/flex_checkpoints.py` has less to do."""
    write_job(tmp_path, **SAVING)
    isolated(work, tmp_path, traced=False)
    with pytest.raises(AttributeError, match="'Fleet' object has no attribute '_hcg'"):
        isolated(work, tmp_path, traced=False)


def test_dpo_which_ignores_the_path_resumes_after_a_kill_while_saving(start_child, isolated, tmp_path):
    write_job(tmp_path, stage="DPO", fine_tuning="lora", **SAVING)
    unbroken = isolated(work, tmp_path, STOCK, traced=False)
    assert start_child(work, tmp_path, killing(tmp_path, WHILE_SAVING_STEP_4)).wait() == -signal.SIGKILL

    follow(advice_after_kill(tmp_path), tmp_path)
    assert losses(isolated(work, tmp_path)) == losses(unbroken)[2:]


def test_a_job_whose_file_names_an_older_checkpoint_goes_on_from_its_own(start_child, isolated, tmp_path):
    write_job(tmp_path, **SAVING | {"save_steps": 1})
    unbroken = isolated(work, tmp_path, STOCK, traced=False)
    write_job(tmp_path, resume_from_checkpoint="./stock/checkpoint-1", **SAVING)
    assert start_child(work, tmp_path, killing(tmp_path, IN_STEP_4)).wait() == -signal.SIGKILL

    follow(advice_after_kill(tmp_path), tmp_path)
    assert losses(isolated(work, tmp_path)) == losses(unbroken)[2:]


@device.needs_plugin
def test_a_job_resumes_on_a_device_that_has_no_room_for_its_optimizers_state(start_on_device, on_device, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    write_job(tmp_path, wide, device=device.NAME, learning_rate=1e-4, **SAVING, **BF16 | {"amp_master_grad": False})
    unbroken = on_device(work, tmp_path, STOCK, traced=False)
    capacity, fitted = 48 * MIB, "offload_optimizer_state=true"  # The state alone takes 47 MiB.
    assert start_on_device(work_within, capacity, tmp_path, fitted, killing(tmp_path, IN_STEP_4)).wait() < 0

    follow(advice_after_kill(tmp_path), tmp_path)
    assert losses(on_device(work_within, capacity, tmp_path, fitted)) == losses(unbroken)[2:]


@pytest.mark.parametrize("sharding", ["stage2", "stage3"])
def test_two_sharded_ranks_resume_with_their_moments(start_on_device, tmp_path, sharding):
    write_job(tmp_path, device=device.NAME, sharding=sharding, **SAVING, **BF16)
    unbroken, _ = run_ranks(start_on_device, work, tmp_path, STOCK, traced=False)
    ranks = start_ranks(start_on_device, work, tmp_path, killing(tmp_path, IN_STEP_4))
    assert [rank.wait() for rank in ranks] == [-signal.SIGKILL] * 2

    follow(advice_after_kill(tmp_path), tmp_path)
    resumed, _ = run_ranks(start_on_device, work, tmp_path)
    assert losses(resumed) == pytest.approx(losses(unbroken)[2:], abs=1e-3)  # Without them, 0.05 apart.
