"""The page as a reader uses it, in each language: by touch, mouse and keyboard, wide and narrow."""

import re
from functools import partial

import pytest
from msgspec.structs import replace
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.language import tr
from paddle_trainer.trace import records
from paddle_trainer.trace.records import Usage
from paddle_trainer.units import GIB, MIB, MILLISECOND, format_bytes
from tests.report import runs, services
from tests.report.browser import start_chromium
from tests.report.runs import PEAK, STEP
from tests.support.training import callback, make_trainer

PHONE = {"width": 390, "height": 640, "is_phone": True}
LONG_NAME = "language_model.decoder_with_a_very_long_name.layers_of_experts"
LONG_LINE = "attention_output = self.output_projection(paddle.matmul(probabilities, values).transpose([0, 2, 1, 3]))"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


def step_name(number):
    return tr("Step {step:,}", step=number)


def line(layer, number, size, text="x = f(x)"):
    return records.Line(file="/job/model.py", line=number, function="forward", text=text, layer=layer, bytes=size * MIB)


def with_more(run, *more):
    *body, end = run
    return [*body, *more, end]


def full_run(folder, **header):
    """A run with every section: a leak, saves, an evaluation, offloading, lines and a predictor."""
    layers = runs.LAYERS | {LONG_NAME: ("MixtureOfExpertsWithSharedGate", 1, 1)}
    run = []
    for record in runs.training([STEP] * 40, layers=layers, eval_every=40):
        if not isinstance(record, records.Step):
            run.append(record)
            continue
        run.append(replace(record, live=4 * MIB * record.step, reserved=Usage(2 * PEAK, 2 * PEAK)))
        if record.step > 10:
            run.append(records.Offload(step=record.step, activations=record.step * MIB, wall=MILLISECOND))
        if record.step in (10, 30):
            run.append(records.Checkpoint(at=record.at + 1000, step=record.step, wall=1000, rss=Usage(GIB, GIB)))
    holder = records.Holder(
        path="History.values", type="list", count=40, item="Tensor", tensor_bytes=160 * MIB, added=1
    )
    more = [
        records.Holders(step=40, compared=2, grown=[holder]),
        records.Lines(step=2, at_peak=True, lines=[line(LONG_NAME, 7, 1, LONG_LINE)]),
        services.calls(at=STEP),
    ]
    return runs.write(folder, with_more(run, *more), **header)


def pipeline(folder, ranks_in_a_stage=1):
    """Two stages, with 3 MiB and 2 MiB of parameters. Each also holds 1 MiB of buffers."""
    for stage, (size, kinds) in enumerate([(3 * MIB, ["Embedding", "Decoder"]), (2 * MIB, ["Decoder", "Head"])]):
        counts = {"parameters": size // 4, "trainable_parameters": size // 4, "parameter_bytes": size}
        model = records.Model(name="Pipe", part=records.ModelPart(stage=stage, stages=2, **counts), **counts)
        layers = {"": ("Pipe", 0, 20)} | {str(2 * stage + n): (kind, 10, 10) for n, kind in enumerate(kinds)}
        lines = [line(name, 10 + int(name), 10, f"{kind.lower()}(x)") for name, (kind, *_) in layers.items() if name]
        run = []
        for record in runs.training(peak=PEAK - stage * MIB, rss=GIB + stage * GIB, layers=layers):
            if isinstance(record, records.Peak):
                run.append(replace(record, parts=replace(record.parts, parameters=size + MIB)))
            else:
                run.append(replace(record, parameter_bytes=size) if isinstance(record, records.Layer) else record)
        run = with_more(run, records.Lines(step=2, at_peak=True, lines=lines))
        for rank in range(stage * ranks_in_a_stage, (stage + 1) * ranks_in_a_stage):
            runs.write(folder, run, rank=rank, world_size=2 * ranks_in_a_stage, model=model)
    return folder


def choose_rank(page, number):
    Select(page.find("#rank")).select_by_value(str(number))


def tap(page, chart, x, name, from_top=100):
    page.touch([page.place_of(chart, x, from_top)])
    page.wait_until(lambda: page.readout(chart)[:1] == [name])


def test_after_a_zoom_a_tap_gives_a_value_and_keeps_the_zoom(language, open_report, tmp_path):
    page = open_report(full_run(tmp_path), **PHONE)
    for chart, (x, step), (other_x, other_step) in [
        ("memory", (2.05, 21), (2.25, 23)),
        ("time", (21, 21), (23, 23)),
        ("offload", (21, 21), (23, 23)),
    ]:
        page.evaluate(f"byId('{chart}-in').click()")
        zoomed = page.extent(chart)
        tap(page, chart, x, step_name(step))
        page.touch([page.place_of(chart, x)])  # which makes a double tap
        tap(page, chart, other_x, step_name(other_step))
        assert page.extent(chart) == zoomed and page.evaluate("visualViewport.scale") == 1
    assert page.readout("memory")[2:4] == [f"{tr('Reserved')} 800.00 MiB", f"{tr('Tensor peak')} 400.00 MiB"]


def test_two_fingers_zoom_and_one_reads_along(language, open_report, tmp_path):
    page = open_report(runs.write(tmp_path), **PHONE)
    middle, y = page.place_of("memory", 1)
    page.touch(*([(middle - reach, y), (middle + reach, y)] for reach in (20, 40, 60, 80)))
    page.wait_until(lambda: page.extent("memory") == pytest.approx([0.75, 1.25], abs=0.01))
    (start, _), (end, _) = (page.place_of("memory", x) for x in (0.85, 1.15))
    page.touch(*([(start + (end - start) * part / 4, y)] for part in range(5)))
    page.wait_until(lambda: page.readout("memory")[:1] == [step_name(12)])
    assert page.extent("memory") == pytest.approx([0.75, 1.25], abs=0.01)


def labels_on_the_curves(page):
    return page.texts("#memory-chart .annotation-text")


def peak_while_training_is_set_up():
    make_trainer("out", callbacks=[callback(on_train_begin=lambda *_, **__: b"x" * (256 * MIB))]).train()


def test_a_real_peak_outside_the_steps_is_drawn_and_explained(isolated, open_report, tmp_path):
    isolated(peak_while_training_is_set_up)
    size, page = format_bytes(summarize(tmp_path / "out").peak.rss_bytes), open_report(tmp_path / "out")
    for words in ("outside the steps", "训练步之外"):
        assert page.shown(".tile b")[1] == size and size in labels_on_the_curves(page)
        assert words in page.shown(".tile small")[1]
        assert words in page.shown("#memory-note")[0] and size in page.shown("#memory-note")[0]
        page.find(".language").click()


def test_the_peak_of_a_tile_is_on_its_curve_or_the_page_says_why_not(language, open_report, tmp_path):
    *body, end = runs.training(rss=700 * MIB)
    init = records.StageEnd(at=0, stage="init", step=0, wall=STEP, rss=Usage(MIB, GIB), tensors=Usage(MIB, 2 * PEAK))
    runs.write(tmp_path, [*body, replace(end, rss=Usage(700 * MIB, 900 * MIB))], rank=0, world_size=3)
    runs.write(tmp_path, [init, *body, end], rank=1, world_size=3)
    runs.write(tmp_path, [*body, replace(end, at=end.at + 9, rss=Usage(GIB, GIB))], rank=2, world_size=3)
    page = open_report(tmp_path)
    explained = [[["900.0 MiB", "700.0 MiB"]], [["400.0 MiB", "800.0 MiB"], ["700.0 MiB", "1.00 GiB"]], []]
    for rank, (process, figures) in enumerate(zip(["900.0 MiB", "700.0 MiB", "1.00 GiB"], explained, strict=True)):
        choose_rank(page, rank)
        assert page.shown(".tile b")[:2] == ["400.0 MiB", process]
        assert {"400.0 MiB", process} <= set(labels_on_the_curves(page))
        assert [re.findall(r"[\d.]+ .iB", note) for note in page.shown("#memory-note p")] == figures


def test_a_pipelines_parameters_say_whose_each_figure_is(language, open_report, tmp_path):
    page = open_report(pipeline(tmp_path))
    whole = tr("{count:,} parameters ({size:bytes}) in the whole model", count=5 * MIB // 4, size=5 * MIB)
    assert page.shown(".facts span")[0] == whole
    for rank, (at_the_peak, in_layers) in enumerate([("4.0 MiB", "3.0 MiB"), ("3.0 MiB", "2.0 MiB")]):
        choose_rank(page, rank)
        whose = tr("rank {rank}, pipeline stage {stage}", rank=rank, stage=rank)
        assert page.shown(":is(.breakdown, #layers) h2 small") == [whose, whose]
        assert page.shown(".breakdown td")[1] == at_the_peak
        assert f"{tr('Parameters')} {in_layers}" in page.readout("layer")
        assert re.findall(r"[\d.]+ MiB", page.shown(".breakdown .note")[0]) == [in_layers, "1.0 MiB"]
    ranks = summarize(tmp_path).ranks
    assert [(rank.pipeline_stage, rank.parameter_bytes) for rank in ranks] == [(0, 3 * MIB), (1, 2 * MIB)]


def open_layer(page, label):
    ActionChains(page.driver, duration=0).move_to_element(page.layer_box(label)).click().perform()
    page.wait_until(lambda: page.texts("#layer-path button")[-1].startswith(label))


def test_an_open_layer_shows_its_own_lines(language, open_report, tmp_path):
    kinds = {"": ("Net", 0, 100), "0": ("Dense", 20, 30), "1": ("Sparse", 30, 30), "2": ("Dense", 20, 30)}
    kinds |= {"0.gate": ("Gate", 10, 10), "2.gate": ("Gate", 10, 10), "norm": ("Norm", 10, 10)}
    sizes = {"0": (1, 20), "1": (1, 30), "2": (1, 20), "0.gate": (2, 10), "2.gate": (2, 10), "": (3, 5)}
    lines = records.Lines(step=2, at_peak=True, lines=[line(name, *rest) for name, rest in sizes.items()])
    page = open_report(runs.write(tmp_path, with_more(runs.training(layers=kinds), lines)))
    dense, sparse, gate = ["40.0 MiB", "model.py:1"], ["30.0 MiB", "model.py:1"], ["20.0 MiB", "model.py:2"]
    for label, own in [("Dense", [*dense, *gate]), ("Sparse", sparse), ("gate", gate), ("norm", [])]:
        page.find("#layer-path button").click()
        assert len(page.shown("#lines td code")) == 4
        open_layer(page, label)
        assert page.shown("#lines td:not(:last-child)") == own
        assert len(page.shown(".no-lines")) == (not own)


def test_a_zoom_refits_the_y_axis_and_plus_goes_to_the_chosen_step(language, open_report, tmp_path):
    walls = [30 * STEP, *[STEP] * 39]
    run = [
        replace(record, rss=Usage(GIB, GIB + record.step * MIB)) if isinstance(record, records.Step) else record
        for record in runs.training(walls, spikes={1: 1900 * MIB}, rss=GIB + 40 * MIB)
    ]
    page = open_report(runs.write(tmp_path, run))
    assert page.extent("memory", "yaxis2")[1] > 1900 and page.extent("time", "yaxis")[1] > 3000

    page.mouse_at("memory", 5.85).click().perform()
    page.point_at("memory", 1)  # the pointer crosses other steps on its way out
    ActionChains(page.driver, duration=0).move_to_element(page.find("h1")).perform()
    page.press("+++")
    assert sum(page.extent("memory")) / 2 == pytest.approx(5.85) and page.readout("memory")[0] == step_name(30)
    (low, high), (lowest, highest) = page.extent("memory", "yaxis2"), page.extent("memory", "yaxis3")
    assert 100 < low < 200 and 400 < high < 500
    assert 1024 + 20 < lowest < 1024 + 26 and 1024 + 34 < highest < 1024 + 40
    page.press("+" * 6)
    assert page.extent("memory") == pytest.approx([5.8, 5.9])

    page.mouse_at("time", 30).click().perform()
    page.find("#time-in").click()
    assert page.extent("time") == pytest.approx([20, 40]) and 100 < page.extent("time", "yaxis")[1] < 120
    page.press("+")  # while the button has the focus
    assert page.extent("time") == pytest.approx([25, 35])


def test_each_rank_has_its_own_layers_and_lines(language, open_report, tmp_path):
    page = open_report(pipeline(tmp_path, ranks_in_a_stage=10))
    assert page.texts("#rank option")[-1] == tr("Rank {rank}", rank=10)  # the first of the other stage
    assert "paddle-trainer report" in page.shown("#ranks .note code")
    for rank, kinds in [(0, ["Embedding", "Decoder"]), (10, ["Decoder", "Head"]), (1, ["Embedding", "Decoder"])]:
        choose_rank(page, rank)
        assert set(page.texts("#layer-chart .slice .line")[::2]) == {"Pipe", *kinds}
        page.wait_until(lambda kinds=kinds: [row[1] for row in page.table("layer")[2:]] == kinds)
        assert page.shown("#lines td code") == [f"{kind.lower()}(x)" for kind in kinds]


CUT_OFF = """[...document.querySelectorAll('html, .scroll, .card, .tile, td, th')]
    .filter((node) => node.scrollWidth > node.clientWidth + 1 || node.getBoundingClientRect().right > innerWidth)
    .map((node) => node.textContent.slice(0, 60))"""


def test_on_a_narrow_screen_tables_fit_and_the_readout_stays_in_view(language, open_report, tmp_path):
    host = replace(runs.header().process, host="gpu-node-0042.training.cluster.of.some.company")
    for rank in range(2):
        full_run(tmp_path, rank=rank, world_size=2, process=host)
    page = open_report(tmp_path, **PHONE)
    charts = ("memory", "time", "offload", "size")
    for chart in charts:
        page.evaluate("scrollTo(0, 0)")
        page.find(f"#{chart}-reset").send_keys(Keys.TAB, Keys.END, Keys.LEFT)
        (readout,), (frame,) = page.boxes(f"#{chart}-readout"), page.boxes(f"#{chart}-frame")
        assert page.readout(chart) and 0 <= frame["top"] < frame["bottom"] <= readout["top"] + 1
        assert readout["bottom"] <= PHONE["height"] + 1
        page.evaluate(f"scrollBy(0, {frame['bottom']} - innerHeight - 100)")
        assert page.boxes(f"#{chart}-readout")[0]["bottom"] <= PHONE["height"] + 1  # the chart's foot is out of view
    for chart in (*charts, "layer"):
        assert len(page.table(chart)) > 2
    for width in (390, 320, 770):
        page.resize(width, height=640)
        is_redrawn = f"innerWidth === {width} && byId('time-chart').layout.width === byId('time-frame').clientWidth"
        page.wait_until(partial(page.evaluate, is_redrawn))
        assert page.evaluate(CUT_OFF) == [], width


def test_code_is_set_as_code_and_marks_say_what_they_are(language, open_report, tmp_path):
    page = open_report(full_run(tmp_path))
    (leak,) = [finding for finding in summarize(tmp_path).findings if finding.id == "memory_growth"]
    assert "`History.values`" in leak.message and "`" not in page.find("main").text
    assert leak.message.replace("`", "") in page.texts(".finding p")
    assert "History.values" in page.texts(".finding p code")
    assert any(re.fullmatch(r"micro_batch_size=\d", code) for code in page.texts(".advice code"))

    assert labels_on_the_curves(page).count(tr("Checkpoint saved")) == 2
    saved = tr("Saved after step {step:,}, in {time:duration}", step=30, time=1000)
    assert page.point_at("memory", 3.02, from_top=18)[-1] == f"{tr('Event')} {saved}"  # it is far under a pixel wide


def test_the_table_has_each_step_once_however_the_run_ended(language, open_report, tmp_path):
    *body, end = runs.training([STEP] * 3)
    after, during = (
        records.Position(at=end.at + STEP // 2, stage="train", step=step, phase="other") for step in (3, 4)
    )
    pulse = records.Pulse(at=end.at + STEP, rss=GIB)
    failure = records.Failure(
        at=end.at + 2 * STEP // 3, stage="train", step=4, phase="forward", error="E", cause="error", rss=GIB
    )
    endings = [
        ([after, pulse, *body, replace(end, at=pulse.at)], []),
        ([after, pulse, *body], [tr("After step {step:,}", step=3)]),
        ([during, pulse, *body, failure], [step_name(4)]),
        ([during, replace(pulse, at=end.at - 9), *body], [tr("Last seen")]),
    ]
    for rank, (run, _) in enumerate(endings):
        runs.write(tmp_path, run, rank=rank, world_size=len(endings), process=runs.dead_process())
    page = open_report(tmp_path)
    for rank, (_, last) in enumerate(endings):
        choose_rank(page, rank)
        assert [row[0] for row in page.table("memory")[1:]] == [*map(step_name, (1, 2, 3)), *last]


def test_what_was_offloaded_is_charted_over_the_steps(language, open_report, tmp_path):
    batch = records.Offload(step=5, activations=30 * MIB, wall=10 * MILLISECOND)
    state = records.Offload(step=5, activations=0, optimizer=100 * MIB, wall=5 * MILLISECOND)
    runs.write(tmp_path, with_more(runs.training(), batch, batch, state, replace(state, step=6)), world_size=2)
    page = open_report(runs.write(tmp_path, rank=1, world_size=2))
    assert re.findall(r"[\d.]+ \w+", page.shown("#offload .lead")[0], re.ASCII) == ["60.0 MiB", "100.0 MiB", "25.0 ms"]
    assert page.table("offload") == [
        [tr("When"), tr("Activations"), tr("Optimizer state"), tr("Time spent copying")],
        [tr("Most in steps {first:,} to {last:,}", first=1, last=4), "0.00 MiB", "0.00 MiB", "0.00 ms"],
        [step_name(5), "60.00 MiB", "100.00 MiB", "25.00 ms"],
        [step_name(6), "0.00 MiB", "100.00 MiB", "5.00 ms"],
        [tr("Most in steps {first:,} to {last:,}", first=7, last=20), "0.00 MiB", "0.00 MiB", "0.00 ms"],
    ]
    choose_rank(page, 1)
    assert not page.find("#offload").is_displayed()


def test_a_service_shows_each_predictors_memory_against_input_size(language, open_report, tmp_path):
    record = services.calls(services.predictor("rec", need=8 * MIB), services.predictor("det", buffers=MIB))
    page = open_report(services.write(tmp_path, services.serving(record)))
    figures = [f"{tr('Elements')} 360,000", f"{tr('Needed')} 80.0 MiB", f"{tr('In call')} 71"]
    assert page.point_at("size", 350_000) == ["1 × 3 × 300 × 400", *figures]  # noqa: RUF001
    assert "1.0 MiB" in page.shown("#size-note")[0]
    Select(page.find("#predictor")).select_by_value("rec")
    assert [row[1:3] for row in page.table("size")[1:]] == [["7,200", "163.8 KiB"], ["360,000", "8.0 MiB"]]
    assert len(page.shown("#size-note p")) == 1


def words_of(page):
    """All that the page says, aloud too."""
    labels = page.evaluate(
        "[...document.querySelectorAll('[aria-label], [title], [data-label]')]"
        ".flatMap((node) => [node.ariaLabel, node.title, node.dataset.label])"
    )
    return "\n".join(filter(None, [page.find(".page").text, *labels]))


def test_the_page_switches_its_language_in_place_and_keeps_the_readers_choices(language, open_report, tmp_path):
    for rank in range(2):
        full_run(tmp_path, rank=rank, world_size=2)
    page = open_report(tmp_path, height=800)
    choose_rank(page, 1)
    page.evaluate("openLayer(1)")
    page.find("#layer-figure [value=parameters]").click()
    page.table("time")
    page.find("#memory-frame").send_keys(*[Keys.RIGHT] * 3, "++")

    def choices():
        pressed = page.evaluate("document.querySelector('#layer-figure [aria-pressed=true]').value")
        figures = re.findall(r"[\d.]+", " ".join(page.readout("memory")))
        rank = page.find("#rank").get_attribute("value")
        return (
            rank,
            page.extent("memory"),
            figures,
            page.texts("#layer-path button"),
            pressed,
            len(page.shown("#steps tr")),
        )

    def place():
        return page.evaluate("document.querySelector('#memory').getBoundingClientRect().top")

    page.evaluate("byId('memory').scrollIntoView()")
    before, top, said = choices(), place(), {}
    for _ in range(2):
        said[page.evaluate("document.documentElement.lang")] = words_of(page)
        page.find(".language").click()
        assert choices() == before and place() == pytest.approx(top, abs=2)
        assert page.evaluate("document.activeElement.className") == "language"
    assert next(iter(said)) == {"en": "en", "zh": "zh-CN"}[language]
    assert words_of(page) == next(iter(said.values()))
    assert re.findall(r"[\u4e00-\u9fff]+", said["en"]) == ["中文"]
    prose = set(re.findall(r"\b[A-Za-z][a-z]+ [a-z]{2,}\b", said["zh-CN"]))
    assert prose <= {"micro-batch size", "batch size", "process exact", "tensors exact", "timing exact"}
