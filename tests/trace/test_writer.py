import errno
import os
import sys

import pytest

from paddle_trainer import read_trace
from paddle_trainer.trace.records import Note, Position, Pulse, Step
from paddle_trainer.trace.writer import TraceWriter
from tests.support.programs import run_python
from tests.trace.test_reader import HEADER, VERSION_1

POSITION = Position(at=1, stage="train", step=1, phase="forward")

# The kernel's own refusal: past RLIMIT_FSIZE a write is cut short and the next one fails, as on a full disk.
FILL_THE_DISK = """
import pathlib, resource, sys
from paddle_trainer import read_trace
from paddle_trainer.trace.records import Pulse, Step
from paddle_trainer.trace.writer import TraceWriter

header = read_trace(sys.argv[1]).header
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
writer = TraceWriter(pathlib.Path(sys.argv[2]), header)
for step in range(1, 1001):
    writer.append(Step(step=step, at=step))
    writer.set_pulse(Pulse(at=step, rss=1))
print("went on")
"""
WRITE_AS_A_USER = """
import os, pathlib, sys
from paddle_trainer import read_trace
from paddle_trainer.trace.writer import TraceWriter

header = read_trace(sys.argv[1]).header
if os.geteuid() == 0:  # who may write anywhere
    os.setuid(65534)
TraceWriter(pathlib.Path(), header).append(header)
print("went on")
"""


def use(writer):
    writer.append(Step(step=1, at=1))
    writer.set_position(POSITION)
    writer.set_pulse(Pulse(at=1, rss=1))


def test_each_record_is_on_disk_at_once_and_slots_take_no_more_room(tmp_path):
    writer = TraceWriter(tmp_path / "new" / "trace", HEADER)
    writer.set_position(Position(at=10**15, stage="train", step=10**6, phase="forward_backward", shape=(8, 4096)))
    use(writer)
    size = writer.path.stat().st_size
    writer.set_pulse(Pulse(at=2, rss=10**12))
    assert list(read_trace(writer.path)) == [HEADER, POSITION, Pulse(at=2, rss=10**12), Step(step=1, at=1)]
    assert writer.path.stat().st_size == size


def test_the_file_is_the_same_where_there_is_no_pwrite(tmp_path, monkeypatch):
    use(first := TraceWriter(tmp_path / "with", HEADER))
    monkeypatch.delattr(os, "pwrite")
    use(second := TraceWriter(tmp_path / "without", HEADER))
    assert first.path.read_bytes() == second.path.read_bytes()


def test_a_position_too_long_for_its_slot_damages_nothing(tmp_path):
    use(writer := TraceWriter(tmp_path, HEADER))
    before = writer.path.read_bytes()
    writer.set_position(Position(at=2, stage="train", step=2, phase="data", shape=(1,) * 200))
    assert writer.path.read_bytes() == before


def test_an_existing_trace_is_never_overwritten(tmp_path, caplog):
    use(first := TraceWriter(tmp_path, HEADER))
    before = first.path.read_bytes()
    TraceWriter(tmp_path, HEADER).append(Step(step=7, at=7))
    assert first.path.read_bytes() == before
    assert len(caplog.records) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("room", [0, 100, 5000])
def test_a_full_disk_costs_one_warning_and_leaves_a_trace_that_opens(tmp_path, room):
    done = run_python("-B", "-c", FILL_THE_DISK, VERSION_1, tmp_path, room)
    assert done.stdout == "went on\n"
    (warning,) = done.stderr.splitlines()
    assert "Cannot write the trace" in warning and os.strerror(errno.EFBIG) in warning
    records = list(read_trace(tmp_path))
    if room == 5000:
        header, note, *steps = records
        assert header == HEADER and isinstance(note, Note) and note.topic == "trace"
        assert [step.step for step in steps] == list(range(1, len(steps) + 1)) and len(steps) > 50
    else:
        assert records == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs file modes")
def test_a_read_only_folder_costs_one_warning(tmp_path):
    tmp_path.chmod(0o555)
    done = run_python("-c", WRITE_AS_A_USER, VERSION_1, cwd=tmp_path)
    (warning,) = done.stderr.splitlines()
    assert done.stdout == "went on\n" and os.strerror(errno.EACCES) in warning


def below_a_file(tmp_path):
    (tmp_path / "file").touch()
    return tmp_path / "file" / "trace"


def too_long(tmp_path):
    return tmp_path / ("x" * 5000)


@pytest.mark.parametrize("folder", [below_a_file, too_long])
def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog, folder):
    writer = TraceWriter(folder(tmp_path), HEADER)
    use(writer)
    (warning,) = caplog.messages
    assert writer.stopped and warning.endswith("Training goes on without it.")


@pytest.mark.timeout(20)
def test_a_signal_handler_may_append_in_the_middle_of_an_append(tmp_path, monkeypatch):
    writer, write = TraceWriter(tmp_path, HEADER), os.write

    def interrupted(descriptor, data):
        monkeypatch.undo()
        written = write(descriptor, data)
        writer.append(Step(step=2, at=2))
        return written

    monkeypatch.setattr(os, "write", interrupted)
    writer.append(Step(step=1, at=1))
    writer.close()
    assert [record.step for record in read_trace(writer.path) if isinstance(record, Step)] == [1, 2]
