"""Finds a folder for temporary files that take no memory."""

import os
import tempfile
from pathlib import Path

import psutil

_IN_MEMORY = ("tmpfs", "ramfs")


def folder_on_disk() -> Path:
    """Return the system's temporary folder or, if that lies in memory, as /tmp often does, another that does not."""
    usual = Path(tempfile.gettempdir())
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    for folder in (usual, Path("/var/tmp"), Path.cwd()):
        real = folder.resolve()
        kind = next((kinds[place] for place in (real, *real.parents) if place in kinds), None)
        if kind not in _IN_MEMORY and os.access(real, os.W_OK):
            return real
    return usual
