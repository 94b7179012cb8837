"""A value for each lever, and the values among which a budget may choose."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paddle_trainer.arguments import option
from paddle_trainer.language import tr
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Lever, Value
from paddle_trainer.levers.pricing import Workload
from paddle_trainer.spelling import spelled

# These move bytes and change no operator. So they need no probes, and what they save is calculated.
OFFLOAD_ACTIVATIONS, OFFLOAD_STATE = MOVING = ("offload_activations", "offload_optimizer_state")


class Choice(Mapping[str, int]):
    """The levers that are on, as a mapping from each one's setting to its value. It never changes.

    Each setting is also an attribute, such as `choice.loss_chunk_size`, which is None or 0 while that lever is off.
    """

    def __init__(self, **values: Value) -> None:
        self._on: dict[str, int] = {}
        for lever in LEVERS:
            value = values.pop(lever.setting, None)
            if value:
                self._on[lever.setting] = value
        if values:
            raise TypeError(f"No lever has the setting {next(iter(values))}")  # no message: a bug of ours

    @classmethod
    def of(cls, args: object) -> "Choice":
        """Return what the user has set."""
        return cls(**asked_values(args))

    def with_values(self, **values: Value) -> "Choice":
        return Choice(**{**self._on, **values})

    def in_whole_batches(self) -> "Choice":
        return self.with_values(micro_batch_size=None)

    def without_moving(self) -> "Choice":
        return self.with_values(**dict.fromkeys(MOVING))

    def levers(self) -> list[Lever]:
        """List the levers that are on."""
        return [lever for lever in LEVERS if lever.setting in self._on]

    def forecast_part(self) -> "Choice":
        """Leave out the levers whose saving no forecast shows."""
        return Choice(**{lever.setting: self[lever.setting] for lever in self.levers() if lever.is_forecast})

    def __getattr__(self, setting: str) -> Any:
        for lever in LEVERS:
            if lever.setting == setting:
                return self._on.get(setting, lever.off)
        raise AttributeError(setting)

    def __getitem__(self, setting: str) -> int:
        return self._on[setting]

    def __iter__(self) -> Iterator[str]:
        return iter(self._on)

    def __len__(self) -> int:
        return len(self._on)

    def __hash__(self) -> int:
        return hash(tuple(self._on.items()))

    def __str__(self) -> str:
        return ", ".join(spelled(setting, value) for setting, value in self._on.items()) or tr("whole batches")

    def __repr__(self) -> str:
        return f"Choice({', '.join(f'{setting}={value}' for setting, value in self._on.items())})"


def asked_values(args: object) -> dict[str, Value]:
    """Return each lever's argument as the user gave it: None if they left it out, and 0 or False if they forbid it."""
    return {lever.setting: option(args, lever.setting) for lever in LEVERS}


Candidates = Mapping[str, Sequence[Value]]  # by setting, from the fastest to the lightest


def candidates_for(work: Workload, asked: Mapping[str, Value]) -> Candidates:
    """List what may be picked for each lever that probes show. Those of one that the user has set start with theirs."""
    candidates = {}
    for lever in LEVERS:
        if lever.is_forecast and lever.setting not in MOVING:
            candidates[lever.setting] = _values_from(asked.get(lever.setting), lever, work)
    return candidates


def ever_lighter_passes(candidates: Candidates) -> list[Choice]:
    """List whole-batch choices to probe in turn: the fastest, and then with one more lever on each time."""
    choice = Choice(**{setting: values[0] for setting, values in candidates.items()})
    choices = [choice]
    for lever in LEVERS:
        values = candidates.get(lever.setting, ())
        if len(values) > 1:
            # A formula's probes are alike for all values, and the mildest comes closest to the plain pass.
            value = values[1] if lever.has_formula else values[-1]
            choice = choice.with_values(**{lever.setting: value})
            choices.append(choice)
    return list(dict.fromkeys(each.in_whole_batches() for each in choices))


def _values_from(asked: Value, lever: Lever, work: Workload) -> Sequence[Value]:
    values = lever.values(work)
    if asked is None:
        return values
    if not lever.may_change(asked):
        return [asked]
    if lever.lightness(asked) <= lever.lightness(values[0]):
        return values
    return [asked, *(value for value in values if lever.lightness(value) > lever.lightness(asked))]
