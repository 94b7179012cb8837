"""Each toolkit's table: its own words for every setting, and no advice that its user cannot follow."""

import pytest

from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, word_finding
from paddle_trainer.analysis.wording import toolkits
from paddle_trainer.analysis.wording.programs import kind_of_program
from paddle_trainer.trace import records
from tests.analysis.helpers import finding, summary_of
from tests.report import runs
from tests.support.isolation import REPOSITORY

SCRIPTS = ("ppocr", "ppdet", "paddleseg", "ppcls")
WORKERS = {"dataloader_num_workers": 4}


def remedies(packages, *advice, has_trainer=False, **software):
    header = runs.header(software=dict.fromkeys(packages.split(), "3.0") | software, has_trainer=has_trainer)
    return word_finding(Diagnosis("near_limit", "warning", [], advice, {}), kind_of_program(header)).remedies


@pytest.mark.parametrize(
    ("packages", "settings", "words"),
    [
        ("ppocr", WORKERS, "-o Train.loader.num_workers=4 Eval.loader.num_workers=4"),
        ("ppdet", WORKERS, "-o worker_num=4"),
        ("paddleseg", WORKERS, "--num_workers 4"),
        ("ppcls", WORKERS, "-o DataLoader.Train.loader.num_workers=4 -o DataLoader.Eval.loader.num_workers=4"),
        ("ppdet paddlex", WORKERS, "worker_num: 4 in the config"),
        ("paddleocr", WORKERS, "num_workers=4 in the DataLoader"),
        (
            "ppdet",
            {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 8},
            "-o TrainReader.batch_size=2 EvalReader.batch_size=8",
        ),
        (
            "ppcls",
            {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 8},
            "-o DataLoader.Train.sampler.batch_size=2 -o DataLoader.Eval.sampler.batch_size=8",
        ),
        ("ppocr", {"input_side": 736}, '--det_limit_side_len 736 --det_limit_type "max"'),
        ("ppocr paddleocr", {"input_side": 736}, 'PaddleOCR(det_limit_side_len=736, det_limit_type="max")'),
        ("paddleocr paddlex", {"inference_batch_size": 2}, "PaddleOCR(text_recognition_batch_size=2)"),
        ("ppdet", {"input_side": 736}, "A longer side of at most 736 pixels"),
        ("paddlex", {"onednn": False}, "PADDLE_PDX_ENABLE_MKLDNN_BYDEFAULT=False in the environment"),
    ],
)
def test_a_setting_is_put_in_the_toolkits_words(packages, settings, words):
    first, *_ = remedies(packages, Advice("least_memory", settings))
    assert first.text == f"{words} needs the least memory."
    assert first.id in first.settings and set(settings.values()) <= set(first.settings.values())


@pytest.mark.parametrize("toolkit", SCRIPTS)
def test_a_toolkits_user_is_told_no_change_of_code_and_no_accumulation(toolkit):
    of_code = [Advice(key) for key in ("freeze", "less_state", "no_grad", "numpy_batches", "call_less")]
    accumulation = Advice("accumulate", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4})
    assert remedies(toolkit, *of_code, accumulation, Advice("recompute", figures={"block": "Block"})) == []
    leaks = [Advice("keep_less", figures={"path": "losses"}), Advice("find_holder"), Advice("bound_cache.workers")]
    assert [remedy.id for remedy in remedies(toolkit, *leaks)] == ["report_to_toolkit"]


@pytest.mark.parametrize("platform", ["win32", "darwin"])
@pytest.mark.parametrize(("packages", "has_trainer"), [("", True), ("", False), *((each, False) for each in SCRIPTS)])
def test_no_workers_are_advised_where_the_traced_system_has_none(packages, has_trainer, platform):
    advice = [Advice("more_workers", WORKERS), Advice("prepare_rows")]
    [remedy] = remedies(packages, *advice, has_trainer=has_trainer, platform=platform)
    assert remedy.text.startswith("Prepare the samples")
    assert 4 in remedies(packages, *advice, has_trainer=has_trainer, platform="linux")[0].settings.values()


@pytest.mark.parametrize(("phase", "batch"), [("forward", 1), ("backward", 8)])
def test_a_kill_in_the_first_step_gets_what_is_surest(tmp_path, phase, batch):
    limit = records.Limit(kind="rlimit_data", bytes=runs.RSS)
    run = [
        records.Position(at=1, stage="train", step=1, phase=phase, shape=(16, 3, 640, 640)),
        records.Pulse(at=1, rss=runs.RSS, limit=limit),
        records.StageStart(at=0, stage="train", step=0),
    ]
    summary = summary_of(tmp_path, run, has_trainer=False, software={"ppdet": "2.8"}, process=runs.dead_process())
    assert finding(summary, "killed").remedies[0].settings["TrainReader.batch_size"] == batch


def test_the_guide_names_every_key():
    guide = "".join((REPOSITORY / "docs" / page).read_text("utf-8") for page in ("toolkits.md", "toolkit-keys.md"))
    programs = [*([each] for each in SCRIPTS), ["ppocr", "paddlex"], ["paddleocr"], ["paddleocr", "paddlex"]]
    for packages in [*programs, ["paddlex"], ["paddleclas"]]:
        for has_sampler in (False, True):
            for named in toolkits.toolkit_settings(dict.fromkeys(packages, "3.0"), has_sampler=has_sampler).values():
                assert [key for key in named.keys_for(1) if key not in guide] == []


@pytest.mark.parametrize(
    ("packages", "wanted"),
    [("ppocr", "onednn_capacity"), ("paddleocr", "onednn_capacity"), ("paddlex", "PADDLE_PDX_ENABLE_MKLDNN_BYDEFAULT")],
)
def test_a_shape_cache_gets_only_the_advice_that_works_in_the_toolkit(packages, wanted):
    advice = [Advice("round_shapes"), Advice("onednn_off", {"onednn": False}), Advice("onednn_capacity")]
    assert [remedy.id for remedy in remedies(packages, *advice)] == [wanted]
