import resource
import sys

import psutil
import pytest

from paddle_trainer.host import limits
from paddle_trainer.host.limits import own_cgroups
from paddle_trainer.runtime.descriptors import kernel_files
from paddle_trainer.units import GIB, MIB

V2 = "30 1 0:26 {root} {mount} rw - cgroup2 cgroup2 rw\n"
V1 = (
    "31 1 0:27 / /elsewhere rw - cgroup cgroup rw,cpu\n32 1 0:28 {root} {mount} rw shared:1 - cgroup cgroup rw,memory\n"
)


def lay_out(tmp_path, membership, mounts, files, root="/"):
    mount = tmp_path / "cgroup fs"
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, mount=str(mount).replace(" ", r"\040")))
    for name, text in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(f"{text}\n")
    return own_cgroups(tmp_path)


def test_v2_finds_a_limit_on_an_ancestor_and_leaves_out_the_file_cache(tmp_path, monkeypatch):
    files = {
        "pod/job/memory.max": "max",
        "pod/job/memory.events": "oom 3\noom_kill 2",
        "pod/memory.max": GIB,
        "pod/memory.current": 900 * MIB,
        "pod/memory.stat": f"anon 1\nactive_file {100 * MIB}\ninactive_file {200 * MIB}",
    }
    groups = lay_out(tmp_path, "0::/pod/job\n", V2, files)
    monkeypatch.setattr(limits, "_limited_cgroups", lambda: groups)

    assert [group.limit() for group in groups] == [None, GIB, None]
    assert groups[0].oom_kills() == 2
    tightest = limits.host_limits()[0]
    assert (tightest.kind, tightest.bytes) == ("cgroup", GIB)
    assert tightest.taken + psutil.Process().memory_info().rss == pytest.approx(600 * MIB, abs=2 * MIB)


def test_v1_in_a_container_on_a_hybrid_host(tmp_path):
    files = {
        "memory.limit_in_bytes": 2 * GIB,
        "memory.usage_in_bytes": 500,
        "memory.stat": "inactive_file 1\ntotal_inactive_file 100",
        "memory.oom_control": "oom_kill_disable 0\noom_kill 1",
    }
    mounts = V2.format(root="/", mount="/unified") + V1
    (group,) = lay_out(tmp_path, "4:memory:/docker/abc\n0::/\n", mounts, files, root="/docker/abc")
    assert (group.limit(), group.used(), group.oom_kills()) == (2 * GIB, 400, 1)


def test_v1s_number_for_no_limit_is_none(tmp_path):
    (group,) = lay_out(tmp_path, "4:memory:/\n", V1, {"memory.limit_in_bytes": 9223372036854771712})
    assert group.limit() is None


def test_without_proc_there_is_no_cgroup(tmp_path):
    assert own_cgroups(tmp_path) == []


def headroom_under_an_rlimit():
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200 * MIB, resource.RLIM_INFINITY))
    tightest = limits.host_limits()[0]
    headroom = tightest.bytes - tightest.taken - psutil.Process().memory_info().rss
    bytearray(headroom - 8 * MIB)
    with pytest.raises(MemoryError):
        bytearray(headroom + 8 * MIB)
    return tightest.kind


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_the_headroom_under_an_rlimit_is_what_can_really_be_allocated(isolated):
    assert isolated(headroom_under_an_rlimit) == "rlimit_as"


def test_v1_has_the_limit_of_an_ancestor_that_a_container_cannot_see(tmp_path):
    files = {"memory.limit_in_bytes": 9223372036854771712, "memory.stat": f"hierarchical_memory_limit {3 * GIB}"}
    (group,) = lay_out(tmp_path, "4:memory:/\n", V1, files)
    assert group.limit() == 3 * GIB


@pytest.mark.parametrize(("most", "high", "limit"), [("max", GIB, GIB), (2 * GIB, GIB, GIB), (GIB, "max", GIB)])
def test_v2_takes_the_lower_of_its_two_limits(tmp_path, most, high, limit):
    (group,) = lay_out(tmp_path, "0::/\n", V2, {"memory.max": most, "memory.high": high})
    assert group.limit() == limit


def test_slab_that_can_be_reclaimed_is_not_used(tmp_path):
    stat = f"anon {2 * GIB}\nslab_reclaimable {5632 * MIB}\nslab_unreclaimable 0"
    (group,) = lay_out(tmp_path, "0::/\n", V2, {"memory.current": 7680 * MIB, "memory.stat": stat})
    assert group.used() == 2 * GIB


@pytest.mark.parametrize("size", [0, 4095, 4096, 70_000])
def test_a_kernel_file_that_is_kept_open_is_read_whole(tmp_path, size):
    (tmp_path / "memory.stat").write_text("x" * size)
    kernel_files.keep_open_for(tmp_path)
    try:
        assert kernel_files.read(tmp_path / "memory.stat") == "x" * size
    finally:
        kernel_files.release(tmp_path)
