"""Writes commands for the user to paste into this system's shell."""

import re
import shlex
import sys

_PLAIN_ON_WINDOWS = re.compile(r"[\w\\/:.~+=-]+")


def command_line(*words: str) -> str:
    if sys.platform == "win32":
        return " ".join(map(_quoted_for_windows, words))
    return shlex.join(words)


def one_after_another(*commands: str) -> str:
    """Join commands that stand on an indented line. The PowerShell that comes with Windows has no `&&`."""
    if sys.platform == "win32":
        return "\n    ".join(commands)
    return " && ".join(commands)


def _quoted_for_windows(word: str) -> str:
    """Quote a path or a requirement. `subprocess.list2cmdline` is not for a shell, and leaves `pyarrow<21` bare."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    return f'"{word}"'
