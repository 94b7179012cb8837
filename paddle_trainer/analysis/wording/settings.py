"""What a table of settings is made of. Rules name settings as our Trainer does, and a table gives a program's names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Value = int | str | list[int]


class SettingName(NamedTuple):
    """What a program calls one setting. It may take several keys to set it."""

    name: str
    form: str = "setting"  # the key of the template that shows one key with its value
    requires: str | None = None  # the key of advice to follow before the program accepts it
    within: str | None = None  # the key of the template of an option or a call that takes them all
    twins: tuple[str, ...] = ()  # further keys that take the same value
    fixed: tuple[tuple[str, Value], ...] = ()  # further keys that it needs, with their values
    is_width_first: bool = False  # rules give a size as [height, width]

    def keys_for(self, value: Value) -> dict[str, Value]:
        if self.is_width_first and isinstance(value, list):
            value = value[::-1]
        return dict.fromkeys((self.name, *self.twins), value) | dict(self.fixed)


@dataclass(frozen=True)
class ProgramKind:
    """The table of one kind of program."""

    settings: Mapping[str, SettingName]  # advice that names any other setting is left out
    advice: Mapping[str, str | None] = field(default_factory=dict)  # the key to use instead, or None to leave it out
    kinds: Mapping[str, str | None] = field(default_factory=dict)  # likewise, for all other advice of a kind
