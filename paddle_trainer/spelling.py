"""Writes a setting as the user of this process would: as an argument, or as a line of PaddleFormers' YAML file."""

import inspect
import json
import re
import sys
import traceback

FORMERS_COMMAND = "paddleformers-cli"  # its name among a trace's software
_ITS_MODULE = "paddleformers.cli.train.tuner"
_WORD = re.compile(r"[A-Za-z]\w*", re.ASCII)
_WORDS_OF_YAML = ("true", "false", "yes", "no", "on", "off", "null")  # none of these reads as text unless it is quoted


def is_in_formers_command() -> bool:
    """Tell whether `paddleformers-cli train` has called this. A script may import the same classes for itself."""
    if _ITS_MODULE not in sys.modules:
        return False
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == _ITS_MODULE for frame, _ in frames)


def yaml_value(value: object) -> str:
    if isinstance(value, str) and _WORD.fullmatch(value) and value.lower() not in _WORDS_OF_YAML:
        return value
    return json.dumps(value, ensure_ascii=False, default=int)


def spelled(name: str, value: object) -> str:
    """Write one of our own arguments with its value."""
    if is_in_formers_command():
        return f"`{name}: {yaml_value(value)}`"
    return f"{name}={value}"
