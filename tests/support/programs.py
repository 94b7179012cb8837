"""Runs a real Python process, for tests of what happens at start-up. For all else `isolated` is much faster."""

import os
import subprocess
import sys

from tests.support.isolation import REPOSITORY, TIMEOUT_SECONDS


def run_python(*arguments, cwd=None, first_on_path=(), timeout=TIMEOUT_SECONDS, **environment):
    """Return the `CompletedProcess`, with its output as text. Folders in `first_on_path` hide installed packages."""
    path = os.pathsep.join(map(str, [*first_on_path, REPOSITORY]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def quickly(imports):
    """Wrap source code so that the garbage collector, which takes a third of the time of imports, leaves them be."""
    return f"import gc\ngc.disable()\n{imports}\ngc.freeze()\ngc.enable()"


def write_distribution(folder, name, version, **sources):
    """Install a package by hand: its metadata, and each keyword as a package with that source."""
    record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    for package, source in sources.items():
        (folder / package).mkdir(exist_ok=True)
        (folder / package / "__init__.py").write_text(source)
