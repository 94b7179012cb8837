import itertools
import json
import random
import re
from functools import partial

import pytest
from msgspec.structs import replace
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.report.layer_tree import LayerTree
from paddle_trainer.trace import records
from paddle_trainer.units import GIB, MIB, format_bytes
from tests.report import runs, services
from tests.report.browser import start_chromium, write_report
from tests.report.runs import PEAK, STEP
from tests.trace.test_reader import VERSION_1

HOSTILE = [
    "</script><script>window['broken']=1</script>",
    "<img src=x onerror=window['broken']=1>",
    "<a href='http://localhost:1'>link</a><b>bold</b><br>",
    "&lt;b&gt; %{label} {{7*7}} $x$ 层 <!--",
]


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


def chart_data(path):
    return json.loads(re.search(r'id="charts">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


def test_a_real_run_shows_the_figures_of_its_summary_wide_and_narrow(open_report):
    page, summary = open_report(VERSION_1), summarize(VERSION_1)
    assert page.evaluate("document.querySelector('main > section').id") == "findings"
    assert summary.findings[0].id == "out_of_memory"
    assert page.texts(".finding p") == [text for one in summary.findings for text in (one.message, one.advice)]
    assert page.texts(".tile b")[:2] == [format_bytes(summary.peak.tensor_bytes), format_bytes(summary.peak.rss_bytes)]
    assert format_bytes(summary.breakdown.activations) in page.texts(".breakdown td")
    assert format_bytes(summary.peak.tensor_bytes) in page.texts("#memory-chart .annotation-text")
    assert {"Evaluation", "▼Checkpoint saved", "Loader workers"} <= set(page.texts("#memory-legend span"))
    assert "per_device_train_batch_size" in page.texts("#settings dt")
    page.resize(360)
    page.wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)


def test_dragging_zooms_and_the_buttons_rescale(open_report, tmp_path):
    page = open_report(runs.write(tmp_path, runs.training(eval_every=10)))
    extent = partial(page.extent, "memory")
    assert extent("xaxis") == [0, 3]
    width = page.place_of("memory", 2)[0] - page.place_of("memory", 1.5)[0]
    page.mouse_at("memory", 1.5).click_and_hold().move_by_offset(width, 0).release().perform()
    assert extent("xaxis") == pytest.approx([1.5, 2], abs=0.01)
    page.mouse_at("memory", 1.7).double_click().perform()
    assert extent("xaxis") == [0, 3]
    page.find("#memory-in").click()
    assert extent("xaxis") != [0, 3]
    page.find("#memory-reset").click()
    assert extent("xaxis") == [0, 3]

    assert extent("yaxis3")[1] < 2048 and page.curve("Limit")[0] == 15 * 1024
    page.find("#to-limit").click()
    assert extent("yaxis3")[1] > 15 * 1024


def test_the_pointer_gives_the_step_under_it_and_the_axis_has_steps(open_report, tmp_path):
    page = open_report(runs.write(tmp_path, runs.training(spikes={7: 500 * MIB}, eval_every=10)))
    for step in range(1, 21):
        start = (step - 1) / 10 + 0.5 * (step > 10)
        assert [page.point_at("memory", start + part)[0] for part in (0.01, 0.09)] == [f"Step {step}"] * 2
    assert "Tensor peak 500.00 MiB" in page.point_at("memory", 0.61)
    assert page.point_at("memory", 1.1)[::2] == ["Evaluation after step 10", "Tensor peak 250.00 MiB"]
    assert page.point_at("time", 6.6)[:3] == ["Step 7", "Data 10.00 ms", "Forward 30.00 ms"]
    assert {"0.5 sstep 5", "2 sstep 15"} <= set(page.texts("#memory-chart .xtick"))


def test_the_keyboard_reaches_every_figure(open_report, tmp_path):
    page = open_report(runs.write(tmp_path, runs.training(spikes={19: 500 * MIB})))
    page.find("#memory-reset").send_keys(Keys.TAB, "+" * 25)
    start, end = page.extent("memory")
    assert end - start == pytest.approx(2e-6)
    ActionChains(page.driver).send_keys(Keys.ESCAPE, Keys.END, Keys.LEFT, "++").perform()
    assert page.texts("#memory-readout > *")[:3] == ["Step 19", "At 1.90 s", "Tensor peak 500.00 MiB"]
    assert page.evaluate("byId('memory-chart').layout.xaxis.range") == pytest.approx([1.5, 2])
    ActionChains(page.driver).send_keys(Keys.HOME).perform()
    assert page.evaluate("byId('memory-chart').layout.xaxis.range") == pytest.approx([0, 0.5])
    ActionChains(page.driver).send_keys("+" * 25).perform()
    assert page.extent("memory") == pytest.approx([0, 0.1])
    ActionChains(page.driver).send_keys(Keys.ESCAPE).perform()
    assert page.evaluate("byId('memory-chart').layout.xaxis.range") == [0, 2]

    assert page.table("memory")[19] == ["Step 19", "1.90 s", "500.00 MiB", "200.00 MiB", "1,024.00 MiB"]
    assert page.table("time")[20] == ["Step 20", "10.00 ms", "30.00 ms", "40.00 ms", "10.00 ms", "10.00 ms"]
    assert ["head", "Linear", "20.0 MiB", "1.0 MiB", "20.0 ms"] in page.table("layer")
    page.find("#layer-figures tbody tr:nth-child(3) button").send_keys(Keys.ENTER)
    assert page.texts("#layer-path button") == ["Net", "Block ×2"]  # noqa: RUF001


def eventful():
    """A save, a smaller micro-batch and a stall, and then an OOM."""
    stack = [records.Stack(name="main", frames=[records.Frame(file="/job/data.py", line=41, function="read_image")])]
    for record in runs.unfinished(runs.training([STEP] * 11 + [10 * STEP] + [STEP] * 8), "out_of_memory"):
        step = record.step if isinstance(record, records.Step) else None
        if step == 8:
            yield records.MicroBatch(stage="train", step=8, size=2, reason="out_of_memory", loss_chunk_size=64)
        if step == 12:
            stall = records.Stall(at=15 * STEP, since=11 * STEP, stage="train", step=12, phase="data", threads=stack)
            yield from (stall, replace(stall, at=20 * STEP, has_ended=True))
        yield record
        if step == 5:
            yield records.Checkpoint(at=record.at + 1000, step=5, wall=1000, tensors=records.Usage(MIB, MIB))


def test_saves_sizes_stalls_and_failures_are_marked_where_they_happened(open_report, tmp_path):
    page = open_report(runs.write(tmp_path, eventful()))
    marks = page.evaluate(
        "byId('memory-chart').data.filter((one) => one.mode === 'text').map((one) => [one.name, ...one.x])"
    )
    assert {name: round(x, 2) for name, x in marks} == {
        "Checkpoint saved": 0.5,
        "Micro-batch change": 0.8,
        "Stall": 1.55,
        "Failure": 2.9,
    }
    assert (
        page.point_at("memory", 0.75)[-1]
        == "Event Micro-batches of 2 samples from step 8, loss_chunk_size=64, after an OOM"
    )
    assert page.point_at("memory", 1.5)[-1] == "Event Stalled for 900.0 ms at step 12, while loading data"
    assert page.table("memory")[-1][-1] == "Out of memory at step 21, in forward"


def test_a_run_killed_in_a_stall_shows_its_stack(open_report, tmp_path):
    frames = [records.Frame(file="/job/data.py", line=41, function="read_image")]
    threads = [records.Stack(name="main", frames=frames)]
    stall = records.Stall(at=90 * STEP, since=21 * STEP, stage="train", step=21, phase="backward", threads=threads)
    page = open_report(runs.write(tmp_path, [*runs.unfinished(runs.training()), stall], process=runs.dead_process()))
    assert page.find("#stack li").text == "read_image data.py:41"
    assert page.point_at("memory", 5)[-1] == (
        "Event Stalled for 6.9 s at step 21, in backward. Killed at step 21, in backward"
    )


def test_a_leak_lists_its_holders_and_no_id_is_left_in_the_prose(open_report, tmp_path):
    holder = records.Holder(
        path="History.values", type="list", count=40, item="Tensor", tensor_bytes=4000 * MIB, added=1
    )
    leaking = [
        replace(record, live=100 * MIB * record.step) if isinstance(record, records.Step) else record
        for record in runs.training([STEP] * 40)
    ]
    run = runs.write(
        tmp_path, [records.Holders(step=40, compared=2, grown=[holder]), *runs.unfinished(leaking, "out_of_memory")]
    )
    page = open_report(run)
    assert page.texts(".holders tbody tr > *")[-3:] == ["History.values", "40", "3.91 GiB"]
    prose = page.find("#findings").text
    assert "Follow the advice for Out of memory." in prose
    assert not [finding.id for finding in summarize(run).findings if finding.id in prose]


def test_an_untimed_step_has_a_bar_and_the_tensor_line_lies_on_the_reserved_one(open_report, tmp_path):
    run = [
        replace(record, reserved=records.Usage(PEAK, PEAK)) if isinstance(record, records.Step) else record
        for record in runs.timed_late(runs.training())
        if not (isinstance(record, records.Timing) and record.step == 7)
    ]
    page = open_report(runs.write(tmp_path, run))
    assert page.point_at("time", 7) == ["Step 7", "Not timed by phase 100.00 ms"]
    assert page.evaluate("byId('time-chart').data.at(-1).y.slice(5, 8)") == [None, 100, None]
    assert "only their whole time" in page.find("#time-note").text
    drawn = page.evaluate("byId('memory-chart').data.slice(0, 2).map((trace) => [trace.name, trace.line.width])")
    assert drawn == [["Reserved", 4], ["Tensor peak", 1.75]]


def two_ranks(folder):
    runs.write(folder, runs.training(peak=2 * PEAK), rank=0, world_size=2)
    return runs.write(folder, rank=1, world_size=2)


def test_another_rank_keeps_the_zoom_brings_its_breakdown_and_survives_back(open_report, tmp_path):
    page = open_report(two_ranks(tmp_path))
    page.find("#memory-in").click()
    Select(page.find("#rank")).select_by_visible_text("Rank 1")
    assert page.evaluate("byId('memory-chart').layout.xaxis.range") == [0.5, 1.5]
    breakdown = page.find("#shares > :not([hidden]) .breakdown").text
    assert "rank 1" in breakdown and "Activations 200.0 MiB" in " ".join(breakdown.split())
    page.driver.get("about:blank")
    page.driver.back()
    chosen = Select(page.find("#rank")).first_selected_option.text
    assert max(page.curve("Tensor peak")) == {"Rank 0": 800, "Rank 1": 400}[chosen]


def test_on_a_phone_a_swipe_scrolls_and_nothing_is_clipped_or_overprinted(open_report, tmp_path):
    page = open_report(two_ranks(tmp_path))
    page.resize(390, height=800, is_phone=True)
    page.wait_until(lambda: page.evaluate("byId('memory-chart')._fullLayout.width") < 390)
    page.evaluate("byId('memory-chart').scrollIntoView({block: 'center'})")
    before = page.evaluate("scrollY")
    page.swipe(200, 450, up=150)
    page.wait_until(lambda: page.evaluate("scrollY") > before + 100)
    assert page.evaluate("byId('memory-chart').layout.xaxis.range") == [0, 2]

    titles = page.boxes("#memory-chart :is(.annotation-text, .xtick)")
    for one, other in itertools.combinations(titles, 2):
        apart = (
            max(one[low], other[low]) >= min(one[high], other[high])
            for low, high in (("left", "right"), ("top", "bottom"))
        )
        assert any(apart)
    highest, half = page.boxes("#ranks td:nth-child(5) i")
    assert highest["right"] < 390 and half["width"] == pytest.approx(highest["width"] / 2, abs=1)
    page.evaluate("openLayer(view.rank.layers.length - 1)")
    assert page.find("#layer-path").text.split() == ["Net", "Block", "×2", "attention", "×2"]  # noqa: RUF001


def test_a_click_opens_a_layer(open_report, tmp_path):
    page = open_report(runs.write(tmp_path))
    whole = page.layer_box("Net").size["width"]
    assert page.layer_box("Block ×280.0 MiB").size["width"] == pytest.approx(0.8 * whole, abs=3)  # noqa: RUF001
    ActionChains(page.driver, duration=50).move_to_element(page.layer_box("Block")).click().perform()
    page.wait_until(lambda: page.layer_box("head") is None)
    assert page.layer_box("attention").size["width"] == pytest.approx(0.75 * whole, abs=whole / 20)
    page.find("#layer-figure [value=parameters]").click()  # whose parts add up to more than the whole
    assert page.texts("#layer-chart .slice .line")[1::2] == ["2.0 MiB", "2.0 MiB"]


def test_hostile_names_stay_text(open_report, tmp_path):
    everything = " ".join(HOSTILE)
    layers = {"": ("Net", 0, 100)} | {name: (name, 25, 25) for name in HOSTILE}
    *body, end = runs.training(layers=layers)
    body += [
        records.StageStart(at=0, stage=HOSTILE[2], step=0),
        records.StageEnd(at=end.at, stage=HOSTILE[2], step=0, wall=end.at),
        records.Note(topic=everything, message=everything),
        records.Failure(at=end.at, stage="train", step=1, phase=everything, error=everything, cause="out_of_memory"),
    ]
    usual = runs.header()
    for rank in range(2):
        runs.write(
            tmp_path,
            [*body, end],
            rank=rank,
            world_size=2,
            run=everything,
            device_name=everything,
            model=replace(usual.model, name=everything),
            process=replace(usual.process, host=everything),
            software={everything: everything},
        )
    page = open_report(tmp_path)
    assert page.driver.title == f"{everything} · {everything}"
    for selector in ("h1", ".facts", "#settings dt", "#settings dd", "#settings .note", "#ranks td"):
        assert any(everything in text for text in page.texts(selector)), selector
    assert set(HOSTILE) <= set(page.texts("#layer-chart .slice .line"))
    assert HOSTILE[2] in page.texts("#memory-chart .bartext")
    for name in HOSTILE:
        ActionChains(page.driver, duration=0).move_to_element(page.layer_box(name)).perform()
        page.wait_until(lambda name=name: name in page.texts("#layer-chart .hovertext .line"))
    assert page.evaluate("[window.broken, document.querySelectorAll('main :is(a, img, script)').length]") == [None, 0]


def test_each_rank_has_a_row_and_can_be_charted(open_report, tmp_path):
    runs.write(tmp_path, rank=0, world_size=4)
    runs.write(tmp_path, runs.training(peak=2 * PEAK), rank=1, world_size=4)
    runs.write(tmp_path, runs.unfinished(runs.training(peak=PEAK + MIB), "out_of_memory"), rank=3, world_size=4)
    page = open_report(tmp_path)
    assert page.texts("#ranks tbody td:nth-child(4)") == ["400.0 MiB", "800.0 MiB", "401.0 MiB"]
    assert page.texts("#ranks tbody td:nth-child(3)") == ["finished", "finished", "out of memory failed first"]
    assert page.find("header .note").text == "No trace was read for 1 of the ranks: 2"
    assert max(page.curve("Tensor peak")) == 800
    Select(page.find("#rank")).select_by_visible_text("Rank 3")
    assert max(page.curve("Tensor peak")) == 401


@pytest.mark.parametrize("run", [[], list(runs.training([STEP], peak=None))], ids=["header alone", "no tensors"])
def test_what_was_not_measured_is_not_shown_as_zero(open_report, tmp_path, run):
    page = open_report(runs.write(tmp_path, run))
    assert page.texts(".tile b")[0] == "n/a"
    assert "not measured" in page.find(".breakdown").text and "not measured" in page.find("#layers").text


def test_a_long_run_stays_small_and_keeps_its_spike(tmp_path):
    noise = random.Random(0)
    spikes = {step: PEAK + noise.randrange(MIB) for step in range(1, 12_000)} | {7777: GIB}
    path = write_report(runs.write(tmp_path, runs.training([STEP] * 12_000, spikes=spikes)), tmp_path)
    (rank,) = chart_data(path)["ranks"]
    peaks = rank["memory"]["panels"]["tensors"]["curves"]["peak"]
    assert len(peaks["y"]) <= 4001 and max(zip(peaks["y"], peaks["step"], strict=True)) == (1024, 7777)
    assert path.stat().st_size < 10_000_000


def test_among_many_ranks_the_highest_and_the_first_to_fail_are_charted(tmp_path):
    special = {17: runs.training(peak=GIB), 13: runs.unfinished(runs.training(), "out_of_memory")}
    for rank in range(20):
        runs.write(tmp_path, special.get(rank), rank=rank, world_size=20)
    charted = [rank["rank"] for rank in chart_data(write_report(tmp_path, tmp_path))["ranks"]]
    assert charted[:2] == [17, 13] and len(set(charted)) == 8


def test_numbered_layers_of_different_types_keep_their_own_sublayers(tmp_path):
    kinds = {"": "Net", "0": "Dense", "1": "Sparse", "2": "Dense", "0.w": "Linear", "1.w": "Linear", "2.w": "Linear"}
    layers = {name: (kind, 1, 1) for name, kind in kinds.items()}
    nodes = LayerTree(summarize(runs.write(tmp_path, runs.training(layers=layers))).layers).nodes
    tree = [(nodes[node.parent].label, node.label, node.layer.count) for node in nodes[1:]]
    assert tree == [("Net", "Dense", 2), ("Net", "Sparse", 1), ("Dense", "w", 2), ("Sparse", "w", 1)]


def test_a_service_has_its_predictors_and_its_levels_in_place_of_steps(open_report, tmp_path):
    predictors = [services.predictor(name, overlapped=5) for name in HOSTILE]
    record = services.calls(*predictors, reserved=GIB, out_of_memory=services.failed_call(HOSTILE[1]))
    page = open_report(services.write(tmp_path / "run", services.serving(record), device="gpu:0"))
    assert page.texts("#predictors th b") == HOSTILE and page.evaluate("window.broken") is None
    row = " ".join(page.texts("#predictors tbody tr")[0].split())
    assert "5 overlapped 3 10.0 ms 30.0 ms 200.0 ms 80.0 MiB in call 71 1 x 3 x 300 x 400" in row
    assert page.curve("Tensor peak") == [20, 20, 20, 90, 20, 20, 20] and set(page.curve("Reserved")) == {1024}
    assert set(page.curve("Resident")) == {1024}

    page.find("#memory-frame").send_keys(*[Keys.ARROW_RIGHT] * 4)
    assert re.match(r"Call 71.*Tensor peak 90.00 MiB.*peaked in call 71 of </script>", page.texts("#memory-readout")[0])
    page.find("#memory-frame").send_keys(Keys.ARROW_RIGHT)
    readout = page.texts("#memory-readout")[0]
    assert readout.startswith("Calls 72 to 200") and readout.endswith(f"Out of memory in call 99 of {HOSTILE[1]}")
    assert not services.OF_TRAINING.search(page.find("main").text)
    page.resize(360, is_phone=True)
    page.wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") == 360)
    assert page.evaluate("document.querySelector('#predictors .scroll').scrollWidth") < 360


def test_training_lists_its_predictors_and_keeps_its_steps(open_report, tmp_path):
    *body, end = runs.training()
    page = open_report(runs.write(tmp_path / "run", [*body, services.calls(), end]))
    assert page.texts("#predictors th b") == ["det"] and page.find("#steps").is_displayed()
    assert max(page.curve("Tensor peak")) == PEAK / MIB
