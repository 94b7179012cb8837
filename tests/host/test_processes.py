"""Hosts that mount /proc with `hidepid`, as clusters do, and containers that restart."""

import multiprocessing
import os
import subprocess
import sys
import time

import psutil
import pytest
from msgspec.structs import replace

from paddle_trainer.host.processes import is_running, measure_workers, oom_kills_since_start, this_process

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


@pytest.mark.parametrize("renewed", ["namespace_started", "cgroup_inode"])
def test_a_restarted_containers_count_of_kills_is_not_the_old_ones(tmp_path, renewed):
    (tmp_path / "memory.events").write_text("oom_kill 0\n")
    now = replace(this_process(), cgroup=str(tmp_path), cgroup_inode=tmp_path.stat().st_ino, cgroup_oom_kills=0)
    now = replace(now, host_oom_kills=now.host_oom_kills - 1)
    old = replace(now, **{renewed: getattr(now, renewed) - 1})

    assert oom_kills_since_start(now)[0] == 0
    in_cgroup, on_host = oom_kills_since_start(old)
    assert in_cgroup is None and on_host >= 1
    assert is_running(old) == (renewed == "cgroup_inode")
