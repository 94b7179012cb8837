"""The commands in Chinese: choosing the language, help, screens, JSON and narrow encodings."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.cells import cell_len

from paddle_trainer.analysis.following import FollowedRun
from paddle_trainer.cli import main
from paddle_trainer.language import VARIABLE, current_language, speaking
from paddle_trainer.report import terminal, watch
from paddle_trainer.report.screen import WIDTH, Screen
from paddle_trainer.report.wrapping import wrap
from paddle_trainer.units import GIB, MIB
from tests.report import runs, services
from tests.support.isolation import REPOSITORY
from tests.support.programs import run_python, write_distribution

COMMANDS = ("summary", "watch", "report", "compare", "run", "estimate", "doctor")
RELEASED = ("format_1_1", "release_0_1_0")
KINDS = (*RELEASED, "finished", "out_of_memory", "killed", "ranks", "service")
CHINESE = re.compile("[\u4e00-\u9fff]")
# No English sentence gets far without one of these, and none is a name in code.
ENGLISH = re.compile(r"(?<![\w./-])(the|an?|of|is|are|was|at|and|or|to|with|this|it|its|each|than)(?![\w./=(-])")
PROSE_KEYS = {"message", "advice", "text", "notes", "status_doubt"}


def write_ranks(folder):
    for rank in (0, 1, 2, 3, 4, 6):
        run = runs.training(peak=(400 + rank) * MIB)
        if rank == 1:
            run = runs.unfinished(run, "out_of_memory")
        runs.write(folder, run, rank=rank, world_size=7)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    root = tmp_path_factory.mktemp("traces")
    runs.write(root / "finished", runs.training(eval_every=5, rss=14 * GIB))
    runs.write(root / "out_of_memory", runs.unfinished(runs.training(), "out_of_memory"))
    runs.write(root / "killed", runs.unfinished(runs.training()), process=runs.dead_process())
    write_ranks(root / "ranks")
    calls = services.calls(services.predictor(), services.predictor("文字识别", failed=2, overlapped=30))
    services.write(root / "service", services.serving(calls))
    released = {name: Path(__file__).parents[1] / "trace" / name for name in RELEASED}
    return {name: str(released.get(name, root / name)) for name in KINDS}


def call(*arguments, encoding="utf-8"):
    """Return the status, the output and the errors of a command whose streams have this encoding."""
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding, write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(arguments)
        except SystemExit as error:
            status = error.code
    return status, *(stream.buffer.getvalue().decode(encoding) for stream in (out, err))


def in_chinese(*arguments, **options):
    return call("--lang", "zh", *arguments, **options)


def english_in(text):
    return [line for line in text.splitlines() if ENGLISH.search(line)]


def ends_of(pattern, text):
    """Return the cell at which the pattern ends, in each line that has it."""
    found = (re.search(pattern, line) for line in text.splitlines())
    return [cell_len(each.string[: each.end()]) for each in found if each]


# Choosing the language


@pytest.mark.parametrize(
    ("flag", "variable", "locale", "is_chinese"),
    [
        (["--lang", "zh"], "en", "en_US.UTF-8", True),
        (["--lang=zh"], "nonsense", "C", True),
        (["--lang", "en"], "zh", "zh_CN.UTF-8", False),
        (["--lang="], "zh", "C", True),
        ([], "en", "zh_CN.UTF-8", False),
        ([], "", "zh_CN.UTF-8", True),
    ],
)
def test_the_flag_beats_the_variable_which_beats_the_locale(monkeypatch, flag, variable, locale, is_chinese):
    monkeypatch.setenv(VARIABLE, variable)
    monkeypatch.setenv("LC_ALL", locale)
    monkeypatch.delenv("LANGUAGE", raising=False)
    status, out, _ = call(*flag, "--help")
    assert (status, bool(CHINESE.search(out))) == (0, is_chinese)
    assert os.environ[VARIABLE] == variable


def test_main_leaves_the_language_as_it_was(monkeypatch, traces):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("LC_ALL", "C")
    assert in_chinese("summary", traces["finished"])[0] == 0
    assert in_chinese("summary")[0] == 2
    assert VARIABLE not in os.environ and current_language() == "en"
    assert "the following arguments are required: RUN" in call("summary")[2]


def test_a_language_that_we_do_not_speak_is_an_error(monkeypatch):
    refusal = "paddle-trainer: {} must be zh (Chinese) or en (English), not 'fr'.\n"
    assert call("--lang", "fr", "doctor") == (2, "", refusal.format("--lang"))
    monkeypatch.setenv(VARIABLE, "fr")
    monkeypatch.setenv("LC_ALL", "C")
    assert call("doctor") == (2, "", refusal.format(VARIABLE))


@pytest.mark.parametrize("arguments", [["summary", "x", "--lang", "zh"], ["run", "--lang=zh", "x.py"]])
def test_the_flag_after_the_command_is_told_where_to_go(arguments):
    status, _, err = call(*arguments)
    assert status == 2 and f"paddle-trainer --lang zh {arguments[0]}\n" in err


def test_run_passes_the_language_on_and_leaves_the_programs_own_flag_alone(tmp_path):
    script = tmp_path / "ocr.py"
    script.write_text(f"import os, sys; print(os.environ[{VARIABLE!r}], sys.flags.optimize, *sys.argv[1:])")
    finished = run_python("-O", "-m", "paddle_trainer", "--lang", "zh", "run", script, "--lang", "fr", cwd=tmp_path)
    assert finished.stdout == "zh 1 --lang fr\n"
    assert finished.stderr.startswith("paddle-trainer: 没有追踪到任何内容：没有 Python 进程导入 Paddle")


def test_doctor_and_its_child_speak_chinese_in_columns(tmp_path):
    write_distribution(tmp_path, "paddlepaddle", "3.3.1", paddle="raise OSError('libcudart.so.12')")
    finished = run_python("-m", "paddle_trainer", "--lang", "zh", "doctor", first_on_path=[tmp_path], cwd=tmp_path)
    assert finished.returncode == 1 and english_in(finished.stdout) == []
    assert "  Paddle            失败         无法导入 Paddle（OSError: libcudart.so.12）。\n" in finished.stdout
    assert ends_of("^  (系统|python) +", finished.stdout) == [20, 20]


# Help


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_is_wholly_chinese_and_fits(monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = in_chinese(*command, "--help", encoding="gb2312")
    usage, _, rest = out.partition("\n\n")
    assert status == 0 and usage.startswith("用法：") and "显示此帮助信息并退出" in rest
    assert english_in(out) == [] and not re.search("(?m)^[a-z ]+:$", rest)
    assert max(map(cell_len, rest.splitlines())) <= 80
    start = " ".join(["paddle-trainer", *command, ""])
    assert set(ends_of("^ +", usage)) <= set(ends_of(start, usage))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "缺少必需的参数：COMMAND"),
        (["nothing"], "参数 COMMAND：'nothing' 不是有效的取值"),
        (["summary", "x", "y"], "无法识别的参数：y"),
        (["summary", "x", "--json=1"], "不接受取值，但给出了 '1'"),
        (["report", "x", "-o"], "需要一个值"),
        (["compare", "x", "y", "--max", "1"], "选项 --max 有歧义"),
        (["compare", "x", "y", "--max-time-increase", "much"], "'much' 不是大于等于 0 的百分比"),
        (["run", "--recompute-layers", "all", "x.py"], "'all' 不是有效的 int 值"),
    ],
)
def test_usage_errors_are_chinese(arguments, words):
    status, _, err = in_chinese(*arguments)
    assert status == 2 and err.startswith("用法：") and ": 错误：" in err and words in err
    assert english_in(err) == []


# Screens


def screens(traces, kind):
    limits = ("--max-memory-increase", "1", "--max-time-increase", "1")
    return [("summary", traces[kind]), ("watch", traces[kind]), ("compare", traces["finished"], traces[kind], *limits)]


@pytest.fixture(autouse=True)
def watch_does_not_wait(monkeypatch):
    monkeypatch.setattr("paddle_trainer.commands.watch._REFRESH_SECONDS", 0)


@pytest.mark.parametrize("kind", KINDS)
def test_no_english_is_left_and_the_status_is_the_same(traces, kind):
    for arguments in screens(traces, kind):
        status, out, err = in_chinese(*arguments)
        assert status == call(*arguments)[0]
        assert CHINESE.search(out) and english_in(out + err) == []


def watch_screen(path, screen):
    run = FollowedRun(Path(path))
    return screen.text(watch.screen_lines(run, run.refresh(), screen))


@pytest.mark.parametrize("kind", KINDS)
def test_screens_keep_their_size(traces, kind):
    summary, _, comparison = (in_chinese(*arguments)[1].splitlines() for arguments in screens(traces, kind))
    with speaking("zh"):
        live = watch_screen(traces[kind], Screen(io.StringIO()))
    assert english_in(live) == []
    assert len(summary) <= terminal.HEIGHT and len(live.splitlines()) <= watch.HEIGHT
    assert max(map(cell_len, [*summary, *comparison, *live.splitlines()])) <= WIDTH


@pytest.mark.parametrize("kind", KINDS)
def test_a_summary_loses_no_word_of_its_gravest_finding(traces, kind):
    shown = re.sub(r"\s", "", in_chinese("summary", traces[kind])[1])
    findings = json.loads(in_chinese("summary", traces[kind], "--json")[1])["findings"]
    texts = [re.sub(r"\s", "", finding[key] or "") for finding in findings[:1] for key in ("message", "advice")]
    assert [text for text in texts if text not in shown] == []


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_the_columns_of_a_summary_line_up(traces, encoding):
    blocks = in_chinese("summary", traces["ranks"], encoding=encoding)[1].split("\n\n")
    overview = blocks[0]
    shares, layers, ranks = (
        next(block for block in blocks if block.startswith(title)) for title in ("峰值时", "占用最多的层", "rank")
    )
    assert set(ends_of(r"^\S* +", overview)) == {10}
    assert set(ends_of(r"\d%", shares)) == {27} and set(ends_of(r"\d%.*\d%", shares)) == {68}
    assert set(ends_of("(前向| ms)$", layers)) == set(ends_of("(反向| ms)$", ranks)) == {WIDTH}
    assert ends_of("  张量| MiB(?= +\\d)", ranks) == [42] * 5


def test_the_columns_of_predictors_and_comparisons_line_up(traces):
    service = in_chinese("summary", traces["service"])[1]
    assert ends_of("(峰值调用| 71)$", service) == [WIDTH] * 3
    assert len(set(ends_of("调用次数|1,000(?=  )", service))) == 1
    comparison = in_chinese("compare", traces["release_0_1_0"], traces["format_1_1"])[1]
    assert set(ends_of(r"  变化$|  [-+][\d.]+ (KiB|MiB|B)", comparison)) == {70}


def without_prose(value):
    if isinstance(value, dict):
        return {key: bool(item) if key in PROSE_KEYS else without_prose(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_prose, value))
    return value


@pytest.mark.parametrize("kind", KINDS)
def test_json_differs_only_in_its_prose(traces, kind):
    summary, _, comparison = screens(traces, kind)
    for arguments in (summary, comparison):
        english, chinese = (json.loads(run(*arguments, "--json")[1]) for run in (call, in_chinese))
        assert without_prose(chinese) == without_prose(english)
    assert all(CHINESE.search(check["message"]) for check in chinese["checks"])


# Wrapping


@pytest.mark.parametrize("width", range(32, 81))
def test_chinese_fills_its_lines_and_breaks_only_where_it_may(width):
    text = (
        "第 1,200 步的反向阶段显存不足（OOM），当时激活值占 12.50 GiB，最近 30 步每步增长 1.5 MiB。请把 "
        "per_device_train_batch_size 调小到 4，或者开启“重计算”、卸载（offload）；它们都不改变训练的结果，只是慢一些。"
    )
    lines = wrap(text, width)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert max(map(cell_len, lines)) <= width
    assert not any(re.search("^[，。、；）” ]|[（“ ]$", line) for line in lines)
    for whole in ("第 1,200 步", "12.50 GiB", "30 步", "1.5 MiB", "per_device_train_batch_size", "（offload）"):
        assert any(whole in line for line in lines)
    assert {cell_len(line) for line in wrap("显存" * 100, width)[:-1]} == {width // 2 * 2}


def test_a_word_longer_than_a_line_is_folded():
    assert wrap("see " + "x" * 25 + " 的 y", 10) == ["see", "x" * 10, "x" * 10, "xxxxx 的 y"]


# Encodings


@pytest.mark.parametrize("kind", ["ranks", "service"])
def test_gbk_gets_the_same_chinese_and_no_blocks_which_are_wide_there(traces, kind):
    bars = re.compile("[\u2580-\u259f#]")
    for arguments in screens(traces, kind):
        usual, narrow = (in_chinese(*arguments, encoding=encoding)[1] for encoding in ("utf-8", "gbk"))
        assert bars.sub("", narrow).split() == bars.sub("", usual).split()
        assert not re.search("[\u2580-\u259f]", narrow)
    live = watch_screen(traces[kind], Screen(io.TextIOWrapper(io.BytesIO(), "gbk")))
    assert re.search(r"[_.:=+*#-]{5} peak", live)


def test_a_chinese_windows_console_gets_no_blocks_though_python_calls_it_utf_8(monkeypatch):
    screen = Screen(io.StringIO())
    assert screen.bar(1, 2) == "██"
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr("locale.getpreferredencoding", lambda _: "cp936")
    assert screen.bar(1, 2) == "##"


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_an_output_without_chinese_gets_english_and_is_told_why(traces, tmp_path, encoding):
    for arguments in screens(traces, "service"):
        status, out, err = in_chinese(*arguments, encoding=encoding)
        assert (status, out) == call(*arguments, encoding=encoding)[:2]
        assert f"The output's encoding, {encoding}, has no Chinese." in err
    page = ("report", traces["finished"], "--format", "chrome", "-o", str(tmp_path / "out.json"))
    for arguments in (["--help"], ["run", "--help"], ["summary"], ["run", str(tmp_path / "absent.py")], page):
        assert in_chinese(*arguments, encoding=encoding) == call(*arguments, encoding=encoding)
    findings = json.loads(in_chinese("summary", traces["killed"], "--json", encoding=encoding)[1])["findings"]
    assert CHINESE.search(findings[0]["message"])


@pytest.mark.parametrize(("encoding", "words"), [("gbk", "没有追踪到任何内容"), ("ascii", "nothing was traced: no Py")])
def test_the_last_line_of_run_is_in_the_encoding_of_standard_error(tmp_path, encoding, words):
    environment = os.environ | {"PYTHONIOENCODING": encoding, "PYTHONPATH": str(REPOSITORY)}
    command = [sys.executable, "-m", "paddle_trainer", "--lang", "zh", "run", "-c", "pass"]
    finished = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, check=True, timeout=60)
    assert finished.stderr.decode(encoding).startswith(f"paddle-trainer: {words}")
