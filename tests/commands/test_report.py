import json
import os
import sys

import pytest

from paddle_trainer.cli import main
from tests.report import runs
from tests.support.programs import run_python


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runs.write(tmp_path / "输出 folder" / "trace", run="../../elsewhere").parent


def refusal(capsys, *arguments):
    assert main(["report", *map(str, arguments)]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("\n") == 1
    return printed.err


def test_each_format_has_a_default_name_and_needs_no_paddle(run, tmp_path):
    program = (
        "import sys; from paddle_trainer.cli import main;"
        "statuses = [main(['report', sys.argv[1], '--format', name]) for name in ('html', 'chrome')];"
        "print(statuses, 'paddle' in sys.modules)"
    )
    printed = run_python("-c", program, run, cwd=tmp_path).stdout
    assert printed == "Wrote paddle-trainer-report.html\nWrote paddle-trainer-trace.json\n[0, 0] False\n"
    assert (tmp_path / "paddle-trainer-report.html").read_bytes().startswith(b"<!DOCTYPE html>")
    assert json.loads((tmp_path / "paddle-trainer-trace.json").read_bytes())["traceEvents"]


@pytest.mark.parametrize(("output", "written"), [("new/a b.json", "new/a b.json"), (".", "paddle-trainer-trace.json")])
def test_the_output_may_be_in_a_new_folder_or_be_a_folder(run, tmp_path, output, written):
    assert main(["report", str(run), "--format", "chrome", "-o", output]) == 0
    assert json.loads((tmp_path / written).read_bytes())["traceEvents"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/stdout")
def test_the_output_may_be_a_pipe(run):
    done = run_python("-m", "paddle_trainer", "report", run, "--format", "chrome", "-o", "/dev/stdout")
    assert json.loads(done.stdout)["traceEvents"]


def test_a_trace_is_never_written_over(run, tmp_path, capsys):
    (trace,) = run.glob("trace/*")
    before = trace.read_bytes()
    os.link(trace, tmp_path / "alias")
    for output in (trace, tmp_path / "alias"):
        assert "Will not write over" in refusal(capsys, run, "-o", output)
    assert trace.read_bytes() == before


@pytest.mark.parametrize("name", ["html", "chrome"])
def test_a_damaged_trace_leaves_the_earlier_report_alone(run, tmp_path, capsys, name):
    (trace,) = run.glob("trace/*")
    whole = trace.read_bytes()
    (tmp_path / "earlier").write_text("earlier")
    for content, words in ((whole + b"damage\n", "the record is damaged"), (whole[:50], "ends inside its header")):
        trace.write_bytes(content)
        assert words in refusal(capsys, trace, "--format", name, "-o", "earlier")
    assert (tmp_path / "earlier").read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"earlier", run.name}


def test_wrong_paths_get_one_line(run, tmp_path, capsys):
    assert "No trace at \\x1b[2J[red]: looked for" in refusal(capsys, "\x1b[2J[red]")
    (tmp_path / "file").touch()
    assert "Cannot write file" in refusal(capsys, run, "-o", "file/report.html")
