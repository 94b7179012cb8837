"""What the benchmarks of memory share: a command line of named parts, and a fresh process for each run."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from tests.support import device
from tests.support.isolation import ForkServer

TIMEOUT_SECONDS = 1800


def parser_of(description, parts):
    """Its `parts` are the functions that the command line names, or else all of them."""

    def part(name):
        if name not in parts:
            raise argparse.ArgumentTypeError(f"no such part: {name}")
        return parts[name]

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", type=part, default=list(parts.values()))
    return parser


@contextlib.contextmanager
def open_starters(names=("cpu", device.NAME)):
    """For each device, a function that starts its argument in a fresh process with one thread."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with contextlib.ExitStack() as stack:
        folder, starters = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for name in names:
            environment = None if name == "cpu" else device.build(device.find_compiler(), folder)
            (folder / name).mkdir()
            server = stack.enter_context(ForkServer(folder / name, name, environment))
            starters[name] = stack.enter_context(server.children(folder))
        yield starters


@contextlib.contextmanager
def open_runners(names=("cpu", device.NAME)):
    """Likewise, but each function waits for the result, and hides what the process prints."""

    def runner(start):
        def run(function, /, *args, **kwargs):
            with Path(os.devnull).open("w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
                return start(function, *args, **kwargs).result(TIMEOUT_SECONDS)

        return run

    with open_starters(names) as starters:
        yield {name: runner(start) for name, start in starters.items()}
