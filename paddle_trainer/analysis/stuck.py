"""Reads the stacks of a stall: which line is stuck, whether it is the program's own business, or what it waits for."""

import re
from itertools import takewhile

from paddle_trainer.trace.frames import is_plumbing, scripts_line
from paddle_trainer.trace.records import DEVICE_READ, OWN_CODE, WORK, Frame, Header, Stack, Stall

_COLLECTIVE = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_scatter|broadcast|barrier|scatter|gather|reduce|send|recv"
)
_WORKING_FOLDERS = (
    "io/",
    "reader/",
    "batch.py",
    "nn/layer/layers.py",
    "jit/",
    "optimizer/",
    "amp/grad_",
    "framework/io",
)
_BACKWARD = ("backward", "grad")
# Paddle's functions that return only once the device has caught up.
_DEVICE_READS = frozenset(
    ("item", "_float_", "_int_", "_long_", "_index_", "__nonzero__", "__array__", "cpu", "to_tensor", "synchronize")
)


def _is_in(frame: Frame, folder: str) -> bool:
    """Tell whether a frame is in this folder of Paddle's. A user's may be named "paddle" too, as in its images."""
    return f"/paddle/{folder}" in frame.file.replace("\\", "/") and is_plumbing(frame.file)


def _training(stall: Stall) -> list[Frame]:
    return stall.threads[0].frames if stall.threads else []


def _called_by_the_user(stack: list[Frame]) -> list[Frame]:
    return list(takewhile(lambda frame: is_plumbing(frame.file), stack))


def activity_in(stack: list[Frame], header: Header) -> str:
    """Tell what a thread with this stack is doing."""
    if header.device != "cpu" and _reads_device(stack):
        return DEVICE_READ
    if is_in_work(stack, header):
        return WORK
    return OWN_CODE


def is_in_work(stack: list[Frame], header: Header) -> bool:
    """Tell training from a program's own code. A Trainer's stage ends with its work, but a loop has no visible end."""
    return header.has_trainer or collective_in(stack) is not None or any(map(_is_work, stack))


def activity_of(stall: Stall, header: Header) -> str:
    """Tell what the training thread does in a stall. A dump that is still in the side file has only its stacks."""
    if stall.held_gil and stall.activity == WORK and not stall.has_ended:
        return activity_in(_training(stall), header)
    return stall.activity


def _reads_device(stack: list[Frame]) -> bool:
    if any(frame.function == "_numpy" and frame.file.endswith("paddle_patch.py") for frame in stack[:1]):
        return True  # the trainers put that in the place of `numpy`
    return any(_is_in(frame, "") and frame.function in _DEVICE_READS for frame in _called_by_the_user(stack))


def _is_work(frame: Frame) -> bool:
    if frame.function == "forward" or any(_is_in(frame, folder) for folder in _WORKING_FOLDERS):
        return True
    return _is_in(frame, "") and frame.function in _BACKWARD


def is_making_a_batch(stall: Stall) -> bool:
    """Tell whether a loader is stuck in code that no other rank can be holding up."""
    if not (waits_for_loader(stall) and _stuck_loaders(stall)):
        return False
    frames = stuck_frames(stall)
    return not (collective_in(frames) or _reads_device(frames))


def collective_of(stall: Stall) -> str | None:
    return collective_in(_training(stall))


def collective_in(stack: list[Frame]) -> str | None:
    """Name the collective that one rank of several is in."""
    frames = _called_by_the_user(stack)
    for frame in frames:
        match = _COLLECTIVE.search(frame.function)
        if match and _is_in(frame, "distributed/"):
            return match[0].replace("_", "")
    if frames and _is_in(frames[0], "distributed/"):
        return "any"
    if any(frame.function == "backward" for frame in frames):  # data parallelism's all-reduce shows no frame
        return "backward"
    return None


def is_in_pipeline(stall: Stall) -> bool:
    """Tell whether it is in Paddle's schedule, or in one that the program has made of sends and receives."""
    in_schedule = any(_is_in(frame, "distributed/fleet/meta_parallel/pipeline_") for frame in _training(stall))
    return in_schedule or collective_of(stall) in ("send", "recv")


def waits_for_loader(stall: Stall) -> bool:
    return any(_is_in(frame, "io/") for frame in _called_by_the_user(_training(stall)))


def _fetching(stacks: list[Stack]) -> list[Stack]:
    """Return the stacks that are making a batch, without the frames that a worker has from before its fork."""
    found = []
    for stack in stacks:
        ends = [depth for depth, frame in enumerate(stack.frames, 1) if _is_in(frame, "io/dataloader/fetcher")]
        if ends:
            found.append(Stack(name=stack.name, frames=stack.frames[: ends[-1]]))
    return found


def busy_workers(stall: Stall) -> list[Stack]:
    """Return the loader's workers that have a batch in hand."""
    return _fetching(stall.workers)


def _stuck_loaders(stall: Stall) -> list[Stack]:
    if waits_for_loader(stall):
        return busy_workers(stall) or _fetching(stall.threads[1:])  # Paddle fetches in a thread even without workers
    # A dump does not say which thread has the GIL. The training thread mostly gives it up inside Paddle's operators.
    if stall.held_gil and _called_by_the_user(_training(stall)):
        return _fetching(stall.threads[1:])
    return []


def stuck_frames(stall: Stall) -> list[Frame]:
    """Return the stack that is to blame: a loader's, or else the training thread's."""
    loaders = _stuck_loaders(stall)
    if loaders:
        return loaders[0].frames
    return _training(stall)


def stuck_line(stall: Stall) -> Frame | None:
    return scripts_line(stuck_frames(stall))
