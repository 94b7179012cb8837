"""What a percentage comes to."""

import os
import resource

import pytest

from paddle_trainer.compat.device import Device, current_device
from paddle_trainer.host.limits import host_limits, own_memory
from paddle_trainer.planning.margin import measure_room
from paddle_trainer.units import GIB, MIB
from tests.support import device
from tests.support.ranks import run_ranks


def lose_the_properties():
    Device._properties = lambda _: None


def half_of_a_plug_in_without_properties():
    lose_the_properties()
    device.set_device_capacity(300 * MIB + 2)
    return measure_room().resolve("50%")


def test_a_percentage_is_of_what_a_plug_in_tells_its_allocator(on_device):
    assert on_device(half_of_a_plug_in_without_properties) == 150 * MIB + 1


def capacity_after_a_trap():
    lose_the_properties()
    device.trap()
    return current_device().capacity()


def test_asking_a_failed_plug_in_does_not_abort_the_process(on_device):
    assert on_device(capacity_after_a_trap) is None


def shares(*, is_spawned=False):
    if is_spawned:
        del os.environ["PADDLE_LOCAL_SIZE"]
        os.environ["PADDLE_TRAINER_ENDPOINTS"] += ",another.invalid:1"
    room = measure_room()
    return room.resolve("10%"), room.resolve("100%"), host_limits()[0]


@pytest.mark.parametrize("is_spawned", [False, True])
def test_the_ranks_on_one_cpu_keep_within_a_percentage_together(start_child, is_spawned):
    tenths, wholes, (limit, _) = zip(*run_ranks(start_child, shares, is_spawned=is_spawned), strict=True)
    assert sum(tenths) == pytest.approx(limit.bytes / 10)
    assert sum(wholes) <= limit.bytes


def capacity_under_a_limit_on_the_process():
    os.environ["PADDLE_LOCAL_SIZE"] = "2"
    size = own_memory().mapped + GIB // 4
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    return measure_room().capacity, size


def test_a_limit_on_each_process_is_not_shared(isolated):
    capacity, limit = isolated(capacity_under_a_limit_on_the_process)
    assert capacity == limit
