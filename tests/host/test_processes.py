"""Hosts that mount /proc with `hidepid`, as clusters do."""

import multiprocessing
import os
import subprocess
import sys
import time

import psutil
import pytest
from msgspec.structs import replace

from paddle_trainer.host.identity import is_running, this_process
from paddle_trainer.host.workers import measure_workers

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs /proc")


def test_a_process_that_proc_hides_is_not_called_dead(tmp_path, monkeypatch):
    live = this_process()
    with subprocess.Popen([sys.executable, "-c", ""]) as child:
        ended = replace(live, pid=child.pid)
    assert (is_running(live), is_running(ended)) == (True, False)

    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    assert (is_running(live), is_running(ended)) == (None, False)


def count_workers_with_others_unreadable():
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    worker.start()
    read, ours = psutil._pslinux.open_binary, (f"/proc/{os.getpid()}/", f"/proc/{worker.pid}/")

    def read_only_ours(path):
        if path.split("/")[2].isdigit() and not path.startswith(ours):
            raise PermissionError(path)
        return read(path)

    psutil._pslinux.open_binary = read_only_ours
    try:
        return measure_workers()[1]
    finally:
        worker.kill()


def test_workers_are_found_where_other_processes_may_not_be_read(isolated):
    assert isolated(count_workers_with_others_unreadable) == 1
