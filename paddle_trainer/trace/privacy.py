"""The one rule for what a record may say of the program's own text, as docs/privacy.md describes it.

Text is shown only if it is known to be safe. The rule holds for each record that is written, and again for each that is
read, since an earlier release may have written it. So applying it twice changes nothing.
"""

import keyword
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

from msgspec.structs import replace

from paddle_trainer.trace.code_names import CodeNames
from paddle_trainer.trace.records import (
    Failure,
    Header,
    Holder,
    Holders,
    Layer,
    Lines,
    PeakPass,
    Record,
    Setup,
    Stack,
    Stall,
)
from paddle_trainer.trace.settings import public_settings
from paddle_trainer.trace.vocabulary import is_field_name, looks_like_code

R = TypeVar("R", bound=Record)

FIRST_PRIVATE_VERSION = (1, 2)
LITERAL = '"..."'

_OUR_THREAD_NAMES = re.compile(r"MainThread|thread( 0x[0-9a-f]+)?|worker \d+")
_LITERAL_OR_COMMENT = re.compile(r"""(?:\b[bfrtu]{1,2})?("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\s*#.*""", re.IGNORECASE)
_NUMBERING = re.compile(r"(?<=[A-Za-z])(_?[0-9]{1,2}){1,2}$")
# A holder's path, such as `train.py:main:cache["key"].attribute`, has a file, and then names and keys.
_FILE_OF_PATH = re.compile(r"([^:\[]+\.py:|[^.:\[]+:|)")
_KEY_IN_PATH = re.compile(r'\["(.*?)(?:"\]|$)', re.DOTALL)
_BETWEEN_NAMES = re.compile(r"""(\["\w+"\]|\[\*\]|\[[0-9]{1,2}\]|'s cache|[.:])""")


class _Redactor:
    """Hides the text in records. `rules` has a method for each kind of record that holds any."""

    def __init__(self, is_in_code: Callable[[str], bool], *, is_of_earlier_release: bool = False) -> None:
        self._is_in_code = is_in_code
        self._is_of_earlier_release = is_of_earlier_release
        self._hidden_layers: dict[str, str] = {}  # a layer keeps its number from record to record
        self.rules: dict[type, Callable[[Any], Any]] = {
            Header: self._redact_setup,
            Setup: self._redact_setup,
            Layer: self._redact_layer,
            Lines: self._redact_lines,
            PeakPass: self._redact_peak_pass,
            Holders: self._redact_holders,
            Failure: self._redact_failure,
            Stall: _redact_stall,
        }

    def _is_name(self, text: str) -> bool:
        """Tell a name from data. One that a loop has numbered, as `Branch_2`, counts as its stem does."""
        return is_field_name(text) or self._is_in_code(text) or self._is_in_code(_NUMBERING.sub("", text))

    def _redact_setup(self, record: Header | Setup) -> Header | Setup:
        blocks = list(map(self._public_layer_path, record.model.blocks))
        model = replace(record.model, config=self._public_settings(record.model.config), blocks=blocks)
        return replace(record, model=model, arguments=self._public_settings(record.arguments))

    def _redact_layer(self, record: Layer) -> Layer:
        return replace(record, name=self._public_layer_path(record.name))

    def _redact_peak_pass(self, record: PeakPass) -> Lines | PeakPass:
        return self._redact_lines(replace(record, layers=list(map(self._redact_layer, record.layers))))

    def _redact_lines(self, record: Lines | PeakPass) -> Lines | PeakPass:
        lines = [
            replace(line, text=self._public_code(line.text), layer=self._public_layer_path(line.layer))
            for line in record.lines
        ]
        return replace(record, lines=lines)

    def _redact_holders(self, record: Holders) -> Holders:
        return replace(record, grown=self._public_holders(record.grown), large=self._public_holders(record.large))

    def _redact_failure(self, record: Failure) -> Failure:
        layer = record.layer and self._public_layer_path(record.layer)
        return replace(record, layer=layer, holders=self._public_holders(record.holders))

    def _public_settings(self, settings: dict[str, object]) -> dict[str, object]:
        return public_settings(settings, self._is_name, were_scrubbed=self._is_of_earlier_release)

    def _public_layer_path(self, path: str) -> str:
        return ".".join(map(self._public_layer_name, path.split(".")))

    def _public_layer_name(self, name: str) -> str:
        """Replace a name that was made of data with a number, so that layers stay apart."""
        if name not in self._hidden_layers and (not name or self._is_name(name)):
            return name
        return self._hidden_layers.setdefault(name, f"<{len(self._hidden_layers) + 1}>")

    def _public_code(self, line: str) -> str:
        """Remove a source line's literals and comments, or all of it if some text may be left."""
        code = _LITERAL_OR_COMMENT.sub(_replace_literal_or_comment, line)
        outside_literals = code.replace(LITERAL, "()")
        if '"' in outside_literals or "'" in outside_literals:
            return ""
        if self._is_of_earlier_release and _may_be_in_a_string(line, outside_literals):
            return ""
        return code

    def _public_holders(self, holders: list[Holder]) -> list[Holder]:
        """Hide the data in holders' paths. Those that only a hidden key told apart become one."""
        merged: dict[tuple[str, str, str], Holder] = {}
        for holder in holders:
            public = replace(holder, path=self._public_holder_path(holder.path))
            kind = public.path, public.type, public.item
            if kind in merged:
                public = _merge_holders(merged[kind], public)
            merged[kind] = public
        return list(merged.values())

    def _public_holder_path(self, path: str) -> str:
        _, file, rest = _FILE_OF_PATH.split(path, maxsplit=1)
        parts = _BETWEEN_NAMES.split(_KEY_IN_PATH.sub(_public_key, rest))
        for index in range(0, len(parts), 2):  # the separators lie between these
            if parts[index] and not self._is_name(parts[index]):
                parts[index] = "*"
        return file + "".join(parts)


def _replace_literal_or_comment(match: re.Match[str]) -> str:
    is_literal = match[1] is not None
    return LITERAL if is_literal else ""


def _public_key(match: re.Match[str]) -> str:
    if is_field_name(match[1]):
        return match[0]
    return "[*]"


def _merge_holders(one: Holder, other: Holder) -> Holder:
    capacity = None
    if one.capacity is not None and other.capacity is not None:
        capacity = one.capacity + other.capacity
    return replace(
        one,
        count=one.count + other.count,
        shape=one.shape if one.shape == other.shape else None,
        tensor_bytes=one.tensor_bytes + other.tensor_bytes,
        host_bytes=one.host_bytes + other.host_bytes,
        has_graph=one.has_graph or other.has_graph,
        graph_bytes=one.graph_bytes + other.graph_bytes,
        shares_graphs=one.shares_graphs or other.shares_graphs,
        added=(one.added or 0) + (other.added or 0) or None,
        capacity=capacity,
    )


def _redact_stall(record: Stall) -> Stall:
    threads = list(map(_without_given_name, record.threads))
    workers = list(map(_without_given_name, record.workers))
    return replace(record, threads=threads, workers=workers)


def _without_given_name(stack: Stack) -> Stack:
    if _OUR_THREAD_NAMES.fullmatch(stack.name):
        return stack
    return replace(stack, name="thread")


def _may_be_in_a_string(line: str, outside_literals: str) -> bool:
    """Guess whether a line whose file is not at hand lies inside a string. Only an f-string's braces run code there."""
    if any(sign in line for sign in ('"""', "'''", "{", "}")) or not outside_literals.isascii():
        return True
    tokens = re.findall(r"\w+|\S", outside_literals)
    is_operand = [token.isidentifier() and not keyword.iskeyword(token) for token in tokens]
    return any(first and second for first, second in pairwise(is_operand))  # two words in a row are prose


_code_names = CodeNames()
_RULES_FOR_WRITING = _Redactor(_code_names.__contains__).rules
_RULES_FOR_READING = _Redactor(lambda name: True).rules  # its names were judged as it was written
_RULES_FOR_EARLIER_FORMATS = _Redactor(looks_like_code, is_of_earlier_release=True).rules  # that run's code is gone
_MAY_FOLLOW_NEW_CODE = (Header, Setup, Holders)


def redacted(record: R) -> R:
    """Hide the program's text in a record. Every record passes here before any sink sees it."""
    if type(record) not in _RULES_FOR_WRITING:
        return record
    rule: Callable[[R], R] = _RULES_FOR_WRITING[type(record)]
    if isinstance(record, Failure):  # memory may have run out
        _code_names.search_only_for(_names_to_judge(record))
        public = rule(record)
        _code_names.expect_new_code()
        return public
    if isinstance(record, _MAY_FOLLOW_NEW_CODE):
        _code_names.expect_new_code()
    return rule(record)


def _names_to_judge(failure: Failure) -> set[str]:
    """Collect the names that redacting a failure will look for in the code."""
    names: set[str] = set()

    def collect(name: str) -> bool:
        names.add(name)
        return False

    _Redactor(collect).rules[Failure](failure)
    return names


def redacted_on_reading(records: list[R], version: tuple[int, int]) -> list[R]:
    """Hide the program's text in records that were read from a trace of this format version."""
    rules = _RULES_FOR_READING
    if version < FIRST_PRIVATE_VERSION:
        rules = _RULES_FOR_EARLIER_FORMATS
    if rules.keys().isdisjoint(map(type, records)):  # as nearly all are steps
        return records
    return [rules[type(record)](record) if type(record) in rules else record for record in records]
