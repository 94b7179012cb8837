"""What a session needs to know of the program that it follows, and the header that it makes of that."""

import os
import platform
import secrets
import sys
import time
from pathlib import Path
from typing import Protocol

import paddle
import psutil
from msgspec.structs import replace

from paddle_trainer import __version__
from paddle_trainer.capture.averages import ModelOwner
from paddle_trainer.capture.census import Census
from paddle_trainer.capture.layers import MeasuredProgram
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.capture.timers import open_timer
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.store import first_ranks_number
from paddle_trainer.host.processes import this_process
from paddle_trainer.spelling import FORMERS_COMMAND, is_in_formers_command
from paddle_trainer.trace.privacy import redacted
from paddle_trainer.trace.records import FORMAT, SAMPLED, UNAVAILABLE, VERSION, Header, Model

_RANDOM_BITS = 24


class Program(MeasuredProgram, ModelOwner, Protocol):
    @property
    def has_trainer(self) -> bool: ...
    @property
    def finished_steps(self) -> int: ...
    @property
    def trace_dir(self) -> Path: ...
    @property
    def stall_seconds(self) -> float | None: ...
    @property
    def has_workers(self) -> bool: ...
    @property
    def pipeline_stage(self) -> int | None: ...
    @property
    def pad_id(self) -> int | None: ...
    def take_census(self, device: Device) -> Census: ...
    def describe_model(self) -> Model: ...
    def describe_arguments(self) -> dict[str, object]: ...
    def describe_software(self) -> dict[str, str]: ...


def describe_run(program: Program, recorder: Recorder, *, is_setting_up: bool = False) -> Header:
    versions = {FORMAT: __version__, "python": platform.python_version(), "paddle": paddle.__version__}
    versions |= program.describe_software()
    if is_in_formers_command():
        versions[FORMERS_COMMAND] = versions.get("paddleformers", "unknown")
    header = Header(
        format=FORMAT,
        version=VERSION,
        run=_name_run(is_setting_up=is_setting_up),
        rank=paddle.distributed.get_rank(),
        world_size=paddle.distributed.get_world_size(),
        started=0,
        process=this_process(),
        software=versions | {"platform": sys.platform},
        device=str(recorder.device),
        device_name=recorder.device.name(),
        has_trainer=program.has_trainer,
        model=program.describe_model(),
        arguments=program.describe_arguments(),
        limits=recorder.limits(),
        sources={
            "process": recorder.process.quality,
            "tensors": recorder.tensor_quality,
            "reserved": recorder.reserved_quality,
            "timing": open_timer(recorder.device).quality,
            "workers": SAMPLED if program.has_workers else UNAVAILABLE,
        },
    )
    return replace(redacted(header), started=time.time_ns())  # last, since the run's clock starts next


def _name_run(*, is_setting_up: bool) -> str:
    """Alike on every rank. `secrets` leaves Python's seeded generator alone, and differs between runs of one seed."""
    own = int(time.time()) << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
    if not is_setting_up:
        own = first_ranks_number(own) or own
    elif paddle.distributed.get_world_size() > 1:  # the ranks may not have met yet, but they have one launcher
        own = int(psutil.Process(os.getppid()).create_time()) << _RANDOM_BITS | os.getppid()
    seconds, suffix = divmod(own, 1 << _RANDOM_BITS)
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{suffix:06x}"
