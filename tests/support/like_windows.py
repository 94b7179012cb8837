"""Makes this package, in a process on Linux, meet Windows as it is documented. Paddle and Python still get Linux.

Call `impose` before anything else imports the package. Its modules then get stand-ins for `os`, `signal` and the like.

| Rule | Source |
|---|---|
| A module has only the names that it has in CPython 3.11 for Windows | `dir` of each module there |
| There is no /proc, and no library of Linux's | |
| `os.kill` ends the process for any signal, even 0. `os.exec*` starts another process. Both fail the test. | Python |
| Without `O_BINARY`, a descriptor writes each newline as two bytes | The C runtime |
| A file that any process has open cannot be removed or renamed, nor replaced | `CreateFile`'s share modes |
| A crash gives its parent the code of the exception | `GetExitCodeProcess` |
| There is a commit limit, and may be a job's. Two variables give the room under each at the first call. | kernel32 |
"""

import builtins
import contextlib
import ctypes
import errno
import faulthandler
import functools
import mmap
import os
import signal
import struct
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

LEFT_TO_COMMIT, LEFT_IN_JOB = "WINDOWS_LEFT_TO_COMMIT", "WINDOWS_LEFT_IN_JOB"
COMMITTED_BY_OTHERS = 3 << 30

_NAMES = {
    os: """DirEntry F_OK O_APPEND O_CREAT O_EXCL O_RDONLY O_RDWR O_TRUNC O_WRONLY PathLike R_OK SEEK_CUR SEEK_END
        SEEK_SET W_OK X_OK _exit abort access chdir chmod close closerange cpu_count curdir defpath devnull dup dup2
        environ fdopen fsdecode fsencode fspath fstat fsync ftruncate getcwd getenv getpid getppid isatty link listdir
        lseek lstat makedirs mkdir pardir path pathsep pipe read readlink remove rename replace rmdir scandir sep stat
        stat_result strerror times truncate unlink urandom utime walk""",
    signal: """Handlers NSIG SIGABRT SIGFPE SIGILL SIGINT SIGSEGV SIGTERM SIG_DFL SIG_IGN Signals default_int_handler
        getsignal raise_signal set_wakeup_fd signal strsignal valid_signals""",
    time: """get_clock_info gmtime localtime mktime monotonic monotonic_ns perf_counter perf_counter_ns process_time
        process_time_ns sleep strftime thread_time thread_time_ns time time_ns""",
    mmap: "ACCESS_COPY ACCESS_DEFAULT ACCESS_READ ACCESS_WRITE ALLOCATIONGRANULARITY PAGESIZE mmap",
    faulthandler: "cancel_dump_traceback_later disable dump_traceback dump_traceback_later enable is_enabled",
    psutil: """AccessDenied Error NoSuchProcess STATUS_RUNNING STATUS_ZOMBIE ZombieProcess boot_time cpu_count
        disk_partitions disk_usage heap_info heap_trim pid_exists swap_memory virtual_memory""",
}
_ABSENT_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
_O_BINARY = 0x8000
_CRASHES = {-signal.SIGSEGV: 0xC0000005, -signal.SIGILL: 0xC000001D, -signal.SIGABRT: 0xC0000409}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _StandIn:
    """A module with some names changed. If it is listed in `_NAMES`, it has only those besides."""

    def __init__(self, module, **changed):
        vars(self).update(changed, _module=module)

    def __getattr__(self, name):
        if self._module in _NAMES and name not in _NAMES[self._module].split():
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r} on Windows")
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def impose():
    stand_ins = {
        "sys": _StandIn(sys, platform="win32"),
        "os": _StandIn(os, name="nt", O_BINARY=_O_BINARY, open=_open, write=_write, kill=_misused, execv=_misused),
        "signal": _StandIn(signal, SIGBREAK=signal.SIGQUIT),
        "time": _StandIn(time),
        "mmap": _StandIn(mmap),
        "faulthandler": _StandIn(faulthandler),
        "psutil": _StandIn(psutil, LINUX=False, MACOS=False, POSIX=False, WINDOWS=True, Process=_Process),
        "ctypes": _StandIn(ctypes, CDLL=_load_library, PyDLL=_load_library, WinDLL=_load_library),
        "subprocess": _StandIn(subprocess, Popen=_Popen, call=_call),
    }
    real_import = builtins.__import__

    def import_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
        if _is_the_package(globals or {}):
            if name in _ABSENT_MODULES:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            if name in stand_ins:
                return stand_ins[name]
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_on_windows
    sys.addaudithook(_check_file_rules)


def _is_the_package(variables):
    return str(variables.get("__package__")).partition(".")[0] == "paddle_trainer"


def _misused(*_):
    raise SystemExit("On Windows, os.kill ends the process, and os.execv does not keep this one.")  # none catches it


_text_files = set()


def _open(path, flags, mode=0o777):
    _check_file_rules("open", (path,))
    descriptor = os.open(path, flags & ~_O_BINARY, mode)
    _text_files.discard(descriptor)
    if not flags & _O_BINARY:
        _text_files.add(descriptor)
    return descriptor


def _write(descriptor, data):
    if descriptor not in _text_files:
        return os.write(descriptor, data)
    os.write(descriptor, bytes(data).replace(b"\n", b"\r\n"))
    return len(data)


def _check_file_rules(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")) and _is_called_by_the_package():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(arguments[0]))
    if event in ("os.remove", "os.rename") and _is_called_by_the_package():
        for path in arguments[:2]:
            if isinstance(path, str | os.PathLike) and _is_open(path):
                raise PermissionError(errno.EACCES, "The file is being used by another process", str(path))


def _is_called_by_the_package():
    """Directly, or through the standard library. `tempfile` has its own way to remove an open file on Windows."""
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
        if file.endswith("tempfile.py") or not (is_standard or file == __file__):
            return _is_the_package(frame.f_globals)
        frame = frame.f_back
    return False


def _is_open(path):
    """In any process of this one's group, which a test's commands share."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_related = os.getpgid(process.pid) == os.getpgid(0)
            if is_related and os.path.realpath(path) in [file.path for file in process.open_files()]:
                return True
    return False


class _Process(psutil.Process):
    def memory_info(self):
        import resource

        memory = super().memory_info()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return SimpleNamespace(rss=memory.rss, wset=memory.rss, peak_wset=peak, vms=memory.data, private=memory.data)


class _Popen(subprocess.Popen):
    def wait(self, timeout=None):
        status = super().wait(timeout)
        return _CRASHES.get(status, status)


def _call(*args, **kwargs):
    status = subprocess.call(*args, **kwargs)
    return _CRASHES.get(status, status)


def _load_library(name):
    if name is None:
        raise TypeError("LoadLibrary() argument 1 must be str, not None")
    if name != "kernel32":
        raise FileNotFoundError(f"Could not find module {name!r} (or one of its dependencies).")
    return _kernel32()


def _committed():
    return _Process().memory_info().private


@functools.cache
def _limit(variable, default):
    return _committed() + int(os.environ.get(variable, default))


def _kernel32():
    """Its structures are read and written by their offsets on x64."""
    job_flags = {}

    def global_memory_status(reference):
        if struct.unpack_from("I", reference._obj) != (64,):
            return 0
        limit = _limit(LEFT_TO_COMMIT, 1 << 40)
        struct.pack_into("QQ", reference._obj, 24, limit + COMMITTED_BY_OTHERS, max(limit - _committed(), 0))
        return 1

    def query_job(job, kind, reference, size, _):
        if LEFT_IN_JOB not in os.environ or (job, kind, size) != (None, 9, 144):
            return 0
        struct.pack_into("I", reference._obj, 16, 0x200)
        struct.pack_into("QQ", reference._obj, 112, 0, _limit(LEFT_IN_JOB, 0))
        return 1

    def set_job(job, kind, reference, size):
        if (kind, size) == (9, 144):
            [job_flags[job.value]] = struct.unpack_from("I", reference._obj, 16)

    def assign(job, process):
        if job_flags.get(job.value, 0) & 0x2000:
            _kill_when_this_process_ends(psutil.Process(process.value))

    return SimpleNamespace(
        GlobalMemoryStatusEx=global_memory_status,
        QueryInformationJobObject=query_job,
        CreateJobObjectW=lambda attributes, name: 4,
        OpenProcess=lambda rights, inherits, pid: pid if rights & 0x101 == 0x101 else None,
        SetInformationJobObject=set_job,
        AssignProcessToJobObject=assign,
        CloseHandle=lambda handle: 1,
    )


def _kill_when_this_process_ends(child):
    reading, _ = os.pipe()
    if os.fork():
        return
    try:
        os.setsid()
        os.dup2(reading, 0)
        os.closerange(1, 1024)
        os.read(0, 1)
        child.kill()  # psutil checks that the id is still that process's
    finally:
        os._exit(0)


def environment(folder):
    """Return the variables with which each Python process imposes the rules. Its streams are in GBK, as in China."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text("from tests.support import like_windows\nlike_windows.impose()\n")
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[2])])
    return os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "gbk"}
