"""The device that tests run on: the one that `TEST_DEVICE` names, such as "gpu", or else the plug-in in `plugin/`.

Paddle runs its real caching allocator on the plug-in, with "Allocated" and "Reserved", release and retry, and the
real `MemoryError`. It has float16, bfloat16 and collectives. It has no fused attention, no pinned memory and no
`paddle.device.cuda`.

Work is done on the spot until `make_asynchronous` is called. From then on collectives and copies return at once and
finish later, in the order of their streams and events. Kernels run on the host, so each first waits for its stream. A
rank whose peer is late therefore passes its collective, and blocks at its next read, synchronisation or kernel.

An operator that `plugin/kernels.cc` lacks falls back to the CPU, which distorts: an in-place result gets a new buffer,
and some results stay on the host. Suspect that first when a figure is odd only on this device.

It holds 1 GiB, or `TESTDEV_CAPACITY` bytes, until `set_device_capacity` changes that. Paddle reports the capacity as
`paddle.base.core.get_device_properties("testdev", 0).total_memory`; the public `paddle.device.get_device_properties`
refuses such a device, and no call gives the free memory.
"""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import stack

NAME = "testdev"
CARD = os.environ.get("TEST_DEVICE")
LIBRARY = f"lib{NAME}.so"
SOURCES = Path(__file__).with_name("plugin")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paddle-trainer-tests")

# Each operator that falls back copies its tensors. Fresh pages for each copy would take a third of the time.
_KEEP_FREED_MEMORY = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 32}:glibc.malloc.hugetlb=1"

needs_plugin = pytest.mark.skipif(bool(CARD), reason="knows the plug-in's name or size")


def find_compiler():
    return shutil.which(os.environ.get("CXX", "g++"))


def build(compiler, mailbox):
    """Compile the plug-in unless it is cached, and return the environment variables that make Paddle load it.

    Ranks leave their messages to each other in the folder `mailbox`.
    """
    environment = {
        "TESTDEV_MAILBOX": str(mailbox),
        "FLAGS_use_stride_kernel": "0",  # Strided views need kernels that the fallback to the CPU does not provide.
        "GLIBC_TUNABLES": _KEEP_FREED_MEMORY,
    }
    if stack.OLD_PADDLE:
        plugin = _library(compiler, ["device", "streams"])
    else:
        libraries = _paddle_folder() / "libs"
        linked = [f"-L{libraries}", "-lphi", "-lphi_core", "-lcommon", f"-Wl,-rpath,{libraries}"]
        plugin = _library(compiler, ["collectives", "device", "kernels", "streams"], linked)
        environment |= preloading(compiler, "threadless_copies")
    return environment | {"CUSTOM_DEVICE_ROOT": str(plugin.parent)}


def preloading(compiler, name):
    """Compile `plugin/NAME.cc`, and return the environment variable that makes a new process load it first."""
    library = _library(compiler, [name], ["-Wl,--as-needed", "-ldl"])
    return {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}


def _paddle_folder():
    return Path(importlib.util.find_spec("paddle").origin).resolve().parent


def _library(compiler, names, link_flags=()):
    paddle = _paddle_folder()
    command = [compiler, "-std=c++17", "-fPIC", "-O1", "-w", *([] if stack.OLD_PADDLE else ["-DPADDLE_3"])]
    shared_inputs = (SOURCES / "streams.h", paddle / "version" / "__init__.py")
    objects = []
    for source in (SOURCES / f"{name}.cc" for name in names):
        # The key leaves out the paths, so that all checkouts, and all environments with this Paddle, share the work.
        key = [command, *(path.read_bytes() for path in (source, *shared_inputs))]
        objects.append(_cached("part.o", [*command, f"-I{paddle / 'include'}", "-c", source], key))
    link = [compiler, "-shared", "-pthread", *objects, *link_flags]
    return _cached(LIBRARY, link, link)


def _cached(name, command, key):
    """What the compiler's `command` makes, in a folder named after `key`."""
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    product, draft = CACHE / digest / name, CACHE / f"{digest}.draft"
    product.parent.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Each test worker comes here.
        if not product.exists():
            subprocess.run([*command, "-o", draft], check=True)
            draft.rename(product)
    return product


def select(name):
    """Make the device `name` current in this process."""
    import paddle

    paddle.set_device(name)
    if name == NAME:
        _allow_bfloat16(paddle)
        _group_transfers(paddle)
        # Sharding stage 1 fuses tensors only on the devices in this table.
        importlib.import_module("paddle.distributed.fleet.utils.tensor_fusion_helper").alignment[NAME] = 512


def _allow_bfloat16(paddle):
    """Paddle's autocast and its sharded gradient clip take bfloat16 only on custom devices that they know by name."""

    class PaddleWithoutCustomDevices:
        CustomPlace = type("NoPlace", (), {})

        def __getattr__(self, name):
            return getattr(paddle, name)

    importlib.import_module("paddle.amp.auto_cast")._is_custom_device_bfloat16_supported = lambda: True
    clip = "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer"
    importlib.import_module(clip).paddle = PaddleWithoutCustomDevices()


def _group_transfers(paddle):
    """Paddle does not tell a custom device that transfers form a group, and an interleaved pipeline would deadlock."""
    groups = paddle.base.core.ProcessGroup
    start, end, plugin = groups._start_coalescing, groups._end_coalescing, _plugin()
    groups._start_coalescing = lambda group: (start(group), plugin.GroupStart())
    groups._end_coalescing = lambda group, *tasks: (plugin.GroupEnd(), end(group, *tasks))


def _plugin():
    return ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY)))


def set_device_capacity(size):
    """Inside an `on_device` child, make the device hold `size` bytes.

    The limit applies to what Paddle reserves from now on. Blocks in its cache stay usable, so call
    `paddle.device.empty_cache()` first when lowering it.
    """
    if CARD:
        pytest.skip("only the plug-in's capacity can be set")
    _plugin().SetCapacity(ctypes.c_size_t(size))


def return_freed_memory():
    """Undo `_KEEP_FREED_MEMORY`, for a job whose tensors grow. The heap would grow with them, and look like a leak."""
    if os.environ.get("GLIBC_TUNABLES") == _KEEP_FREED_MEMORY:
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 128 << 10)
        ctypes.CDLL(None).mallopt(mmap_max, 65536)


def most_taken():
    """Inside an `on_device` child, the most that the device has ever handed out, by its own count."""
    return _count("MostTaken")


def _count(name):
    if CARD:
        pytest.skip("only the plug-in keeps counts")
    read = getattr(_plugin(), name)
    read.restype = ctypes.c_size_t
    return read()


class Waits(NamedTuple):
    blocking_copies: int
    synchronizations: int


def waits():
    """The calls so far that made the host wait for the device, whether or not it was busy.

    An operator that falls back to the CPU makes some too, so compare two runs.
    """
    return Waits(_count("BlockingCopies"), _count("Synchronizations"))


def make_asynchronous():
    """From now on collectives and copies return at once, as on a GPU. `TESTDEV_ASYNCHRONOUS=1` does so at the start."""
    if not CARD:
        _plugin().MakeAsynchronous()


def keep_busy(seconds):
    """Queue work that takes `seconds` on the current stream, as a long kernel would."""
    import paddle

    if CARD:
        pytest.skip("only the plug-in can be kept busy for a given time")
    stream = paddle.device.current_stream().stream_base.raw_stream
    _plugin().KeepBusy(ctypes.c_void_p(stream), ctypes.c_double(seconds))


def slow_the_link(bytes_a_second):
    """From now on our copies to and from the host return at once, and take their time on their stream."""
    from paddle_trainer.compat import link
    from paddle_trainer.compat.storage import bytes_of

    if CARD:
        return
    make_asynchronous()
    copy, plugin = link.CopyStream.copy, _plugin()
    stream = ctypes.c_void_p(link._stream_of(f"{NAME}:0").stream_base.raw_stream)

    def slow_copy(self, source, target):
        plugin.KeepBusy(stream, ctypes.c_double(bytes_of(source) / bytes_a_second))
        return copy(self, source, target)

    link.CopyStream.copy = slow_copy


def trap():
    """Poison the device, as an index out of range does on CUDA.

    Every later kernel, copy or wait raises `OSError`, and giving memory back to the device aborts the process.
    """
    if CARD:
        pytest.skip("only the plug-in has a trap")
    _plugin().Trap()


def time_events():
    """Make events behave as CUDA's. Paddle gives a plug-in's no `elapsed_time`, and waits for one that is dropped."""
    import paddle

    if CARD:
        return
    between, recorded = _plugin().MillisecondsBetween, []
    between.restype = ctypes.c_double
    events = paddle.base.core.CustomDeviceEvent
    record = events.record

    def elapsed_time(start, end):
        milliseconds = between(ctypes.c_void_p(start.raw_event), ctypes.c_void_p(end.raw_event))
        if milliseconds < 0:
            raise OSError("the device has not got to both events")
        return milliseconds

    def record_and_keep(event, stream):
        recorded.append(event)
        record(event, stream)

    events.elapsed_time, events.record = elapsed_time, record_and_keep
