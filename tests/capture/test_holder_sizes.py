"""The sizes that a survey gives odd objects."""

import sys

import numpy as np
import pytest

from paddle_trainer.units import GIB, MIB

KEPT = []


def finished_frame():
    return sys._getframe()


def suspended(kind):
    def generator():
        yield

    async def coroutine():
        pass

    async def asynchronous_generator():
        yield

    if kind == "frame":
        return finished_frame()
    made = {"generator": generator, "coroutine": coroutine, "asynchronous": asynchronous_generator}[kind]()
    if kind == "generator":
        next(made)
    return made


def weigh(make, *arguments):
    """The holder's bytes, and the process's."""
    from paddle_trainer.capture.holders import Survey
    from paddle_trainer.compat.device import Device
    from paddle_trainer.host.resident import resident_bytes

    KEPT.extend(make(*arguments))
    survey = Survey(Device("cpu"), [], with_libraries=False)
    [holder] = survey.measure_grown({"test_holder_sizes.py:KEPT": 1})
    return holder.host_bytes, resident_bytes()


def many(kind):
    return [suspended(kind) for _ in range(50)]


@pytest.mark.parametrize("kind", ["generator", "coroutine", "asynchronous", "frame"])
def test_a_suspended_call_is_small(isolated, kind):
    assert 0 < isolated(weigh, many, kind)[0] < 4 * MIB


def windows():
    return [np.lib.stride_tricks.sliding_window_view(np.ones(MIB, np.uint8), 4096) for _ in range(4)]


def mapped_files():
    return [np.memmap(f"sparse{number}", np.uint8, "w+", shape=(GIB,)) for number in range(4)]


def one_large_among_many():
    return [np.ones(64 * MIB if index == 100 else 8, np.uint8) for index in range(51_200)]


def all_sharing_a_large_table():
    table = [str(number) for number in range(300_000)]
    return [{"table": table} for _ in range(10_000)]


@pytest.mark.parametrize(
    ("make", "least", "most"),
    [(windows, 4, 5), (mapped_files, 0, 1), (one_large_among_many, 0, 80), (all_sharing_a_large_table, 0, 30)],
)
def test_no_memory_is_counted_many_times(isolated, make, least, most):
    assert least * MIB <= isolated(weigh, make)[0] <= most * MIB


def never_written():
    return [np.empty(GIB, np.uint8) for _ in range(4)]


def test_no_size_exceeds_what_the_process_has(isolated):
    size, resident = isolated(weigh, never_written)
    assert size <= 1.1 * resident
