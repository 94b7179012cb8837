"""The process behind `isolation.ForkServer`: import the stack once, then fork a child for each request.

It must compute nothing, so that each child starts with untouched counters, allocator and thread pools. It does not
import `paddle_trainer`, so that each child sees that import as a user's script would.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import reprlib
import signal
import sys
import traceback
from multiprocessing.connection import Connection

import pytest

from tests.support import stack
from tests.support.device import CARD, select


def preload():
    for name in ("Trainer", "TrainingArguments", "PdArgumentParser"):
        getattr(stack.upstream("trainer"), name)
    stack.upstream("transformers").LlamaForCausalLM  # noqa: B018  PaddleFormers imports on first use.
    for module in ("msgspec.json", "psutil", "rich.console", "rich.table", "tests.support.models"):
        importlib.import_module(module)
    stack.upstream("utils.log").logger.logger.setLevel("INFO")  # At DEBUG every trainer prints 200 settings.
    # A collection in a child would otherwise visit, and so copy, every page of these modules.
    gc.freeze()


def serve(connection, device):
    running = set()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            command, *arguments = connection.recv()
            if command == "poll":
                connection.send(poll(*arguments, running))
            elif pid := os.fork():
                running.add(pid)
                os.setpgid(pid, pid)
                connection.send(pid)
            else:
                connection.close()
                run_child(*arguments, device)
    for pid in running:
        os.killpg(pid, signal.SIGKILL)


def poll(pid, running):
    ended, status = os.waitpid(pid, os.WNOHANG)
    if not ended:
        return None
    running.remove(pid)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)  # Loader workers outlive their parent.
    return os.waitstatus_to_exitcode(status)


def run_child(folder, working_dir, environment, device):
    """Call the function, save its outcome, and exit without ever returning into the server's loop."""
    status = 1
    try:
        become_own_process(folder, working_dir, environment)
        kind, value, trace = call(folder / "call", device)
        print(trace, end="", file=sys.stderr)
        (folder / "outcome").write_bytes(pickle.dumps((kind, value, trace)))
        status = int(kind == "raised")
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def become_own_process(folder, working_dir, environment):
    os.setpgid(0, 0)
    os.chdir(working_dir)
    os.environ.update(environment)
    # A shell that starts a job in the background makes it ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        with (folder / name).open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)


def call(request, device):
    try:
        function, args, kwargs = pickle.loads(request.read_bytes())
        select(device)
        lost = []  # a thread's exception would otherwise only be printed
        sys.unraisablehook = lambda raised: lost.append(raised) if "Ticker" in repr(raised.object) else None
        result = function(*args, **kwargs)
        if lost:
            raise lost[0].exc_value
        return "returned", result, ""
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg, ""
    except BaseException as error:
        return "raised", portable(error), describe(error)


def portable(error):
    """The error if the test can raise it again, else None. Raising Ctrl-C or an exit there would stop pytest."""
    with contextlib.suppress(Exception):
        if isinstance(error, Exception):
            return pickle.loads(pickle.dumps(error))
    return None


def describe(error):
    """The traceback, with the values behind a failed `assert`, which pytest cannot rewrite in a child."""
    lines = traceback.format_exception(error)
    if isinstance(error, AssertionError):
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        lines += [f"    {name} = {reprlib.repr(value)}\n" for name, value in frame.f_locals.items()]
    return "".join(lines)


if __name__ == "__main__":
    if sys.argv[2] != CARD:  # Importing Paddle starts a real card's driver, which does not survive a fork.
        preload()
    sys.stdout.flush()
    serve(Connection(int(sys.argv[1])), sys.argv[2])
    os._exit(0)  # Unloading Paddle takes a second and serves nothing.
