import gc
import json
import time

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from paddle_trainer.cli import main
from paddle_trainer.units import MIB
from tests.report import runs
from tests.report.runs import LAYERS, PEAK, RSS, STEP, training, unfinished

MEMORY, TIME = "--max-memory-increase", "--max-time-increase"


@pytest.fixture
def compare(tmp_path, capsys):
    """Compares the folders a and b, after writing any runs given. Returns the exit status and the JSON."""

    def run(*flags, **sides):
        for name, records in sides.items():
            runs.write(tmp_path / name, records)
        capsys.readouterr()
        status = main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json", *map(str, flags)])
        printed = capsys.readouterr()
        assert bool(printed.err) == (status == 2)
        return status, json.loads(printed.out)

    return run


def verdicts(result):
    status, figures = result
    return status, [check["verdict"] for check in figures["checks"]]


def test_arguments_that_format_1_0_did_not_keep_are_no_difference(compare, tmp_path):
    runs.write(tmp_path / "a", version=(1, 0), arguments={"max_steps": 20, "bf16": False})
    newer = {"max_steps": 20, "bf16": True, "micro_batch_size": 2, "learning_rate": 0.1}
    runs.write(tmp_path / "b", version=(1, 1), arguments=newer)
    _, figures = compare()
    assert figures["settings"].keys() == {"bf16", "micro_batch_size"}
    assert "A has a trace of format 1.0" in figures["notes"][0]


def test_it_shows_what_changed(compare, tmp_path):
    wider = LAYERS | {f"blocks.{n}.attention": ("Attention", 80, 80) for n in range(2)} | {"new": ("Linear", 1, 1)}
    arguments = {"per_device_train_batch_size": 8, "recompute": False}
    runs.write(tmp_path / "b", training([2 * STEP] * 20, peak=PEAK + 100 * MIB, layers=wider), arguments=arguments)
    status, figures = compare(a=training())
    assert status == 0 and figures["checks"] == []
    assert figures["settings"] == {
        "per_device_train_batch_size": {"a": 4, "b": 8},
        "recompute": {"a": None, "b": False},
    }
    assert figures["peak"]["tensor_bytes"] == {"a": PEAK, "b": PEAK + 100 * MIB, "percent": 25}
    assert [name for name, change in figures["breakdown"].items() if change["a"] != change["b"]] == ["activations"]
    assert list(figures["layers"].items()) == [
        ("blocks.*.attention", {"a": 60 * MIB, "b": 160 * MIB, "percent": pytest.approx(500 / 3)}),
        ("new", {"a": None, "b": MIB, "percent": None}),
    ]
    assert figures["time"]["step"] == {"a": 0.1, "b": 0.2, "percent": 100}
    assert figures["time"]["backward"] == {"a": 0.04, "b": 0.08, "percent": 100}
    assert "4 samples a device in A and 8 in B" in figures["notes"][0]


@pytest.mark.parametrize(
    ("b", "limit", "expected"),
    [
        ({}, 0, (0, ["ok", "ok"])),
        ({"peak": PEAK + 1}, 0, (1, ["regression", "ok"])),
        ({"peak": PEAK + 40 * MIB}, "10%", (0, ["ok", "ok"])),
        ({"peak": PEAK + 41 * MIB}, 10, (1, ["regression", "ok"])),
        ({"peak": PEAK - MIB, "rss": RSS + 20 * MIB}, 0, (0, ["ok", "noise"])),
        ({"rss": 2 * RSS}, 10, (1, ["ok", "regression"])),
        ({"peak": None}, 10, (2, ["unknown", "ok"])),
        ({"rss": None}, 10, (2, ["ok", "unknown"])),
        ({"peak": None, "rss": 2 * RSS}, 10, (1, ["unknown", "regression"])),
    ],
)
def test_the_memory_threshold(compare, b, limit, expected):
    assert verdicts(compare(MEMORY, limit, a=training(), b=training(**b))) == expected


def test_where_tensors_are_never_counted_the_process_decides_and_that_is_said(compare):
    status, figures = compare(MEMORY, 5, a=training(peak=None), b=training(peak=None))
    assert (status, [check["figure"] for check in figures["checks"]]) == (0, ["rss_bytes"])
    assert "Tensors were measured in neither run." in figures["notes"]
    nothing = list(training(peak=None, rss=None))
    assert verdicts(compare(MEMORY, 5, a=nothing, b=nothing)) == (2, ["unknown"])


def test_a_lower_bound_is_not_held_against_an_exact_peak(compare, tmp_path):
    runs.write(tmp_path / "b", sources={"tensors": "sampled"})
    assert verdicts(compare(MEMORY, 5, a=training())) == (2, ["unknown", "ok"])


@pytest.mark.parametrize(
    ("walls", "expected"),
    [
        ([1.0] * 20, (0, ["ok"])),
        ([1.2] * 20, (1, ["regression"])),
        ([1.2] * 6, (1, ["regression"])),
        ([1.0] * 5, (2, ["unknown"])),
        ([50, 20, 5] + [1.0] * 5, (0, ["ok"])),
        ([9] * 30 + [1.0] * 170, (0, ["ok"])),
        ([1.0] * 10 + [100] + [1.0] * 9, (0, ["ok"])),
        ([1, 1, 1, 0.5, 2, 1.5, 0.6, 1.4], (0, ["noise"])),
        (([1.0] * 9 + [5]) * 20, (1, ["regression"])),
    ],
    ids=["same", "slower", "short", "too short", "warm-up", "long warm-up", "one stall", "erratic", "regular stalls"],
)
@pytest.mark.parametrize("as_written", [list, runs.timed_late])
def test_the_time_threshold(compare, walls, expected, as_written):
    b = as_written(training([int(wall * STEP) for wall in walls]))
    assert verdicts(compare(TIME, 10, a=training(), b=b)) == expected


def test_the_step_that_measures_layers_is_left_out(compare):
    b = training([STEP] * 4 + [9 * STEP] + [STEP] * 2, layer_step=5)
    assert compare(a=training(), b=b)[1]["b"]["steady_steps"] == 3


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (training(), unfinished(training(peak=PEAK - MIB), "out_of_memory"), (1, ["regression", "unknown"])),
        (training(), unfinished(training(), "error"), (2, ["unknown", "unknown"])),
        (training(), unfinished(training()), (2, ["unknown", "unknown"])),
        (unfinished(training()), training(), (2, ["unknown", "unknown"])),
    ],
    ids=["out of memory", "failed", "killed", "baseline killed"],
)
def test_a_run_that_did_not_finish_never_passes(compare, a, b, expected):
    assert verdicts(compare(MEMORY, 5, TIME, 5, a=a, b=b)) == expected
    assert compare()[0] == 0


def test_the_worst_rank_decides_and_a_missing_one_is_not_passed_over(compare, tmp_path):
    for rank in range(3):
        runs.write(tmp_path / "a", rank=rank, world_size=3)
    runs.write(tmp_path / "b", rank=0, world_size=3)
    assert verdicts(compare(MEMORY, 5, TIME, 5)) == (2, ["unknown", "unknown"])
    assert main(["compare", *(str(tmp_path / name / "generated.rank0.jsonl") for name in "ab"), MEMORY, "5"]) == 0

    runs.write(tmp_path / "b", training(peak=2 * PEAK), rank=1, world_size=3)
    runs.write(tmp_path / "b", training([2 * STEP] * 20, rss=2 * RSS), rank=2, world_size=3)
    assert verdicts(compare(MEMORY, 5, TIME, 5)) == (1, ["regression"] * 3)


@pytest.mark.parametrize("limit", ["-1", "nan", "inf", "5 GiB", "1,5", ""])
def test_a_limit_that_is_no_percentage_is_refused(capsys, limit):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "a", "b", f"{TIME}={limit}"])
    assert "is not a percentage" in capsys.readouterr().err


def test_a_wrong_path_gets_one_line(tmp_path, capsys):
    assert main(["compare", str(runs.write(tmp_path)), "nowhere"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("paddle-trainer: No trace at nowhere")


def test_the_screen_fits_80_columns_and_names_stay_text(tmp_path, capsys):
    name = "[red]层\x1b[2J\n" * 20
    model = replace(runs.header().model, name=name)
    b = training([1000 * STEP] * 20, peak=2 * PEAK, layers=LAYERS | {name: ("Linear", 7, 7)})
    runs.write(tmp_path / "b", b, run=name, model=model, arguments={name: 1})
    assert main(["compare", str(runs.write(tmp_path / "a")), str(tmp_path / "b"), MEMORY, "5"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)
    assert any("[red]层\\x1b[2J" in line for line in lines)
    assert "tensors 400.0 MiB 800.0 MiB +400.0 MiB +100.0%" in [" ".join(line.split()) for line in lines]
    assert "Regression  The tensor peak changed by +100.00%, over the limit of 5%." in lines


def train_three(folder):
    from tests.support import training as rig

    kept = []
    plants = {"a": lambda: None, "same": lambda: None, "b": lambda: (kept.append(rig.tensor_of(1)), time.sleep(0.05))}
    for name, action in plants.items():
        rig.make_trainer(folder / name, rig.PlantedMlp(in_forward=action), max_steps=14).train()
        gc.collect()


def test_on_real_runs_a_planted_leak_and_delay_are_caught_and_a_repeat_is_not(isolated, compare, tmp_path):
    isolated(train_three, tmp_path)
    status, figures = compare(MEMORY, 5)
    peak = figures["peak"]["tensor_bytes"]
    assert status == 1 and peak["b"] - peak["a"] == pytest.approx(14 * MIB, rel=0.01)
    assert figures["time"]["forward"]["b"] >= 0.05
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "same"), MEMORY, "0"]) == 0
