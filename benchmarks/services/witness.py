"""Experiments on an untraced service, which show why it grows: `python -m benchmarks.services.witness NAME`.

It prints what each experiment changed, in MiB, and uses nothing of the tracer's.
"""

import ctypes
import gc
import json
import sys

import paddle
import psutil

from benchmarks.services.serve import start
from benchmarks.services.service import Service

FIRST_REQUESTS = 12


def memory(service: Service) -> float:
    if service.is_on_device:
        return paddle.base.core.device_memory_stat_current_value("Reserved", 0) / 2**20
    return psutil.Process().memory_info().rss / 2**20


def trimmed(service: Service) -> float:
    """The memory once the allocator has given back what is free."""
    if service.is_on_device:
        paddle.device.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    return memory(service)


def in_use(service: Service) -> float:
    gc.collect()
    return trimmed(service)


def main() -> None:
    service = start(sys.argv[1])
    service.serve(range(FIRST_REQUESTS))
    warm = in_use(service)
    service.serve(range(FIRST_REQUESTS, service.requests))
    idle = memory(service) - trimmed(service)
    after_one_round = in_use(service)
    service.serve(range(service.requests, 2 * service.requests))
    after_two_rounds = in_use(service)
    service.forget()
    changes = {
        "first_round": after_one_round - warm,
        "second_round": after_two_rounds - after_one_round,
        "trimmed": idle,
        "forgotten": after_two_rounds - in_use(service),
    }
    print(json.dumps(changes))


if __name__ == "__main__":
    main()
