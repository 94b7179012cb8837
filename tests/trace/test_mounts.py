"""Mounts of object stores and NFS, on mocks that do what their manuals say."""

import errno
import os
import threading

import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace import writer as writing
from paddle_trainer.trace.records import Position, Pulse
from paddle_trainer.trace.writer import TraceWriter
from tests.report import runs


@pytest.fixture
def sequential(monkeypatch):
    """A write out of order drops the file, and so would a write after a sync."""

    def drop(descriptor, *_):
        os.ftruncate(descriptor, 0)
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "pwrite", drop)
    monkeypatch.setattr(os, "fsync", drop)
    monkeypatch.setattr(writing, "_SECONDS_BETWEEN_APPENDED_PULSES", 0)


def write(folder, records):
    writer = TraceWriter(folder, runs.header(process=runs.dead_process()))
    for number, record in enumerate(records):
        writer.append(record)
        writer.set_position(Position(at=10**12, stage="train", step=getattr(record, "step", 0) + 1, phase="backward"))
        writer.set_pulse(Pulse(at=number, rss=runs.RSS))
    return writer


@pytest.mark.usefixtures("sequential")
def test_a_trace_survives_where_writes_must_be_sequential(tmp_path, caplog):
    writer = write(tmp_path, runs.training())
    writer.close()
    summary = summarize(tmp_path)
    assert (summary.status, summary.steps.count) == ("finished", 20)
    (warning,) = caplog.messages
    assert "trace_dir" in warning and list(tmp_path.iterdir()) == [writer.path] and not writer.reopen()


@pytest.mark.usefixtures("sequential")
def test_a_kill_still_has_its_place_there(tmp_path):
    write(tmp_path, list(runs.training())[:-1]).close()
    summary = summarize(tmp_path)
    assert (summary.status, summary.last.step, summary.last.phase) == ("killed", 21, "backward")


def test_another_host_sees_a_run_on_a_mount_that_uploads_only_on_sync(tmp_path, monkeypatch):
    bucket, uploaded = tmp_path / "bucket.jsonl", threading.Event()

    def upload(descriptor):
        assert threading.current_thread() is not threading.main_thread()
        bucket.write_bytes(writer.path.read_bytes())
        uploaded.set()

    monkeypatch.setattr(os, "fsync", upload)
    writer = write(tmp_path / "mount", list(runs.training())[:-1])
    later = writing.time.monotonic() + 11
    monkeypatch.setattr(writing.time, "monotonic", lambda: later)
    writer.set_pulse(Pulse(at=1, rss=1))
    assert uploaded.wait(60) and summarize(bucket).steps.count == 20


def test_an_error_at_close_is_one_warning(tmp_path, monkeypatch, caplog):
    def close(descriptor, really=os.close):
        really(descriptor)
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    writer = write(tmp_path, runs.training())
    with monkeypatch.context() as patch:
        patch.setattr(os, "close", close)
        writer.close()
    (warning,) = caplog.messages
    assert os.strerror(errno.EDQUOT) in warning and "trace_dir" in warning
