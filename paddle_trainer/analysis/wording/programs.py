"""What each kind of program calls its settings, and which advice it words differently or cannot follow."""

from dataclasses import replace

from paddle_trainer.analysis.wording.formers_command import formers_command
from paddle_trainer.analysis.wording.settings import ProgramKind, SettingName
from paddle_trainer.analysis.wording.toolkits import toolkit_in_charge, toolkit_settings
from paddle_trainer.levers import LEVERS
from paddle_trainer.spelling import FORMERS_COMMAND
from paddle_trainer.trace.records import Header

__all__ = ["ProgramKind", "SettingName", "kind_of_program"]

_PLATFORMS_WITHOUT_WORKERS = ("darwin", "win32")  # there Paddle's loader ignores `num_workers`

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
        "eval_size": SettingName("size", "setting.size"),
        "inference_batch_size": SettingName("batch_size", "setting.batch_size"),
        "input_side": SettingName("input_side", "setting.input_side"),
        "onednn": SettingName("onednn", "setting.onednn"),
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

# It has no ZeroPaddingMapDataset, and no model that reads use_flash_attention.
_ADVICE_ON_FORMERS = {"group_by_length": "group_by_length.in_loop", "flash_attention": "flash_attention.formers"}

_SET_OUTSIDE_A_PROGRAM = ("input_side", "memory_budget")
_ADVICE_FOR_TOOLKITS = {
    "fitting_batch.accumulate": "fitting_batch",
    "halve_batch.accumulate": "halve_batch",
    "more_memory": "more_memory.alone",
    "more_workers": "more_workers.in_toolkit",
    "smaller_model.weights": "smaller_model.in_toolkit",
}
# A toolkit's user has no code to change.
_CHANGES_OF_CODE: dict[str, str | None] = {
    **dict.fromkeys(("call_less", "freeze", "less_state", "no_grad", "numpy_batches", "recompute", "slow_callback")),
    **dict.fromkeys(("group_by_length", "pad_to_longest", "pad_to_multiple", "resume_from_checkpoint")),
    **dict.fromkeys(("bound_cache", "drop_graph", "find_growth", "find_holder", "keep_less"), "report_to_toolkit"),
    **dict.fromkeys(("malloc_trim", "release_cache", "round_shapes")),
    **dict.fromkeys(("native_memory", "one_predictor", "stuck_line"), "report_to_toolkit"),
}


def _trainer(requires: str | None) -> ProgramKind:
    """Return the table of a Trainer that takes our arguments once the advice that it `requires` is followed."""
    ours = ["auto_micro_batch", *(lever.setting for lever in LEVERS)]
    settings = {name: SettingName(name) for name in _UPSTREAM_SETTINGS}
    settings |= {name: SettingName(name, requires=requires) for name in ours}
    return ProgramKind(settings)


def _without_trainer(header: Header) -> ProgramKind:
    table = toolkit_settings(header.software, has_sampler="first_bs" in header.arguments)
    program = replace(_OWN_LOOP, settings={**_OWN_LOOP.settings, **table})
    if toolkit_in_charge(header.software):
        outside = {setting: _OWN_LOOP.settings[setting] for setting in _SET_OUTSIDE_A_PROGRAM}
        program = ProgramKind({**outside, **table}, _ADVICE_FOR_TOOLKITS, _CHANGES_OF_CODE)
    if not table:
        return program
    # Paddle turns oneDNN on by itself, and only PaddleX ever turns it off. There a smaller cache saves nothing.
    useless = "onednn_capacity" if "onednn" in table else "onednn_off"
    return replace(program, advice={**program.advice, useless: None, "round_shapes": None})


def _with_trainer(header: Header) -> ProgramKind:
    if FORMERS_COMMAND in header.software:
        return formers_command(_trainer(requires=None).settings)
    requires, advice = "our_arguments", {}
    if "paddleformers" in header.software:
        requires, advice = "our_arguments.formers", _ADVICE_ON_FORMERS
    return replace(_trainer(None if header.model.has_our_arguments else requires), advice=advice)


def kind_of_program(header: Header) -> ProgramKind:
    """Return the table of the traced program, on the system where it was traced."""
    program = _with_trainer(header) if header.has_trainer else _without_trainer(header)
    if header.software.get("platform") not in _PLATFORMS_WITHOUT_WORKERS:
        return program
    settings = {setting: named for setting, named in program.settings.items() if setting != "dataloader_num_workers"}
    return replace(program, settings=settings, advice={**program.advice, "prepare_rows": "prepare_rows.alone"})
