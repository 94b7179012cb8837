"""Parses and checks the sizes and numbers that people write."""

import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real

from paddle_trainer.language import Phrase, tr

_FORMS = Phrase('Write it as "20GiB" or "512m" (powers of 1024), "20 GB" (powers of 1000), or "90%" of the memory.')
_LONGEST = 40
_AMOUNT = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-zA-Z]+|%)")
# A lone letter is binary, as it is for Docker, Slurm and Java.
_UNITS = {"b": 1} | {
    prefix + suffix: (1000 if suffix == "b" else 1024) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "i", "ib", "b")
}


@dataclass(frozen=True)
class Budget:
    """A number of bytes or, if `is_share`, a fraction of all the memory."""

    amount: Fraction
    is_share: bool = False

    def of(self, capacity: int) -> int:
        """Return the bytes that it stands for, in a memory of this capacity."""
        if self.is_share:
            return int(self.amount * capacity)
        return int(self.amount)


def parse_budget(text: object, name: str = "budget") -> Budget:
    """Parse a size such as "20GiB" or "90%". Raises a ValueError that calls it `name` and lists the accepted forms."""
    match = None
    if isinstance(text, str) and len(text) <= _LONGEST:
        match = _AMOUNT.fullmatch(text.strip())
    if match is None or match[2].lower() not in (*_UNITS, "%"):
        given = repr(text)[:_LONGEST]
        raise ValueError(
            tr("{name} needs a number and its unit, not {given}. {forms}", name=name, given=given, forms=_FORMS)
        )
    number, unit = Fraction(match[1]), match[2].lower()
    if unit == "%":
        if not 0 < number <= 100:
            raise ValueError(
                tr(
                    "{name} must be above 0% and at most 100%, not {text!r}. {forms}",
                    name=name,
                    text=text,
                    forms=_FORMS,
                )
            )
        return Budget(number / 100, is_share=True)
    if number * _UNITS[unit] < 1:
        raise ValueError(
            tr("{name} must be at least one byte, not {text!r}. {forms}", name=name, text=text, forms=_FORMS)
        )
    return Budget(number * _UNITS[unit])


def positive_number(name: str, value: object) -> float:
    """Return a number above 0 as a float. Raises a ValueError that calls the value `name`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ValueError(tr("{name} must be a number above 0, not {value!r}", name=name, value=value))
    return float(value)


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Return an integer, Python's or NumPy's, as an int. Raises a ValueError that calls the value `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(
            tr("{name} must be a whole number, {least} or more, not {value!r}", name=name, least=least, value=value)
        )
    return int(value)
