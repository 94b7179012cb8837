"""The process behind `isolation.ForkServer`: import the stack once, then fork a child for each request.

It must compute nothing, so that each child starts with untouched counters, allocator and thread pools. Of
`paddle_trainer` it imports only what a script does that traces and then reads the summary.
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

POLL_SECONDS = 0.005


def import_paddle():
    for module in ("tests.support.models", "msgspec.json", "psutil", "rich.console", "rich.table"):
        importlib.import_module(module)


def import_upstream():
    for name in ("Trainer", "TrainingArguments", "PdArgumentParser"):
        getattr(stack.upstream("trainer"), name)
    stack.upstream("transformers").LlamaForCausalLM  # noqa: B018  PaddleFormers imports on first use.
    stack.upstream("utils.log").logger.logger.setLevel("INFO")  # At DEBUG every trainer prints 200 settings.


def import_tracer():
    for module in ("paddle_trainer.session.tracer", "paddle_trainer.analysis.summary", "tests.support.training"):
        importlib.import_module(module)


def import_command():
    for module in ("cli.launcher", "transformers.auto.tokenizer", "transformers.auto.processing"):
        stack.upstream(module)


# Upstream has three times as many modules as Paddle, and each search for a leak or a name goes through them all.
IMPORTS = {
    "tracer": (import_paddle, import_tracer),
    "upstream": (import_paddle, import_upstream),
    "trainer": (import_paddle, import_upstream, import_tracer, stack.ours),
    "command": (import_paddle, import_upstream, import_tracer, import_command),  # PaddleFormers'
}


def preload(imports):
    gc.disable()  # Imports leave little garbage, and searching for it takes a sixth of their time.
    for step in IMPORTS[imports]:
        step()
    # A collection in a child would otherwise visit, and so copy, every page of these modules.
    gc.freeze()
    gc.enable()


def serve(connection, device, imports):
    folders = {}  # of the running children, by their process id
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            # A handler of SIGCHLD would miss a signal that comes just before a blocking read, so this polls.
            while folders and not connection.poll(POLL_SECONDS):
                reap(folders)
            folder, working_dir, environment = connection.recv()
            pid = os.fork()
            if pid == 0:
                connection.close()
                run_child(folder, working_dir, environment, device, imports)
            os.setpgid(pid, pid)
            folders[pid] = folder
            connection.send(pid)
    for pid in folders:
        os.killpg(pid, signal.SIGKILL)


def reap(folders):
    """Write the exit status of each child that has ended into its folder."""
    for pid, folder in list(folders.items()):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            del folders[pid]
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)  # Loader workers outlive their parent.
            (folder / "draft").write_text(str(os.waitstatus_to_exitcode(status)))
            (folder / "draft").rename(folder / "status")


def run_child(folder, working_dir, environment, device, imports):
    """Call the function, save its outcome, and exit without ever returning into the server's loop."""
    status = 1
    try:
        become_own_process(folder, working_dir, environment)
        kind, value, trace = call(folder / "call", device, imports)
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


def call(request, device, imports):
    try:
        function, args, kwargs = pickle.loads(request.read_bytes())
        select(device)
        lost = []  # a thread's exception would otherwise only be printed
        sys.unraisablehook = lambda raised: lost.append(raised) if "Ticker" in repr(raised.object) else None
        result = function(*args, **kwargs)
        if lost:
            raise lost[0].exc_value
        if imports == "tracer" and stack.UPSTREAM in sys.modules:
            raise RuntimeError("this test uses upstream, by a name that tests/support/selection.py must list")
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
    descriptor, device_name, chosen_imports = sys.argv[1:]
    if device_name != CARD:  # Importing Paddle starts a real GPU's driver, which does not survive a fork.
        preload(chosen_imports)
    sys.stdout.flush()
    serve(Connection(int(descriptor)), device_name, chosen_imports)
    os._exit(0)  # Unloading Paddle takes a second and serves nothing.
