import json
import random
import re

import pytest
from msgspec.structs import replace
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from paddle_trainer.report.charts import layer_chart
from paddle_trainer.trace import records
from paddle_trainer.units import GIB, MIB, format_bytes
from tests.report import runs
from tests.report.browser import Page, start_chromium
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


def write_report(run, folder):
    assert main(["report", str(run), "-o", str(folder / "report.html")]) == 0
    return folder / "report.html"


@pytest.fixture
def open_report(chromium, tmp_path):
    """Each page must also end its test with a clean console, and having asked for nothing."""
    pages = []

    def open_page(run):
        pages.append(Page(chromium, write_report(run, tmp_path)))
        return pages[-1]

    yield open_page
    for page in pages:
        assert page.problems() == []


def chart_data(path):
    return json.loads(re.search(r'id="charts">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


def curve(page, name):
    return page.evaluate(f"byId('memory-chart').data.find((trace) => trace.name === '{name}').y")


def layer_box(page, label):
    slices = "[...document.querySelectorAll('#layer-chart .slice')]"
    return page.evaluate(f"{slices}.find((node) => node.textContent.includes({json.dumps(label)}))?.firstChild")


def test_a_real_run_shows_the_figures_of_its_summary_wide_and_narrow(open_report):
    page, summary = open_report(VERSION_1), summarize(VERSION_1)
    assert page.evaluate("document.querySelector('main > section').id") == "findings"
    assert summary.findings[0].id == "out_of_memory"
    assert page.texts(".finding p") == [text for one in summary.findings for text in (one.message, one.advice)]
    assert page.texts(".tile b")[:2] == [format_bytes(summary.peak.tensor_bytes), format_bytes(summary.peak.rss_bytes)]
    assert format_bytes(summary.breakdown.activations) in page.texts("#breakdown td")
    assert format_bytes(summary.peak.tensor_bytes) in page.texts("#memory-chart .annotation-text")
    assert {"Eval", "Checkpoint", "Loader workers"} <= set(page.texts("#memory-legend span"))
    assert "per_device_train_batch_size" in page.texts("#settings dt")
    page.resize(360)
    page.wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)


def test_dragging_zooms_and_the_buttons_rescale(open_report, tmp_path):
    page = open_report(runs.write(tmp_path, runs.training(eval_every=10)))

    def extent(axis):
        return page.evaluate(f"byId('memory-chart')._fullLayout.{axis}.range")

    assert extent("xaxis") == [0, 3]
    plot = page.find("#memory-chart .draglayer .xy2 .nsewdrag")
    drag = ActionChains(page.driver, duration=50).move_to_element(plot).click_and_hold()
    drag.move_by_offset(100, 0).move_by_offset(100, 0).release().perform()
    page.wait_until(lambda: extent("xaxis") != [0, 3])
    assert extent("xaxis") == pytest.approx([1.5, 1.5 + 3 * 200 / plot.size["width"]], abs=0.02)
    page.find("#memory-reset").click()
    assert extent("xaxis") == [0, 3]

    assert extent("yaxis3")[1] < 2048 and curve(page, "Limit")[0] == 15 * 1024
    page.find("#to-limit").click()
    assert extent("yaxis3")[1] > 15 * 1024


def test_a_click_opens_a_layer(open_report, tmp_path):
    page = open_report(runs.write(tmp_path))
    whole = layer_box(page, "Net").size["width"]
    assert layer_box(page, "Block ×280.0 MiB").size["width"] == pytest.approx(0.8 * whole, abs=3)  # noqa: RUF001
    ActionChains(page.driver, duration=50).move_to_element(layer_box(page, "Block")).click().perform()
    page.wait_until(lambda: layer_box(page, "head") is None)
    assert layer_box(page, "attention").size["width"] == pytest.approx(0.75 * whole, abs=whole / 20)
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
            arguments={everything: everything},
        )
    page = open_report(tmp_path)
    assert page.driver.title == f"{everything} · {everything}"
    for selector in ("h1", ".facts", "#settings dt", "#settings dd", "#settings .note", "#ranks td"):
        assert any(everything in text for text in page.texts(selector)), selector
    assert set(HOSTILE) <= set(page.texts("#layer-chart .slice .line"))
    assert HOSTILE[2] in page.texts("#memory-chart .bartext")
    for name in HOSTILE:
        ActionChains(page.driver, duration=0).move_to_element(layer_box(page, name)).perform()
        page.wait_until(lambda name=name: name in page.texts("#layer-chart .hovertext .line"))
    assert page.evaluate("[window.broken, document.querySelectorAll('main :is(a, img, script)').length]") == [None, 0]


def test_each_rank_has_a_row_and_can_be_charted(open_report, tmp_path):
    runs.write(tmp_path, rank=0, world_size=4)
    runs.write(tmp_path, runs.training(peak=2 * PEAK), rank=1, world_size=4)
    runs.write(tmp_path, runs.unfinished(runs.training(peak=PEAK + MIB), "out_of_memory"), rank=3, world_size=4)
    page = open_report(tmp_path)
    assert page.texts("#ranks tbody td:nth-child(4)") == ["400.0 MiB", "800.0 MiB", "401.0 MiB"]
    assert page.texts("#ranks tbody td:nth-child(3)") == ["finished", "finished", "out of memory first"]
    assert page.find("header .note").text == "No trace was read for 1 of the ranks: 2"
    assert max(curve(page, "Tensor peak")) == 800
    Select(page.find("#rank")).select_by_visible_text("Rank 3")
    assert max(curve(page, "Tensor peak")) == 401


@pytest.mark.parametrize("run", [[], list(runs.training([STEP], peak=None))], ids=["header alone", "no tensors"])
def test_what_was_not_measured_is_not_shown_as_zero(open_report, tmp_path, run):
    page = open_report(runs.write(tmp_path, run))
    assert page.texts(".tile b")[0] == "n/a"
    assert "not measured" in page.find("#breakdown").text and "not measured" in page.find("#layers").text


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
    nodes = layer_chart(summarize(runs.write(tmp_path, runs.training(layers=layers))).layers)
    tree = [(nodes[node["parent"]]["label"], node["label"], node["count"]) for node in nodes[1:]]
    assert tree == [("Net", "Dense", 2), ("Net", "Sparse", 1), ("Dense", "w", 2), ("Sparse", "w", 1)]
