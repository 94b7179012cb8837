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
from paddle_trainer.trace.records import Failure, Header, Holder, Holders, Layer, Lines, Record, Setup, Stack, Stall
from paddle_trainer.trace.settings import public_settings
from paddle_trainer.trace.vocabulary import is_field_name, looks_like_code

R = TypeVar("R", bound=Record)

FIRST_PRIVATE_VERSION = (1, 2)
LITERAL = '"..."'

_OUR_THREAD_NAMES = re.compile(r"MainThread|thread( 0x[0-9a-f]+)?|worker \d+")
_LITERAL_OR_COMMENT = re.compile(r"""(?:\b[bfrtu]{1,2})?("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\s*#.*""", re.IGNORECASE)
_FILE_OF_HOLDER = re.compile(r"([^:\[]+\.py:|[^.:\[]+:|)")
_NUMBERING = re.compile(r"(?<=[A-Za-z])(_?[0-9]{1,2}){1,2}$")
_KEY = re.compile(r'\["(.*?)(?:"\]|$)', re.DOTALL)
_STEP_OF_PATH = re.compile(r"""(\["\w+"\]|\[\*\]|'s cache|[.:])""")


class _Redactor:
    def __init__(self, is_in_code: Callable[[str], bool], *, is_of_earlier_release: bool = False) -> None:
        self._is_in_code = is_in_code
        self._is_of_earlier_release = is_of_earlier_release
        self._layer_names: dict[str, str] = {}  # a layer keeps its name from record to record
        self._hidden_layers = 0
        self.rules: dict[type, Callable[[Any], Any]] = {
            Header: self._setup,
            Setup: self._setup,
            Layer: self._layer,
            Lines: self._lines,
            Holders: self._holders,
            Failure: self._failure,
            Stall: _stall,
        }

    def _is_name(self, text: str) -> bool:
        """One that a loop has numbered, as `Branch_2`, counts as its stem does."""
        return is_field_name(text) or self._is_in_code(text) or self._is_in_code(_NUMBERING.sub("", text))

    def _setup(self, record: Header | Setup) -> Header | Setup:
        blocks = list(map(self._layer_path, record.model.blocks))
        model = replace(record.model, config=self._settings(record.model.config), blocks=blocks)
        return replace(record, model=model, arguments=self._settings(record.arguments))

    def _settings(self, settings: dict[str, object]) -> dict[str, object]:
        return public_settings(settings, self._is_name, were_scrubbed=self._is_of_earlier_release)

    def _layer(self, record: Layer) -> Layer:
        return replace(record, name=self._layer_path(record.name))

    def _layer_path(self, path: str) -> str:
        return ".".join(map(self._layer_name, path.split(".")))

    def _layer_name(self, name: str) -> str:
        """One that was made of data gets a number, so that layers stay apart."""
        if name not in self._layer_names:
            is_shown = not name or self._is_name(name)
            self._hidden_layers += not is_shown
            self._layer_names[name] = name if is_shown else f"<{self._hidden_layers}>"
        return self._layer_names[name]

    def _lines(self, record: Lines) -> Lines:
        lines = [replace(line, text=self._code(line.text), layer=self._layer_path(line.layer)) for line in record.lines]
        return replace(record, lines=lines)

    def _code(self, text: str) -> str:
        code = _LITERAL_OR_COMMENT.sub(lambda match: LITERAL if match[1] else "", text)
        outside = code.replace(LITERAL, "()")
        if '"' in outside or "'" in outside or (self._is_of_earlier_release and _may_be_in_a_string(text, outside)):
            return ""
        return code

    def _holders(self, record: Holders) -> Holders:
        return replace(record, grown=self._counted(record.grown), large=self._counted(record.large))

    def _failure(self, record: Failure) -> Failure:
        layer = record.layer and self._layer_path(record.layer)
        return replace(record, layer=layer, holders=self._counted(record.holders))

    def _counted(self, holders: list[Holder]) -> list[Holder]:
        """Those that only a hidden key told apart become one, as the items of a list are."""
        alike: dict[tuple[str, str, str], Holder] = {}
        for holder in map(self._holder, holders):
            kind = holder.path, holder.type, holder.item
            alike[kind] = _together(alike[kind], holder) if kind in alike else holder
        return list(alike.values())

    def _holder(self, holder: Holder) -> Holder:
        """`train.py:main:cache["key"].attribute` has a file, names from code, and a key."""
        _, file, rest = _FILE_OF_HOLDER.split(holder.path, maxsplit=1)
        rest = _KEY.sub(lambda key: key[0] if is_field_name(key[1]) else "[*]", rest)
        parts = _STEP_OF_PATH.split(rest)
        parts[::2] = [name if not name or self._is_name(name) else "*" for name in parts[::2]]
        return replace(holder, path=file + "".join(parts))


def _together(one: Holder, other: Holder) -> Holder:
    is_bounded = one.capacity is not None and other.capacity is not None
    return replace(
        one,
        count=one.count + other.count,
        shape=one.shape if one.shape == other.shape else None,
        tensor_bytes=one.tensor_bytes + other.tensor_bytes,
        host_bytes=one.host_bytes + other.host_bytes,
        has_graph=one.has_graph or other.has_graph,
        added=(one.added or 0) + (other.added or 0) or None,
        capacity=(one.capacity or 0) + (other.capacity or 0) if is_bounded else None,
    )


def _stall(record: Stall) -> Stall:
    return replace(record, threads=list(map(_stack, record.threads)), workers=list(map(_stack, record.workers)))


def _stack(stack: Stack) -> Stack:
    return stack if _OUR_THREAD_NAMES.fullmatch(stack.name) else replace(stack, name="thread")


def _may_be_in_a_string(text: str, code: str) -> bool:
    """Without its file, a line is judged by its looks. Only an f-string's braces run code inside a string."""
    if any(sign in text for sign in ('"""', "'''", "{", "}")) or not code.isascii():
        return True
    pieces = re.findall(r"\w+|\S", code)
    is_operand = [piece.isidentifier() and not keyword.iskeyword(piece) for piece in pieces]
    return any(first and second for first, second in pairwise(is_operand))  # two words in a row are prose


_code_names = CodeNames()
_WRITING = _Redactor(_code_names.__contains__)
_READING = _Redactor(lambda name: True)  # its names were judged as it was written
_READING_EARLIER = _Redactor(looks_like_code, is_of_earlier_release=True)  # that run's code cannot be asked
_MAY_FOLLOW_NEW_CODE = (Header, Setup, Holders)


def redacted(record: R) -> R:
    """Every record passes here before any sink sees it."""
    rule: Callable[[R], R] | None = _WRITING.rules.get(type(record))
    if rule is None:
        return record
    if isinstance(record, Failure):
        with _code_names.searched_only_for(_names_in_question(record)):
            return rule(record)
    if isinstance(record, _MAY_FOLLOW_NEW_CODE):
        _code_names.expect_new_code()
    return rule(record)


def _names_in_question(failure: Failure) -> set[str]:
    asked: set[str] = set()

    def note(name: str) -> bool:
        asked.add(name)
        return False

    _Redactor(note).rules[Failure](failure)
    return asked


def redacted_on_reading(records: list[R], version: tuple[int, int]) -> list[R]:
    rules = (_READING if version >= FIRST_PRIVATE_VERSION else _READING_EARLIER).rules
    if rules.keys().isdisjoint(map(type, records)):  # as nearly all are steps
        return records
    return [rules[type(record)](record) if type(record) in rules else record for record in records]
