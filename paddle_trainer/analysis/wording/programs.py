"""What each kind of program calls its settings, and which advice it words differently or cannot follow.

Rules name settings as our Trainer does. To serve another kind of program, add its table here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_trainer.levers import LEVERS
from paddle_trainer.trace.records import Header


class SettingName(NamedTuple):
    """What a program calls one setting."""

    name: str
    form: str = "setting"  # the key of the template that shows it with a value
    requires: str | None = None  # the key of advice to follow before the program accepts it


@dataclass(frozen=True)
class ProgramKind:
    """The table of one kind of program."""

    settings: Mapping[str, SettingName]  # advice that names any other setting is left out
    advice: Mapping[str, str | None] = field(default_factory=dict)  # the key to use instead, or None to leave it out


_UPSTREAM_SETTINGS = (
    "dataloader_num_workers",
    "eval_accumulation_steps",
    "gradient_accumulation_steps",
    "ignore_save_lr_and_optim",
    "per_device_eval_batch_size",
    "per_device_train_batch_size",
    "release_grads",
    "resume_from_checkpoint",
    "sharding",
)

_OWN_LOOP = ProgramKind(
    settings={
        "dataloader_num_workers": SettingName("num_workers", "setting.of_loader"),
        "memory_budget": SettingName("memory_budget", "setting.of_run"),
        "per_device_eval_batch_size": SettingName("batch_size", "setting.batch_size"),
        "per_device_train_batch_size": SettingName("batch_size", "setting.batch_size"),
    },
    advice={
        "bound_cache.process": "bound_cache.process_with_loop",
        "find_holder": "find_holder.in_loop",
        "group_by_length": "group_by_length.in_loop",
        "pad_to_longest": "pad_to_longest.in_loop",
        "pad_to_multiple": None,
        "resume_from_checkpoint": None,
        "slow_callback": "slow_callback.in_loop",
    },
)


def _trainer(requires: str | None) -> ProgramKind:
    """Return the table of a Trainer that takes our arguments once the advice that it `requires` is followed."""
    ours = ["auto_micro_batch", *(lever.setting for lever in LEVERS)]
    settings = {name: SettingName(name) for name in _UPSTREAM_SETTINGS}
    settings |= {name: SettingName(name, requires=requires) for name in ours}
    return ProgramKind(settings)


def kind_of_program(header: Header) -> ProgramKind:
    if not header.has_trainer:
        return _OWN_LOOP
    if header.model.has_our_arguments:
        return _trainer(requires=None)
    if "paddleformers" in header.software:
        return _trainer(requires="our_arguments.formers")
    return _trainer(requires="our_arguments")
