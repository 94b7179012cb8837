"""Learns how the process ends. Python's exit handlers are not told, and `os._exit` does not even run them."""

import atexit
import ctypes
import functools
import gc
import os
import signal
import sys
import sysconfig
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from paddle_trainer.language import Phrase

# Windows has no signal for a crash. The process ends with the code of the exception.
_WINDOWS_CRASHES = {
    0xC0000005: Phrase("access violation"),
    0xC0000017: Phrase("out of memory"),
    0xC000001D: Phrase("illegal instruction"),
    0xC00000FD: Phrase("stack overflow"),
    0xC000012D: Phrase("the paging file is too small"),
    0xC0000135: Phrase("a DLL was not found"),
    0xC0000374: Phrase("heap corruption"),
    0xC0000409: Phrase("native code aborted"),
}


def describe_windows_crash(status: int) -> str | None:
    """Name the crash behind an exit status, if it is one."""
    if status not in _WINDOWS_CRASHES:
        return None
    return f"0x{status:08X} ({_WINDOWS_CRASHES[status]})"


def status_of(error: BaseException) -> int:
    """The exit status of a process that this exception ends. A negative one is a signal, as for `subprocess`."""
    if isinstance(error, KeyboardInterrupt):
        return -signal.SIGINT
    if not isinstance(error, SystemExit):
        return 1
    if error.code is None:
        return 0
    return _as_the_parent_sees(error.code) if isinstance(error.code, int) else 1


def _as_the_parent_sees(status: int) -> int:
    if sys.platform == "win32":
        return int(status) % 2**32
    return int(status) % 256


def replace_everywhere(original: Any, replacement: Callable[..., object]) -> None:
    """Replace a built-in function for good, in its own module and in each that has imported it by name."""
    functools.update_wrapper(replacement, original)
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType:
            continue
        members = vars(module)
        names = [original.__name__]
        if not str(members.get("__file__")).startswith(installed):  # to search all of Paddle would take too long
            names = list(members)
        for name in names:
            if members.get(name) is original:
                members[name] = replacement


_exit_listeners: list[Callable[[int], object]] = []


def before_os_exit(listener: Callable[[int], object]) -> None:
    """Call a listener with the status whenever the program calls `os._exit`. The latest listener comes first."""
    original = os._exit

    def exit_at_once(status: int) -> NoReturn:
        try:
            for each in reversed(_exit_listeners):
                each(_as_the_parent_sees(status))
        finally:
            original(status)

    if not _exit_listeners:
        replace_everywhere(original, exit_at_once)
    if listener not in _exit_listeners:
        _exit_listeners.append(listener)


def before_system_exit(listener: Callable[[SystemExit], object]) -> None:
    """Call it with the `SystemExit` that ends the process, whether it came from `sys.exit`, `exit` or `raise`.

    Python has no hook for that. But it reads the exception's `code` with no frame of the program left, and nothing
    else does. So `code` becomes a property.
    """
    member = vars(SystemExit)["code"]

    def read_code(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            listener(error)
        return member.__get__(error)

    def exit_with_an_instance(status: object = None, /) -> NoReturn:
        """Before Python 3.12, the built-in function may make none."""
        if status is None:
            raise SystemExit
        raise SystemExit(*status) if isinstance(status, tuple) else SystemExit(status)

    _define_exit_code(property(read_code, member.__set__, member.__delete__))
    replace_everywhere(sys.exit, exit_with_an_instance)
    # A built-in class is never freed, and nor would be all that the listener leads to. The server of the ranks' store
    # would then outlive Paddle's libraries, and abort the process if another rank hung up meanwhile.
    atexit.register(_define_exit_code, member)


def _define_exit_code(descriptor: object) -> None:
    [attributes] = gc.get_referents(vars(SystemExit))  # the dict behind the read-only view
    attributes["code"] = descriptor
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
