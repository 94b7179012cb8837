"""Runs one service, in a folder with the exported models: `python -m benchmarks.services.serve NAME`."""

import sys

import paddle

from benchmarks.services.healthy import HEALTHY
from benchmarks.services.service import Service
from benchmarks.services.sick import SICK

SERVICES: dict[str, type[Service]] = {service.__name__: service for service in (*SICK, *HEALTHY)}


def start(name: str) -> Service:
    kind = SERVICES[name]
    paddle.set_device(paddle.device.get_all_custom_device_type()[0] if kind.is_on_device else "cpu")
    return kind()


def main() -> None:
    service = start(sys.argv[1])
    service.serve(range(service.requests))


if __name__ == "__main__":
    main()
