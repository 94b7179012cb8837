"""A marker in every kind of text that a program holds is in no output of ours."""

import hashlib
import html
import json
import random
import re
import runpy
import string
import sys
from pathlib import Path

import pytest

from paddle_trainer import read_trace
from paddle_trainer.cli import main
from paddle_trainer.trace import records
from tests.support import stack
from tests.trace.test_reader import RELEASED_1_1

PROGRAM = Path(__file__).with_name("marked_program.py").read_text(encoding="utf-8")
PLACE = re.compile(r"@([a-z_]+)@")
HAN = "".join(map(chr, range(0x4E00, 0x5200)))
# What a marker is made of, and what surrounds it.
FORMS = {
    "word": (string.ascii_lowercase, "{}"),
    "token": (string.ascii_letters + string.digits, "hf_{}"),
    "chinese": (HAN, "{}"),
    "prose": (string.ascii_letters + string.digits, "mail {}:[it] (#1) to a/b"),
}


class Markers(dict):
    """By place. Each is random, so that finding it is no accident."""

    def __init__(self, form, seed):
        self.form, self.random = form, random.Random(f"{form} {seed}")

    def at(self, place):
        letters, frame = FORMS["word" if place == "word" else self.form]  # bytes and file names take no other
        return frame.format(self.setdefault(place, "".join(self.random.choices(letters, k=16))))

    def put_into(self, text):
        return PLACE.sub(lambda place: self.at(place[1]), text)

    def found_in(self, outputs):
        """A screen may cut a text short, and JSON may escape it."""
        found = set()
        for name, output in outputs.items():
            text = re.sub(r"\\u([0-9a-f]{4})", lambda escape: chr(int(escape[1], 16)), html.unescape(output))
            found |= {(place, name) for place, mark in self.items() if mark[:8] in text or mark[8:] in text}
        return sorted(found)


def outputs_of_commands(run, other, folder, capsys):
    outputs = {}
    for command in ("summary {run}", "summary {run} --json", "compare {run} {other}", "compare {other} {run} --json"):
        capsys.readouterr()
        assert main([word.format(run=run, other=other) for word in command.split()]) == 0
        outputs[command] = "".join(capsys.readouterr())
    main(["watch", str(run)])
    outputs["watch"] = "".join(capsys.readouterr())
    for form in ("html", "chrome"):
        assert main(["report", str(run), "--format", form, "-o", str(folder / form)]) == 0
        outputs[form] = (folder / form).read_text(encoding="utf-8")
    assert all(outputs.values())
    return outputs


def run_program(*argv):
    """Upstream would log its arguments, and Python would print the exception. What is left is ours."""
    stack.upstream("utils.log").logger.set_level("ERROR")
    sys.argv = list(argv)
    with pytest.raises(MemoryError):
        runpy.run_path(argv[0], run_name="__main__")


@stack.needs_peak_reset
@pytest.mark.parametrize(
    ("kind", "form"), [("trainer", "word"), ("trainer", "prose"), ("loop", "token"), ("loop", "chinese")]
)
def test_no_marker_of_a_real_program_is_in_any_output(isolated, tmp_path, monkeypatch, capsys, kind, form):
    markers = Markers(form, kind)
    (tmp_path / "job.py").write_text(markers.put_into(PROGRAM), encoding="utf-8")
    monkeypatch.setenv("MY_SETTING", markers.at("environment"))
    isolated(run_program, str(tmp_path / "job.py"), kind, "--ak", markers.at("argv"))

    run = read_trace(tmp_path / "out").path.parent
    outputs = {path.name: path.read_text(encoding="utf-8") for path in run.iterdir()}
    outputs["log"] = "".join(capsys.readouterr())
    outputs |= outputs_of_commands(run, RELEASED_1_1, tmp_path, capsys)
    assert markers.found_in(outputs) == []

    # It is not for want of anything to say.
    kinds = {type(record) for record in read_trace(run)}
    assert {records.Layer, records.Lines, records.Holders, records.Stall, records.Failure} <= kinds
    assert all(finding in outputs["log"] for finding in ("stall", "memory_growth", "out_of_memory"))
    summary = json.loads(outputs["summary {run} --json"])
    names = [layer["name"] for layer in summary["layers"]]
    assert "zanzibar" in names and len(set(names)) == 8
    lines = {line["text"] for line in summary["lines"]}
    assert {"hidden = self.zanzibar(features).tanh()", 'hidden = hidden.tanh() * len("...")'} <= lines
    paths = {holder.path for each in read_trace(run) if isinstance(each, records.Holders) for holder in each.grown}
    assert {'job.py:HISTORY["image"]', "job.py:HISTORY[*]"} <= paths
    assert kind == "loop" or summary["settings"]["arguments"]["beam_width"] == 7
    assert str(tmp_path) not in outputs["html"]


OLD_ARGUMENTS = {
    "ak": "@argument@",
    "webhook": "https://***@example.org/@url@",
    "nested": [{"@setting_key@": 1}, ["@item@"]],
    "weights": {"@weight_key@": 0.5},
    "label_names": ["@label@"],
    "train_dataset": "data/@data_set@",
}
OLD_LINES = [
    'y = f(x, "@literal@", b\'@word@\', r"\\"@quoted@")  # @comment@',
    'y = f(x, f"@f_string@ {x["@nested_literal@"]}")',
    'y = f(x, """@first_line@',
    "@middle_line@, {f(x)}",
    "as @middle_line@ says",
    '@last_line@""", f(x))',
    '@continued@", f(x, "a"))',
    'y = f(x, "@cut_short@',
]
OLD_HOLDERS = ['job.py:CACHE["@key@"]', 'Keeper.seen["@key@"]["image"]', 'Keeper.seen["@cut_key@']


def write_old_trace(folder, markers):
    """The released sample, with what that release let through."""
    lines = next(RELEASED_1_1.glob("*.jsonl")).read_text().splitlines()
    header, *body = (json.loads(line) for line in lines if line.strip())
    header["arguments"] |= OLD_ARGUMENTS
    header["model"]["config"] = {"hidden_size": "@config@"}
    prompt_hash = hashlib.sha256(b"a guess").hexdigest()[:12]
    header["arguments"]["prompt"] = f"sha256:{markers.setdefault('hash', prompt_hash + '0000')[:12]}"
    paths, layer = OLD_HOLDERS, "head"
    if markers.form != "word":  # without the run's code, a name that is one plain word passes for an identifier
        paths, layer = [*paths, "Keeper.@attribute@", "job.py:@global@"], "experts.@sublayer@"
        header["arguments"]["@setting_name@"] = 3
        header["model"]["blocks"] = [layer]
    place = {"at": 10**9, "stage": "train", "step": 4, "phase": "forward"}
    line = {"file": "/project/job.py", "function": "forward", "layer": layer, "bytes": 2**20}
    holders = [{"path": path, "type": "list", "count": 9, "item": "Tensor", "tensor_bytes": 2**30} for path in paths]
    body += [
        next(each for each in body if each["kind"] == "layer" and each["name"]) | {"name": layer},
        {"kind": "lines", "step": 2, "at_peak": False, "lines": [line | {"line": 1, "text": t} for t in OLD_LINES]},
        {"kind": "holders", "step": 4, "compared": 2, "grown": holders, "large": holders},
        {"kind": "stall", "since": 0, "threads": [{"name": "@thread@", "frames": []}], **place},
        {"kind": "failure", "error": "E", "cause": "out_of_memory", "layer": layer, "holders": holders, **place},
    ]
    path = folder / "old.rank0.jsonl"
    path.write_text(markers.put_into("".join(json.dumps(each) + "\n" for each in (header, *body))), encoding="utf-8")
    return path


@pytest.mark.parametrize("form", FORMS)
def test_no_marker_of_an_earlier_releases_trace_is_shown(tmp_path, capsys, form):
    markers = Markers(form, "old")
    path = write_old_trace(tmp_path, markers)
    outputs = outputs_of_commands(path, RELEASED_1_1, tmp_path, capsys) | {"records": repr(list(read_trace(path)))}
    assert len(markers.found_in({"trace": path.read_text(encoding="utf-8")})) == len(markers)
    assert markers.found_in(outputs) == []
    assert 'y = f(x, "...", "...", "...")' in outputs["records"] and 'Keeper.seen[*]["image"]' in outputs["records"]
