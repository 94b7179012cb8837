import json
import os
import pty
import re
import subprocess
import sys

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from paddle_trainer.cli import main
from paddle_trainer.report.terminal import HEIGHT
from paddle_trainer.trace import records
from paddle_trainer.trace.records import Breakdown, Phases, Usage
from paddle_trainer.units import GIB, MIB, SECOND
from tests.analysis.helpers import stepping
from tests.report import runs
from tests.support.isolation import REPOSITORY
from tests.support.programs import run_python

HOSTILE = "[bold]\x1b[2J\n\x9b\u202e:fire:[/x]"


def show(capsys, folder, *options):
    assert main(["summary", str(folder), *options]) == 0
    return capsys.readouterr().out


def check_tidy(screen, height=HEIGHT):
    lines = screen.splitlines()
    assert len(lines) <= height and max(map(cell_len, lines)) <= 80
    assert all(line.isprintable() and line == line.rstrip() for line in lines)


def on_a_terminal(folder, **changes):
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    command = [sys.executable, "-m", "paddle_trainer", "summary", folder]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=REPOSITORY, env=environment | changes):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output error"):  # noqa: PT012  how a terminal says that it closed
            while True:
                shown += os.read(ours, 65536)
    os.close(ours)
    return shown.decode()


def on_a_device(folder, *, capacity, rss=GIB, ran_out=None):
    def edit(record):
        if isinstance(record, records.Step):
            return replace(record, reserved=Usage(GIB, GIB))
        return replace(record, on_device=ran_out == "device") if isinstance(record, records.Failure) else record

    run = runs.unfinished(runs.training(rss=rss), "out_of_memory") if ran_out else runs.training(rss=rss)
    limits = [records.Limit(kind="physical", bytes=21 * GIB)]
    limits += [records.Limit(kind="device", bytes=capacity)] if capacity else []
    return runs.write(folder, map(edit, run), device="npu:0", limits=limits)


@pytest.mark.parametrize(
    ("run", "first", "has_host"),
    [
        ({"capacity": None}, "unknown on npu:0", True),
        ({"capacity": None, "ran_out": "device"}, "unknown on npu:0", False),
        ({"capacity": 4 * GIB}, "3.00 GiB", True),
        ({"capacity": 4 * GIB, "ran_out": "device"}, "3.00 GiB", False),
        ({"capacity": 4 * GIB, "ran_out": "host"}, "20.00 GiB", True),
        ({"capacity": 4 * GIB, "rss": 20 * GIB}, "1.00 GiB", True),
    ],
)
def test_the_headroom_is_that_of_the_limit_that_matters(tmp_path, capsys, run, first, has_host):
    folder = on_a_device(tmp_path / "run", **run)
    screen = show(capsys, folder)
    assert f"Headroom  {first}" in screen
    assert ("physical memory, on the host" in screen) == has_host
    assert main(["report", str(folder), "-o", str(tmp_path / "page.html")]) == 0
    tile = (tmp_path / "page.html").read_text(encoding="utf-8").partition("Least headroom")[2].partition("Mean step")[0]
    assert first in tile


def test_the_screen_has_every_part(tmp_path, capsys):
    screen = show(capsys, runs.write(tmp_path, runs.training(spikes={7: 800 * MIB})))
    check_tidy(screen, height=26)
    assert "800.0 MiB of tensors at step 7, in backward, batch 4 x 128" in screen
    assert "14.00 GiB free of 16.00 GiB cgroup limit" in screen
    assert re.search(r"activations +600.0 MiB +75% █{8}", screen) and re.search(r"backward +800.0 ms +40%", screen)
    assert re.search(r"blocks.\*.attention \(x2\) +60.0 MiB", screen)


def test_a_remedy_that_two_findings_share_is_shown_once(tmp_path, capsys):
    peak = records.Peak(stage="train", step=20, phase="forward", bytes=2 * GIB, parts=Breakdown(*[0] * 6, 2 * GIB))
    folder = runs.write(tmp_path, [*stepping(20, lambda step: {"live": step * 50 * MIB}), peak])
    screen = show(capsys, folder)
    assert screen.count("Look for tensors") == 1 and "Follow the advice for memory_growth." in screen
    findings = json.loads(show(capsys, folder, "--json"))["findings"]
    assert sum("Look for tensors" in finding["advice"] for finding in findings) == 2


def test_json_has_the_promised_keys(tmp_path, capsys):
    summary = json.loads(show(capsys, runs.write(tmp_path), "--json"))
    assert summary["status"] == "finished" and set(summary["last"]) == {
        "stage",
        "step",
        "phase",
        "seconds_ago",
        "stack",
        "predictor",
        "call",
    }
    assert {"tensor_bytes", "rss_bytes", "stage", "step", "phase"} <= set(summary["peak"])
    assert list(summary["breakdown"]) == list(Breakdown.__struct_fields__)
    assert sum(summary["breakdown"].values()) == summary["peak"]["tensor_bytes"] == runs.PEAK
    assert list(summary["time"]) == list(Phases.__struct_fields__)
    assert {"name", "activation_bytes"} <= set(summary["layers"][0])
    assert {"id", "severity", "message", "advice"} <= set(summary["findings"][0])
    assert {"rank", "status", "peak", "time"} <= set(summary["ranks"][0])


def test_the_manual_names_every_key(tmp_path, capsys):
    summary = json.loads(show(capsys, runs.write(tmp_path), "--json"))
    parts = [summary[key] for key in ("last", "peak", "time_apart", "steps", "settings")]
    parts += [summary[key][0] for key in ("headroom", "layers", "findings", "ranks")]
    manual = (REPOSITORY / "docs" / "summary.md").read_text(encoding="utf-8")
    assert [key for part in (summary, *parts) for key in part if f"`{key}`" not in manual] == []


def test_bounds_overlaps_and_merged_phases_are_shown_for_what_they_are(tmp_path, capsys):
    parts = Breakdown(900 * MIB, 0, 0, 0, 0, 0, -100 * MIB)
    peak = records.Peak(stage="eval", step=20, phase="forward", bytes=800 * MIB, parts=parts)
    run = [*stepping(20, lambda step: {"merged": True}), peak]
    screen = show(capsys, runs.write(tmp_path, run, sources={"tensors": "sampled"}))
    check_tidy(screen)
    assert "at least 800.0 MiB of tensors during evaluation" in screen and re.search(r"other +-100.0 MiB +-12%", screen)
    assert re.search(r"fwd\+backward +1.4 s", screen)


@pytest.mark.parametrize("name", [HOSTILE, "模型" * 200])
def test_names_stay_text_and_in_their_columns(tmp_path, capsys, name):
    run = runs.unfinished(runs.training(layers={name: ("Net", 5, 5)}), "out_of_memory")
    run = [replace(record, layer=name) if isinstance(record, records.Failure) else record for record in run]
    folder = runs.write(tmp_path, run, model=replace(runs.header().model, name=name))
    screen = show(capsys, folder)
    check_tidy(screen)
    assert screen.count(r"[bold]\x1b[2J\n\x9b\u202e:fire:[/x]") == (3 if name == HOSTILE else 0)
    assert json.loads(show(capsys, folder, "--json"))["layers"][0]["name"] == name


def test_many_ranks_with_many_findings_fit_one_screen(tmp_path, capsys):
    def troubled(step):
        size = 13 * GIB + step * 80 * MIB
        return {
            "times": Phases(SECOND, 1, 1, 1, 1),
            "rss": Usage(size, size),
            "live": step * MIB,
            "tokens": 9,
            "padding": 8,
        }

    for rank in range(60):
        run = stepping(20, troubled, spikes={3: GIB} if rank == 41 else None)
        runs.write(tmp_path, runs.unfinished(run, "out_of_memory" if rank == 17 else None), rank=rank, world_size=64)
    screen = show(capsys, tmp_path)
    check_tidy(screen)
    assert "rank 17 failed first" in screen and "on rank 41" in screen and "No trace of 4 ranks: 60, 61, 62" in screen
    assert all(name in screen for name in ("out_of_memory", "memory_growth", "padding_waste", "rank_imbalance"))


@pytest.mark.parametrize("name", ["absent", "", "two\nlines\x1b[2J", "x" * 5000])
def test_a_wrong_path_gets_one_line(tmp_path, capsys, name):
    assert main(["summary", str(tmp_path / name)]) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err[:-1].isprintable()
    assert ("name too long" if len(name) > 255 else "looked for") in output.err


def test_it_needs_neither_paddle_nor_utf_8(tmp_path):
    for package in ("paddle", "paddlenlp", "paddleformers"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    folder = runs.write(tmp_path / "run", runs.training(layers={"模型": ("Net", 5, 5)}))
    done = run_python("-m", "paddle_trainer", "summary", folder, first_on_path=[tmp_path], PYTHONIOENCODING="ascii")
    check_tidy(done.stdout)
    assert (done.returncode, done.stderr) == (0, "") and "###" in done.stdout and r"\u6a21\u578b" in done.stdout


def test_a_terminal_gets_colour_unless_it_declines_and_a_progress_bar_for_a_long_trace(tmp_path):
    colour = re.compile(r"\x1b\[(\d;)?3\dm")
    short = on_a_terminal(runs.write(tmp_path / "short"))
    assert colour.search(short) and "Reading" not in short
    long = on_a_terminal(runs.write(tmp_path / "long", runs.training((runs.STEP,) * 50_000)), NO_COLOR="1")
    assert not colour.search(long) and "Reading" in long


def test_a_scripts_own_file_for_each_rank_does_not_hide_the_trace(tmp_path, capsys):
    runs.write(tmp_path / "trace")
    (tmp_path / "predictions.rank0.jsonl").write_text('{"label": 1}\n')
    assert main(["summary", str(tmp_path)]) == 0 and "finished" in capsys.readouterr().out


@pytest.mark.parametrize("given", ["", "trace"])
def test_a_folder_without_a_trace_points_to_a_run_nearby(tmp_path, capsys, given):
    runs.write(tmp_path / "bert" / "trace")
    assert main(["summary", str(tmp_path / given)]) == 2
    assert f"There is one in {tmp_path / 'bert'}" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "is_split"), [(2, True), (4, False)])
def test_micro_batches_are_named_only_if_they_are_smaller_than_the_batch(tmp_path, capsys, size, is_split):
    start, *rest = runs.training()
    choice = records.MicroBatch(stage="train", step=1, size=size, reason="budget")
    screen = show(capsys, runs.write(tmp_path, [start, choice, *rest]))
    assert (f"micro-batches of {size}" in screen) == is_split
