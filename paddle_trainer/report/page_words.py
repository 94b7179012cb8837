"""The page's names for identifiers, the messages of its scripts, and code inside a sentence."""

import json
import re
from collections.abc import Iterator

from paddle_trainer.language import Phrase, translate

# For each language: its tag in HTML, and its name in itself.
LANGUAGE_NAMES = {"en": ("en", "English"), "zh": ("zh-CN", "中文")}

_FINDINGS = {
    "out_of_memory": Phrase("Out of memory"),
    "refused": Phrase("Refused"),
    "killed": Phrase("Killed"),
    "stall": Phrase("Stall"),
    "slowdown": Phrase("Slowdown"),
    "memory_growth": Phrase("Memory growth"),
    "unusual_input": Phrase("Unusual input"),
    "eval_accumulation": Phrase("Predictions pile up"),
    "near_limit": Phrase("Near a limit"),
    "idle_switch": Phrase("A setting has no effect"),
    "fragmentation": Phrase("Fragmentation"),
    "input_bound": Phrase("Slow data loading"),
    "slow_callback": Phrase("Slow callback"),
    "padding_waste": Phrase("Wasted on padding"),
    "straggler": Phrase("Straggler"),
    "rank_imbalance": Phrase("Rank imbalance"),
    "dominant_part": Phrase("Largest part"),
}
_SHARES = {
    "parameters": Phrase("Parameters"),
    "gradients": Phrase("Gradients"),
    "optimizer_state": Phrase("Optimizer state"),
    "activations": Phrase("Activations"),
    "temporaries": Phrase("Temporaries"),
    "inputs": Phrase("Inputs"),
    "ema": Phrase("EMA"),
    "data": Phrase("Data"),
    "forward": Phrase("Forward"),
    "backward": Phrase("Backward"),
    "forward_backward": Phrase("Forward and backward"),
    "optimizer": Phrase("Optimizer"),
    "other": Phrase("Other"),
    "evaluation": Phrase("evaluation"),
    "saving": Phrase("saving"),
    "logging": Phrase("logging"),
    "loading": Phrase("loading"),
}
_MESSAGE_IN_A_SCRIPT = re.compile(r'\btr\(\s*("(?:[^"\\]|\\.)*")')
# no message: a pattern
_CODE = re.compile(
    r"""
    `([^`]+)`
    | (?<![\w./-]) (
        --[a-z][\w-]*                                       # an option
        | [A-Za-z_][\w.]* = (?: "[^"]*" | \[[^]]*\] | [\w.-]*\w%? )  # a setting with its value
        | [A-Za-z_][\w.]* \( [\w.]* \)                      # a call
        | [\w.-]+ \.py (?: :\d+ )?                          # a file
        | [A-Za-z][A-Za-z0-9.]* _ [\w.]* \w                 # a name with an underscore
    )
    """,
    re.ASCII | re.VERBOSE,
)


def finding_title(identifier: str) -> str:
    return str(_FINDINGS.get(identifier, identifier))


def share_name(identifier: str) -> str:
    """Name a part of the peak, a phase, or work between steps."""
    return str(_SHARES.get(identifier, identifier))


def messages_in(script: str) -> list[str]:
    """Find the templates that a script passes to its own `tr`. Each is one literal in double quotes."""
    return [json.loads(literal) for literal in _MESSAGE_IN_A_SCRIPT.findall(script)]


def translations_for(scripts: list[str]) -> dict[str, str]:
    """Return those of the scripts' messages that differ in the current language."""
    templates = {template: translate(template) for script in scripts for template in messages_in(script)}
    return {english: translated for english, translated in templates.items() if translated != english}


def split_code(sentence: str) -> Iterator[tuple[str, str]]:
    """Yield a sentence as pairs of prose and code. Code is what stands in backticks, and what can be nothing else."""
    done = 0
    for match in _CODE.finditer(sentence):
        yield sentence[done : match.start()], match[1] or match[2]
        done = match.end()
    yield sentence[done:], ""
