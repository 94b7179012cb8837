import codecs
import dataclasses
import itertools
import json
import re
import tracemalloc
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from paddle_trainer import read_trace
from paddle_trainer.cli import main
from paddle_trainer.trace.reader import TraceError, find_run
from paddle_trainer.trace.records import AnyRecord, Breakdown, Position, Step
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import MIB, format_bytes
from tests.support.programs import run_python

# Never rewrite these: they stand for the traces that users already have. The folder holds a run and its summary, byte
# for byte and figure for figure as that release wrote them.
RELEASED = Path(__file__).with_name("release_0_1_0")
RELEASED_1_1 = Path(__file__).with_name("format_1_1")  # with other paths. Its loss was split by unproved weights.
VERSION_1 = Path(__file__).with_name("version1.jsonl")
CONTENT = VERSION_1.read_bytes()
LINES = CONTENT.splitlines()
RECORDS = list(read_trace(VERSION_1))
HEADER = RECORDS[0]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("reader") / "run.rank0.jsonl"


def read(path, content):
    path.write_bytes(content)
    return list(read_trace(path))


def joined(some_lines):
    return b"".join(line + b"\n" for line in some_lines)


def with_header(**changes):
    return joined([json.dumps(json.loads(LINES[0]) | changes).encode(), *LINES[1:]])


def refusal(path, content):
    with pytest.raises(TraceError) as caught:
        read(path, content)
    message = str(caught.value)
    assert message.isprintable() and len(message) < len(str(path)) + 200
    return message.removeprefix(f"{path}, ")


def write_run(folder, run, started, rank=0):
    return TraceWriter(folder, replace(HEADER, run=run, started=started, rank=rank)).path


@pytest.mark.parametrize(
    ("path", "kinds"), [(VERSION_1, 17), (*RELEASED.glob("*.jsonl"), 15)], ids=["every kind", "0.1.0"]
)
def test_a_version_1_trace_opens_with_every_field_as_it_was_written(path, kinds):
    def plain(value):
        if hasattr(value, "__struct_fields__") and value.__struct_config__.array_like:
            return [getattr(value, name) for name in value.__struct_fields__]
        return list(value) if isinstance(value, tuple) else value

    def agrees(value, written):
        if isinstance(written, dict) and not isinstance(value, dict):
            return all(agrees(getattr(value, name), item) for name, item in written.items() if name != "kind")
        if isinstance(value, list):
            return all(agrees(*pair) for pair in zip(value, written, strict=True))
        if isinstance(value, Breakdown):  # it has gained a part
            return plain(value) == [*written, 0]
        return plain(value) == written

    trace = read_trace(path)
    for record, line in zip(trace, path.read_bytes().splitlines(), strict=True):
        assert agrees(record, json.loads(line)), line
    assert trace.header.version == (1, 0) and len(set(map(type, trace))) == kinds


@pytest.mark.parametrize("released", [RELEASED, RELEASED_1_1], ids=["1.0", "1.1"])
def test_a_released_trace_gives_every_figure_that_its_release_gave_and_both_reports(tmp_path, capsys, released):
    def kept(now, then):
        """`now`, without the keys that were added since."""
        if isinstance(then, dict):
            return {key: kept(now[key], value) for key, value in then.items()}
        return [kept(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now

    then = json.loads((released / "summary.json").read_bytes())
    for finding in then["findings"]:
        del finding["message"], finding["advice"]  # words may improve
        # These runs are healthy, and are no longer sent after a leak.
        if "remedies" in finding:
            finding["remedies"] = [remedy for remedy in finding["remedies"] if remedy["id"] != "find_holder"]
    for line in then.get("lines", ()):
        line["text"] = re.sub(r'"\w+"', '"..."', line["text"])  # string literals no longer show
    assert main(["summary", str(released), "--json"]) == 0
    assert kept(json.loads(capsys.readouterr().out), then) == then
    for form in ("html", "chrome"):
        assert main(["report", str(released), "--format", form, "-o", str(tmp_path / form)]) == 0


def test_the_order_inside_version_1_arrays_keeps_its_meaning(scratch):
    line = b'{"kind":"step","step":1,"at":9,"times":[1,2,3,4,5],"rss":[6,7]}'
    step = read(scratch, CONTENT + line)[-1]
    assert (step.times.data, step.times.forward, step.times.backward, step.times.optimizer) == (1, 2, 3, 4)
    assert (step.rss.end, step.rss.peak) == (6, 7)
    line = b'{"kind":"peak","stage":"train","step":1,"phase":"forward","bytes":28,"parts":[1,2,3,4,5,6,7]}'
    parts = read(scratch, CONTENT + line)[-1].parts
    order = ("parameters", "gradients", "optimizer", "activations", "temporaries", "inputs", "other")
    assert [getattr(parts, name) for name in order] == [1, 2, 3, 4, 5, 6, 7]


def test_the_format_page_names_every_kind_and_field():
    page = (Path(__file__).parents[2] / "docs" / "trace-format.md").read_text(encoding="utf-8")
    for record in get_args(AnyRecord):
        for name in (record.__struct_config__.tag, *record.__struct_fields__):
            assert f"`{name}`" in page, name


@seeded
@given(st.integers(0, len(CONTENT)), st.sampled_from([b"", codecs.BOM_UTF8]), st.sampled_from([b"\n", b"\r\n"]))
def test_a_trace_cut_at_any_byte_gives_exactly_its_whole_records(scratch, size, mark, newline):
    cut = (mark + CONTENT.replace(b"\n", newline))[:size]
    whole = [line for line, full in zip(cut.removeprefix(mark).splitlines(), LINES) if line.strip() == full.strip()]  # noqa: B905
    assert read(scratch, cut) == RECORDS[: len(whole)]


def test_a_cut_inside_a_chinese_character_loses_only_that_record(scratch):
    note = '{"kind":"note","topic":"层","message":"层"}'.encode()
    for size in range(len(note)):
        assert read(scratch, CONTENT + note[:size]) == RECORDS
    assert read(scratch, CONTENT + note)[-1].topic == "层"


def test_a_trace_that_is_still_being_written_shows_more_each_time(tmp_path):
    writer = TraceWriter(tmp_path, HEADER)
    trace = read_trace(tmp_path)
    assert list(trace) == [HEADER]
    for number in (1, 2):
        writer.append(Step(step=number, at=number))
        writer.set_position(position := Position(at=number, stage="train", step=number + 1, phase="data"))
        assert list(trace) == [HEADER, position, *(Step(step=n, at=n) for n in range(1, number + 1))]


def test_a_line_that_is_finished_during_the_read_is_not_taken_for_damage(scratch):
    scratch.write_bytes(CONTENT + b'{"kind":"step",')
    chunks = read_trace(scratch).chunks()
    records = next(chunks) + next(chunks)
    with scratch.open("ab") as file:
        file.write(b'"step":9,"at":9}\n')
    assert records + [record for chunk in chunks for record in chunk] == RECORDS


def test_a_position_that_is_rewritten_during_the_read_is_skipped(scratch):
    scratch.write_bytes(joined([LINES[0], LINES[1][:20] + b"}" + LINES[1][21:], *LINES[2:]]))

    def finish_rewriting(size):
        if size > len(LINES[0]) + 1:
            scratch.write_bytes(CONTENT)

    records = [
        record
        for chunk in dataclasses.replace(read_trace(scratch), on_read=finish_rewriting).chunks()
        for record in chunk
    ]
    assert records == [HEADER, *RECORDS[2:]]


@pytest.mark.parametrize(
    "content",
    [
        CONTENT.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + CONTENT,
        CONTENT.replace(b"\n", b"\n\n  \n"),
        CONTENT.rstrip(),
        joined(line.strip() for line in LINES),
        joined(json.dumps(json.loads(line), sort_keys=True).encode() for line in LINES),
        joined(json.dumps(json.loads(line) | {"added": {"later": [1]}}).encode() for line in LINES),
        CONTENT.replace(b"\n", b'\n{"kind":"added_later","at":"noon"}\n'),
    ],
    ids=["crlf", "bom", "blank lines", "no last newline", "trimmed", "sorted keys", "new fields", "new kinds"],
)
def test_these_read_like_the_clean_file(scratch, content):
    assert read(scratch, content) == RECORDS


def test_a_newer_minor_version_opens(scratch):
    assert read(scratch, with_header(version=[1, 99]))[1:] == RECORDS[1:]


def test_a_newer_major_version_asks_for_an_upgrade_whatever_its_header_holds(scratch):
    message = refusal(scratch, with_header(version=[2, 0], model="changed"))
    assert message == "line 1: format version 2 is newer than this release reads (1); upgrade paddle-trainer"


@pytest.mark.parametrize(
    "content",
    [b'{"text":"a row"}\n', b"a,b\n1,2\n", b"\x1f\x8b\x08\xff\x00\n", b"[]", b"[" * 100_000, with_header(format="x")],
    ids=["json lines", "csv", "gzip", "array", "deep", "other format"],
)
def test_a_foreign_file_is_called_one(scratch, content):
    assert refusal(scratch, content).startswith("line 1: this is not a paddle-trainer trace")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_another_encoding_is_refused_and_the_right_one_is_named(scratch, encoding):
    message = refusal(scratch, CONTENT.decode().encode(encoding))
    assert message == "line 1: this is not a paddle-trainer trace, or it has not been saved as UTF-8"


def test_lone_carriage_returns_are_damage_and_no_cut(scratch):
    assert refusal(scratch, CONTENT.replace(b"\n", b"\r")).startswith("line 1: the header is damaged")


def test_digits_in_a_name_are_no_number(scratch):
    note = {"kind": "note", "topic": '"' + "1" * 100, "message": "2" * 100}
    assert read(scratch, CONTENT + json.dumps(note).encode() + b"\n")[-1].topic == note["topic"]


def test_a_damaged_header_is_named(scratch):
    assert refusal(scratch, joined([LINES[0][:90], *LINES[1:]])).startswith("line 1: the header is damaged")
    assert "`$.version[0]`" in refusal(scratch, with_header(version=[1.0, 0.0]))
    assert "over 40 digits" in refusal(scratch, with_header(started=10**400))
    assert "`$.rank`" in refusal(scratch, with_header(rank="first"))


@pytest.mark.parametrize(
    "damage",
    [
        b'{"kind":"step","st',
        b'{"kind":"step","step":"one","at":1}',
        b'{"kind":"step"}',
        b'{"kind":"note","topic":"\xff","message":""}',
        b'{"kind":"step","step":1,"at":1,"x":' + b"[" * 100_000,
        b"\x1b[2J",
        b'{"kind":"step","step":1,"at":%d}' % 10**400,
    ],
    ids=["cut", "wrong type", "missing field", "not utf-8", "deep", "escape", "past any float"],
)
@pytest.mark.parametrize("steps_before", [0, 20_000])
def test_damage_in_the_middle_is_refused_with_its_line(scratch, damage, steps_before):
    before = LINES + [b'{"kind":"step","step":1,"at":1}'] * steps_before
    message = refusal(scratch, joined([*before, damage, LINES[-1]]))
    assert message.startswith(f"line {len(before) + 1}: the record is damaged")


@pytest.mark.parametrize(("before", "line"), [(b"", 1), (CONTENT, len(LINES) + 1)], ids=["first", "last"])
def test_an_absurdly_long_line_is_refused_without_being_read(scratch, before, line):
    scratch.write_bytes(before + b"{" + b" " * (32 * MIB))
    tracemalloc.start()
    with pytest.raises(TraceError, match=f"line {line}: the line is longer than 1 MiB"):
        list(read_trace(scratch))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * MIB


@pytest.mark.parametrize("size", [1, 4096, 3 * MIB])
@pytest.mark.parametrize("start", [0, 7, 300_000, 2 * MIB])
def test_a_range_of_zeros_costs_only_the_records_under_it(scratch, start, size):
    lines = [b'{"kind":"step","step":%d,"at":1,"x":"%s"}\n' % (step, b"." * 200) for step in range(18_000)]
    body, ends = bytearray(b"".join(lines)), list(itertools.accumulate(map(len, lines)))
    size = min(size, len(body) - start)
    body[start : start + size] = bytes(size)
    untouched = [n for n, end in enumerate(ends) if end - 1 <= start or end - len(lines[n]) >= start + size]

    records = read(scratch, CONTENT + body)[len(RECORDS) :]

    assert [record.step for record in records if type(record).__name__ == "Step"] == untouched
    notes = [record for record in records if type(record).__name__ == "Note"]
    assert notes[-1].message.startswith(f"{format_bytes(size)} of the trace are zeros")


def test_progress_adds_up_to_the_file(scratch):
    scratch.write_bytes(CONTENT + b'{"kind":"step","step":1,"at":1}\n' * 20_000)
    sizes = []
    assert len(list(dataclasses.replace(read_trace(scratch), on_read=sizes.append))) == len(RECORDS) + 20_000
    assert len(sizes) > 2 and sum(sizes) == scratch.stat().st_size


def test_a_folder_means_the_run_that_started_last(tmp_path):
    output = tmp_path / "输出 [folder]"
    latest = write_run(output / "trace", "a", started=2)
    earlier = write_run(output / "trace", "b", started=1)  # later by its name and its file's time
    (output / "predictions.jsonl").write_text('{"label":1}\n')
    (output / "trace" / "._a.rank0.jsonl").write_bytes(b"\x00\x05\x16\x07")
    assert read_trace(output).path == read_trace(str(output / "trace")).path == latest
    assert read_trace(earlier).path == earlier


def test_ranks_gathered_from_hosts_whose_clocks_differ_come_in_order(tmp_path):
    write_run(tmp_path / "host a", "old", started=1)
    write_run(tmp_path / "host b", "old", started=10**18, rank=2)
    for host, rank in (("host a", 0), ("host b", 10), ("host b", 2)):
        write_run(tmp_path / host, "new", started=2, rank=rank)
    assert [(trace.header.run, trace.header.rank) for trace in find_run(tmp_path)] == [("new", n) for n in (0, 2, 10)]


def test_a_damaged_trace_in_a_folder_is_not_passed_over(tmp_path):
    write_run(tmp_path, "old", started=1)
    (tmp_path / "new.rank0.jsonl").write_bytes(with_header(version=[2, 0]))
    with pytest.raises(TraceError, match=r"new\.rank0\.jsonl, line 1: format version 2"):
        read_trace(tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [("missing", "No trace at .*missing: looked for"), (".", "No trace in"), ("x" * 300, "Cannot read|No trace at")],
    ids=["missing", "empty", "too long"],
)
def test_a_wrong_path_says_what_was_looked_for(tmp_path, name, words):
    with pytest.raises(TraceError, match=words):
        read_trace(tmp_path / name)


def test_reading_imports_no_paddle():
    program = (
        "import sys; from paddle_trainer import read_trace; records = list(read_trace(sys.argv[1]));"
        "print(len(records), {'paddle', 'paddlenlp', 'paddleformers'} & set(sys.modules))"
    )
    assert run_python("-c", program, VERSION_1).stdout == f"{len(LINES)} set()\n"
