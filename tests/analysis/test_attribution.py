"""Generated runs in which the nearest suspect is innocent, or the usual advice does not apply."""

import pytest
from msgspec.structs import replace

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from paddle_trainer.trace import records
from paddle_trainer.units import GIB, MIB, MILLISECOND, SECOND
from tests.analysis.helpers import alarms, finding, stepping, summary_of
from tests.report import runs


def remedy_ids(summary, wanted):
    return [remedy.id for remedy in finding(summary, wanted).remedies]


@pytest.mark.parametrize(("compared", "remedy"), [(2, "native_memory"), (0, "keep_less")])
def test_a_container_that_was_seen_not_to_grow_holds_no_leak(tmp_path, compared, remedy):
    data_set = records.Holder(path="train.py:DATA", type="list", count=1000, item="str", host_bytes=200 * MIB)
    run = stepping(40, lambda step: {"rss": records.Usage(GIB + 4 * MIB * step, GIB + 4 * MIB * step)})
    heap = [records.Limits(at=0, step=step, limits=[], heap_free=MIB) for step in (1, 40)]
    summary = summary_of(tmp_path, [records.Holders(step=40, compared=compared, large=[data_set]), *heap, *run])
    assert remedy_ids(summary, "memory_growth") == [remedy]


@pytest.mark.parametrize(
    ("pile_on_host", "device_ran_out", "remedy"),
    [(True, True, "per_device_eval_batch_size"), (True, False, "reduce_logits"), (False, True, "reduce_logits")],
)
def test_predictions_are_blamed_only_where_they_are(tmp_path, pile_on_host, device_ran_out, remedy):
    run = [
        records.StageStart(at=0, stage="eval", step=0),
        records.Predictions(at=1, stage="eval", batches=50, rows=400, row_bytes=8 * MIB, on_host=pile_on_host),
        records.Failure(
            at=2,
            stage="eval",
            step=0,
            phase="forward",
            error="MemoryError",
            cause="out_of_memory",
            on_device=device_ran_out,
            shape=(8, 4096),
            parts=records.Breakdown(MIB, 0, 0, 4 * GIB, 0, 0, 0),
        ),
    ]
    summary = summary_of(tmp_path, run, device="gpu:0", arguments={"eval_accumulation_steps": 2 * pile_on_host})
    assert remedy_ids(summary, "out_of_memory")[0] == remedy


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_callback_in_evaluation_is_held_against_evaluations_time(tmp_path, has_ended):
    def evaluation(name, call):
        calls = [records.Aside(step=0, wall=call, callback="Mine.on_prediction_step")] * 3
        end = records.StageEnd(at=60 * SECOND, stage="eval", step=0, wall=60 * SECOND)
        last = end if has_ended else records.Position(at=60 * SECOND, stage="eval", step=0, phase="forward")
        return summary_of(tmp_path / name, [records.StageStart(at=0, stage="eval", step=0), *calls, last])

    assert "slow_callback" not in alarms(evaluation("quick", 25 * MILLISECOND))
    assert finding(evaluation("slow", 15 * SECOND), "slow_callback").evidence["share"] == pytest.approx(0.75)


@pytest.mark.parametrize(("trainer", "module"), [("paddlenlp", "paddle_trainer,"), ("paddleformers", ".formers,")])
def test_whoever_has_upstreams_arguments_is_told_to_take_ours(tmp_path, capsys, trainer, module):
    model = replace(runs.header().model, has_our_arguments=False)
    main(["summary", str(runs.write(tmp_path, model=model, software={trainer: "1"}))])
    shown = " ".join(capsys.readouterr().out.split())
    assert "micro_batch_size=" in shown and "First import TrainingArguments" in shown and module in shown


def test_uneven_ranks_get_advice_without_a_trainer(tmp_path):
    for rank in (0, 1):
        runs.write(tmp_path, runs.training(peak=runs.PEAK * (rank + 1)), rank=rank, world_size=2, has_trainer=False)
    assert remedy_ids(summarize(tmp_path), "rank_imbalance") == ["shorten_rows"]


def test_a_crash_on_a_full_host_is_not_the_kernels_doing(tmp_path):
    runs.write(tmp_path, runs.unfinished(runs.training(rss=15 * GIB - MIB)), process=runs.dead_process())
    assert "more_memory" in remedy_ids(summarize(tmp_path), "killed")
    (trace,) = tmp_path.iterdir()
    trace.with_suffix(".stacks").write_text("Fatal Python error: Segmentation fault\n")
    assert remedy_ids(summarize(tmp_path), "killed") == ["read_log"]


def test_a_rank_with_a_finding_is_in_the_table_of_many(tmp_path, capsys):
    for rank in range(8):
        runs.write(tmp_path, runs.training(rss=15 * GIB - MIB if rank == 6 else GIB), rank=rank, world_size=8)
    main(["summary", str(tmp_path)])
    assert "\n6      finished" in capsys.readouterr().out


def test_the_gravest_message_is_whole_if_the_screen_has_room(tmp_path, capsys):
    holders = [
        records.Holder(path=f"train.py:{name * 40}", type="list", count=9, item="Tensor", tensor_bytes=GIB)
        for name in "ab"
    ]
    run = [
        replace(record, holders=holders, layer="layers.0." * 20) if isinstance(record, records.Failure) else record
        for record in runs.unfinished(runs.training(), "out_of_memory")
    ]
    message = finding(summary_of(tmp_path, run), "out_of_memory").message
    main(["summary", str(tmp_path)])
    assert len(message) > 6 * 70 and "".join(message.split()) in "".join(capsys.readouterr().out.split())
