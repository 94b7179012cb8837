"""An accelerator for machines that have none: builds the plug-in in `device.cc`.

Paddle runs its real caching allocator on it, with the "Allocated" and "Reserved" counters, release and retry, and the
real `MemoryError`. Kernels fall back to the CPU. It has no asynchronous work, no event timing and no
`paddle.device.cuda`.

It holds 1 GiB, or `TESTDEV_CAPACITY` bytes, until `set_device_capacity` changes that. Paddle reports the capacity as
`paddle.base.core.get_device_properties("testdev", 0).total_memory`; the public `paddle.device.get_device_properties`
refuses such a device, and no call gives the free memory.
"""

import ctypes
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from tests.support import stack

NAME = "testdev"
LIBRARY = f"lib{NAME}.so"


def find_compiler():
    return shutil.which(os.environ.get("CXX", "g++"))


def build(compiler, folder):
    """Compile the plug-in into `folder`, and return the environment variables that make Paddle load it."""
    headers = Path(importlib.util.find_spec("paddle").origin).with_name("include")
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{headers}"]
    if not stack.OLD_PADDLE:
        options.append("-DHAS_DEVICE_PROPERTIES")
    subprocess.run([compiler, *options, Path(__file__).with_suffix(".cc"), "-o", folder / LIBRARY], check=True)
    # Strided views need kernels that the fallback to the CPU does not provide.
    return {"CUSTOM_DEVICE_ROOT": str(folder), "FLAGS_use_stride_kernel": "0"}


def set_device_capacity(size):
    """Inside an `on_device` child, make the device hold `size` bytes.

    The limit applies to what Paddle reserves from now on. Blocks in its cache stay usable, so call
    `paddle.device.empty_cache()` first when lowering it.
    """
    ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY))).SetCapacity(ctypes.c_size_t(size))
