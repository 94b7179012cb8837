"""Reads the stacks of a stall: which line is stuck, whether it is the program's own business, or what it waits for."""

import re
from itertools import takewhile

from paddle_trainer.trace.frames import describe_frame, is_plumbing, scripts_line
from paddle_trainer.trace.records import DEVICE_READ, OWN_CODE, WORK, Frame, Header, Stack, Stall

_COLLECTIVE = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_scatter|broadcast|barrier|scatter|gather|reduce|send|recv"
)
_NAMES = {"allreduce": "all-reduce", "allgather": "all-gather", "alltoall": "all-to-all"}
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
    """A user's folder may be named "paddle" too, as it is in Paddle's images."""
    return f"/paddle/{folder}" in frame.file.replace("\\", "/") and is_plumbing(frame.file)


def _training(stall: Stall) -> list[Frame]:
    return stall.threads[0].frames if stall.threads else []


def _called_by_the_user(stack: list[Frame]) -> list[Frame]:
    return list(takewhile(lambda frame: is_plumbing(frame.file), stack))


def activity_in(stack: list[Frame], header: Header) -> str:
    if header.device != "cpu" and _reads_device(stack):
        return DEVICE_READ
    return WORK if is_in_work(stack, header) else OWN_CODE


def is_in_work(stack: list[Frame], header: Header) -> bool:
    """A Trainer's stage ends with its work. A program's own loop has no visible end, so only the stack tells."""
    return header.has_trainer or collective_in(stack) is not None or any(map(_is_work, stack))


def activity_of(stall: Stall, header: Header) -> str:
    """A dump that is still in the side file has only its stacks."""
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
    """Whether a loader is stuck in code that no other rank can be holding up."""
    if not (waits_for_loader(stall) and _stuck_loaders(stall)):
        return False
    frames = stuck_frames(stall)
    return not (collective_in(frames) or _reads_device(frames))


def collective_of(stall: Stall) -> str | None:
    return collective_in(_training(stall))


def collective_in(stack: list[Frame]) -> str | None:
    """For one rank of several. Data parallel exchanges gradients inside backward, which shows no frame for it."""
    frames = _called_by_the_user(stack)
    for frame in frames:
        if _is_in(frame, "distributed/") and (match := _COLLECTIVE.search(frame.function)):
            return _NAMES.get(match[0].replace("_", ""), match[0].replace("_", "-"))
    if any(_is_in(frame, "distributed/") for frame in frames[:1]):
        return "a collective"
    return "backward's all-reduce" if any(frame.function == "backward" for frame in frames) else None


def is_in_pipeline(stall: Stall) -> bool:
    """In Paddle's schedule, or in one that the program has made of sends and receives."""
    in_schedule = any(_is_in(frame, "distributed/fleet/meta_parallel/pipeline_") for frame in _training(stall))
    return in_schedule or collective_of(stall) in ("send", "recv")


def waits_for_loader(stall: Stall) -> bool:
    return any(_is_in(frame, "io/") for frame in _called_by_the_user(_training(stall)))


def _fetching(stacks: list[Stack]) -> list[Stack]:
    """Those that are making a batch, without the frames that a worker has from before its fork."""
    found = []
    for stack in stacks:
        ends = [n for n, frame in enumerate(stack.frames, 1) if _is_in(frame, "io/dataloader/fetcher")]
        found += [Stack(name=stack.name, frames=stack.frames[: ends[-1]])] if ends else []
    return found


def _stuck_loaders(stall: Stall) -> list[Stack]:
    """Paddle fetches rows in a thread even without workers.

    A dump does not say which thread has the GIL. The training thread mostly gives it up inside Paddle's operators.
    """
    if waits_for_loader(stall):
        return _fetching(stall.workers) or _fetching(stall.threads[1:])
    return _fetching(stall.threads[1:]) if stall.held_gil and _called_by_the_user(_training(stall)) else []


def stuck_frames(stall: Stall) -> list[Frame]:
    loaders = _stuck_loaders(stall)
    return loaders[0].frames if loaders else _training(stall)


def stuck_line(stall: Stall) -> Frame | None:
    return scripts_line(stuck_frames(stall))


def describe_line(stall: Stall) -> str:
    line = stuck_line(stall)
    return f" in {describe_frame(line)}" if line else ""


def describe_threads(stall: Stall) -> list[str]:
    """Sentences on what the line alone does not tell."""
    loaders, said = _stuck_loaders(stall), []
    if stall.workers and waits_for_loader(stall):
        busy = len(_fetching(stall.workers))
        where = f"That line is in {loaders[0].name}. " if busy else ""
        said.append(f"{where}Of {len(stall.workers)} loader workers, {busy or 'none'} had a batch in hand.")
    if stall.held_gil:
        suspects = [] if waits_for_loader(stall) else [*stall.threads[:1], *_fetching(stall.threads[1:])]
        others = (line for stack in suspects if (line := scripts_line(stack.frames)) and line != stuck_line(stall))
        also = next((f", there or in another thread's {describe_frame(line)}" for line in others), "")
        said.append(f"No Python thread could run: native code held the GIL{also}, or the process was suspended.")
    return said
