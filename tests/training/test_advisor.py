"""The table at the end of training, and its agreement with the log, the metrics and the trace."""

import os
import sys

import paddle
import pytest
from msgspec.structs import astuple

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from paddle_trainer.units import MIB
from tests.report import runs
from tests.support import models, stack
from tests.support.ranks import start_ranks
from tests.support.training import callback, keep_logs, make_trainer, step_logs


def train_with_one_long_row(folder):
    logs, rows = [], models.causal_rows(24, 16).rows
    rows[13] = models.causal_rows(1, 200).rows[0]
    lengths = []
    watch = callback(
        on_load_data_end=lambda state, inputs, **_: lengths.append(inputs["input_ids"].shape[1]),
        on_train_end=lambda *_, **__: print("the metrics are logged", file=sys.stderr),
    )
    trainer = make_trainer(folder, models.llama(), models.Rows(rows), callbacks=[keep_logs(logs), watch], max_steps=6)
    return trainer.train().metrics, step_logs(logs), lengths.index(200) + 1


@pytest.mark.parametrize("where", ["isolated", "on_device"])
def test_the_log_the_metrics_the_table_and_the_summary_agree(request, tmp_path, capsys, where):
    metrics, logs, long_step = request.getfixturevalue(where)(train_with_one_long_row, tmp_path)
    table = capsys.readouterr().err.partition("the metrics are logged\n")[2]
    summary = summarize(tmp_path)
    peak = summary.peak
    assert (peak.step, peak.batch_shape) == (long_step, (4, 200))
    assert peak.tensor_bytes == metrics["train_mem_tensor_peak"] == sum(astuple(summary.breakdown))
    assert (peak.rss_bytes, peak.reserved_bytes) == (
        metrics["train_mem_cpu_peak"],
        metrics.get("train_mem_reserved_peak"),
    )
    assert logs[long_step - 1][f"{peak.phase}_peak_mib"] == round(peak.tensor_bytes / MIB, 1)
    assert summary.steps.seconds_per_step * 6 == pytest.approx(sum(log["batch_time"] for log in logs), rel=0.001)
    if where == "isolated":
        assert summary.time.forward == pytest.approx(sum(log["forward_time"] for log in logs), rel=0.001)
    main(["summary", str(tmp_path)])
    assert table == capsys.readouterr().out


def train_and_resume(folder):
    logs = []
    for steps, checkpoint in ((4, None), (7, str(folder / "checkpoint-4"))):
        logs.clear()
        with paddle.utils.unique_name.guard():
            saving = {"save_strategy": "steps", "save_steps": 4}
            rows = models.causal_rows(64, 16)
            make_trainer(folder, models.llama(), rows, callbacks=[keep_logs(logs)], max_steps=steps, **saving).train(
                checkpoint
            )
    return sum(log["batch_time"] for log in step_logs(logs))


@stack.needs_paddlenlp
def test_after_a_resume_rates_count_only_the_new_steps_and_the_earlier_trace_is_kept(isolated, tmp_path):
    seconds = isolated(train_and_resume, tmp_path)
    steps = summarize(tmp_path).steps
    assert (steps.count, steps.first, steps.last) == (3, 5, 7)
    assert steps.seconds_per_step == pytest.approx(seconds / 3, rel=0.001)
    assert steps.tokens_per_second == pytest.approx(3 * 4 * 16 / seconds, rel=0.001)
    assert sorted(summarize(path).steps.first for path in (tmp_path / "trace").iterdir()) == [1, 5]


def train(folder, **arguments):
    return make_trainer(folder, **arguments).train().global_step


def test_the_table_needs_no_trace_file(isolated, tmp_path, capsys):
    (tmp_path / "file").touch()
    isolated(train, tmp_path, trace_dir=str(tmp_path / "file" / "trace"))
    printed = capsys.readouterr()
    assert "Tensors at the peak" in printed.err and "Tensors at the peak" not in printed.out


def test_there_is_no_table_without_tracing(isolated, tmp_path, capsys):
    isolated(train, tmp_path, skip_memory_metrics=True)
    assert "Tensors at the peak" not in capsys.readouterr().err


@stack.needs_paddlenlp
def test_only_rank_0_prints_the_table(start_child, tmp_path):
    first, second = ranks = start_ranks(start_child, train, tmp_path)
    assert [rank.result() for rank in ranks] == [4, 4]
    assert "This is rank 0 alone, of 2." in first.stderr and "Tensors at the peak" not in second.output


def train_with_a_broken_digest(folder):
    from paddle_trainer.analysis.digest import Digest

    Digest.settle = lambda self: 1 / 0
    return train(folder)


@pytest.mark.usefixtures("faults_only_warn")
def test_a_fault_in_the_advisor_costs_one_warning_and_nothing_of_the_trace(isolated, tmp_path, capsys):
    assert isolated(train_with_a_broken_digest, tmp_path) == 4
    assert capsys.readouterr().err.count("Tracing failed") == 1
    assert (summarize(tmp_path).status, summarize(tmp_path).steps.count) == ("finished", 4)


def show_the_table_on(kind, folder):
    from paddle_trainer.analysis.digest import Digest
    from paddle_trainer.session.advisor import print_run

    reader, writer = os.pipe()
    os.close(reader)
    with open(folder / "file", "w") as closed:  # noqa: PTH123
        pass
    sys.stderr = {"none": None, "closed": closed, "broken pipe": os.fdopen(writer, "w")}[kind]
    try:
        print_run(Digest(runs.header()))
    finally:
        sys.stderr = sys.__stderr__
    print("went on")


@pytest.mark.parametrize("kind", ["none", "closed", "broken pipe"])
def test_the_script_goes_on_without_a_standard_error(isolated, tmp_path, capsys, kind):
    isolated(show_the_table_on, kind, tmp_path)
    assert capsys.readouterr().out == "went on\n"
