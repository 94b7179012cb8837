"""A refusal, or an early error, is the last word: no second message blames something else."""

import pytest
from msgspec.structs import replace

from paddle_trainer import ledger
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from paddle_trainer.planning import PlanningError
from tests.commands.test_run import FLAGS, RUN, SCRIPT, run_loop
from tests.fitting import cases
from tests.fitting.test_recovery import half
from tests.fitting.test_refusals import bypassing
from tests.report import runs
from tests.support import models, stack
from tests.support.programs import run_python
from tests.support.training import plant


def our_lines(errors):
    return [line.removeprefix("paddle-trainer: ") for line in errors.splitlines() if line.startswith("paddle-trainer")]


def test_a_scripts_refused_budget_leaves_one_trace_that_repeats_it(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    finished = run_python(*RUN, "job.py", *FLAGS, "--memory_budget", "1MiB", cwd=tmp_path)
    [where] = our_lines(finished.stderr)
    assert where.startswith(f"the trace is in {tmp_path}/out/trace.") and not (tmp_path / "trace").exists()
    [refused] = summarize(tmp_path / "out").findings
    assert refused.id == "refused" and f"PlanningError: {refused.message}\n" in finished.stderr
    assert "Advice:" not in finished.stderr and "MemoryError" not in finished.stderr


def test_an_error_before_any_model_is_not_blamed_on_the_lack_of_one(tmp_path):
    finished = run_loop(tmp_path, "from paddle_trainer import MemoryBudget; loops.Net(); MemoryBudget('a lot')")
    assert our_lines(finished.stderr) == ["the job ended with ValueError, and left no trace."]
    assert not (tmp_path / "trace").exists()


def run_out():
    raise MemoryError


def fail_inside_a_tracer(folder, how):
    from paddle_trainer import Tracer

    def job():
        if how == "bad value":
            stack.arguments("out", memory_budget="a lot")
        plant(folder, "forward", run_out).train()

    with pytest.raises((MemoryError, ValueError)), Tracer(folder):
        job()


@pytest.mark.parametrize(("how", "traces"), [("bad value", 0), ("out of memory", 1)])
def test_a_tracer_adds_nothing_to_a_trainers_error(isolated, tmp_path, capsys, how, traces):
    isolated(fail_inside_a_tracer, tmp_path, how)
    errors = capsys.readouterr().err
    assert "building or loading" not in errors and "Nothing was traced" not in errors
    assert errors.count("out_of_memory: ") == len(list(tmp_path.rglob("*.jsonl"))) == traces


def refuse(output_dir, **settings):
    args = stack.arguments(output_dir, **{"skip_memory_metrics": False} | settings)
    with pytest.raises((ValueError, PlanningError)) as raised:
        stack.Trainer(models.Mlp(), args=args, train_dataset=models.mlp_rows(), data_collator=models.collate).train()
    return str(raised.value)


@pytest.mark.parametrize("settings", [{"recompute_layers": 99}, {"block_chunk_size": 8}])
def test_the_summary_says_why_a_lever_cannot_apply(isolated, tmp_path, capsys, settings):
    error = isolated(refuse, tmp_path, **settings)
    assert [(each.id, each.message) for each in summarize(tmp_path).findings] == [("refused", error)]
    assert main(["summary", str(tmp_path)]) == 0
    assert "before the first step" in capsys.readouterr().out


def split_a_step_that_cannot_be(output_dir):
    own = type("Own", (stack.Trainer,), {"training_step": bypassing, "micro_batch_weight": half})
    with pytest.raises(ValueError, match="not call compute_loss"):
        cases.build(output_dir, {"trainer_class": own}, micro_batch_size=2, skip_memory_metrics=False).train()


def test_of_a_refusal_in_a_pass_the_trace_keeps_only_the_setting(isolated, tmp_path):
    isolated(split_a_step_that_cannot_be, tmp_path)
    [refused] = summarize(tmp_path).findings
    assert refused.message == "micro_batch_size does not work on this job. The error in the job's log says why."


def test_a_refusal_with_tracing_off_leaves_no_trace(isolated, tmp_path, capsys):
    isolated(refuse, tmp_path, recompute_layers=99, skip_memory_metrics=True)
    assert main(["summary", str(tmp_path)]) != 0
    assert "if it fails before training begins, or if tracing is off" in capsys.readouterr().err


def test_of_several_ranks_the_summary_blames_the_refused_one(tmp_path):
    for rank, refusal in enumerate([None, "It needs more."]):
        *body, failure, end = runs.unfinished(runs.training(), "error")
        failure = replace(failure, at=failure.at + rank, refusal=refusal)
        runs.write(tmp_path, [*body, failure, end], rank=rank, world_size=2)
    summary = summarize(tmp_path)
    assert summary.first_failed_rank == 1
    assert [(each.id, each.rank, each.message) for each in summary.findings] == [("refused", 1, "It needs more.")]


def fail_as_two_ranks():
    ledger.open_ledger(None)
    ledger.note_reason(ledger.NO_MODEL)
    ledger.note_failure(ledger.FailedProcess("PlanningError", "Rank 1's log says why.", False, "0", "log/0"))
    ledger.note_failure(ledger.FailedProcess("PlanningError", "It needs more.", True, "1", "log/1"))
    ledger.note_failure(ledger.FailedProcess("exit status 1", "SystemExit: 1", False, None, None))
    ledger.close_ledger()


def test_of_several_ranks_run_repeats_the_cause_and_not_its_result(isolated, capsys):
    isolated(fail_as_two_ranks)
    assert our_lines(capsys.readouterr().err) == ["rank 1 failed (its log is log/1): It needs more."]
