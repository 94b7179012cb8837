"""Whatever values a trace holds, each command gives an answer or one line, and never a traceback."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paddle_trainer.cli import main
from paddle_trainer.host.limits import read_counters
from tests.trace.test_reader import LINES, VERSION_1

RECORDS = [json.loads(line) for line in LINES]
FIELDS = sorted({(record["kind"], name) for record in RECORDS for name in record if name != "kind"})


def with_value(old, number):
    if isinstance(old, list):
        return [with_value(item, number) for item in old]
    if isinstance(old, dict):
        return {name: with_value(item, number) for name, item in old.items()}
    return number if type(old) is int else old


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("odd")


@settings(derandomize=True, database=None, deadline=None, max_examples=10)
@given(st.sampled_from(FIELDS), st.sampled_from([0, -1, 2**63, -(2**63), 10**39, 10**400]))
@example(("header", "started"), 10**39)
@example(("header", "world_size"), 2**63)
@example(("step", "times"), 10**400)
@example(("step", "times"), 0)
@example(("peak", "bytes"), 0)
def test_any_number_in_any_field(folder, field, number):
    kind, name = field
    changed = (
        record | {name: with_value(record[name], number)} if record["kind"] == kind and name in record else record
        for record in RECORDS
    )
    trace = folder / "odd.jsonl"
    trace.write_text("".join(json.dumps(record) + "\n" for record in changed))
    for command, *options in (
        ("summary",),
        ("report", "-o", folder / "page"),
        ("report", "-o", folder / "events", "--format", "chrome"),
        ("compare", VERSION_1),
    ):
        assert main([command, str(trace), *map(str, options)]) in (0, 2)


def test_a_cgroup_path_with_a_null_byte_has_no_counters(tmp_path):
    assert read_counters(tmp_path / "a\0b") == {}
