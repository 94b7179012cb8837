"""The keys of the YAML file that `paddleformers-cli train` reads, in PaddleFormers 1.2. Its user has no code to change.

| Looks right           | But                                                                         |
|-----------------------|-----------------------------------------------------------------------------|
| `lora: true`          | `fine_tuning` overwrites it                                                 |
| `bf16: true`          | `compute_type` overwrites it                                                |
| `recompute: true`     | There is no such key, and `recompute_granularity` needs two more beside it  |
| `use_flash_attention` | No model reads it                                                           |
"""

from collections.abc import Iterable

from paddle_trainer.analysis.wording.settings import ProgramKind, SettingName, Value

_OWN_KEYS = (
    *("fine_tuning", "max_seq_len", "packing", "padding_free", "compute_type", "fp16_opt_level"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "ignore_load_lr_and_optim"),
    *("_attn_implementation", "use_attn_mask_startend_row_indices"),
)
_FURTHER_KEYS: dict[str, tuple[tuple[str, Value], ...]] = {
    # By default a longer sample is skipped, as is one whose answer "right" cuts off. With none left, the job hangs.
    "max_seq_len": (("truncation_strategy", "left"),),
    "sharding": (("sharding_parallel_size", -1),),  # all ranks. A size of 1 in the file would turn sharding off.
}
_ADVICE: dict[str, str | None] = {
    "load_apart": "load_apart.in_yaml",
    "more_memory": "more_memory.alone",
    "more_workers": "more_workers.in_yaml",
    "prepare_rows": None,
    "resume": None,  # it finds the checkpoint by itself
    "resume_from_checkpoint": "resume_from_checkpoint.in_yaml",
    "shorten_rows": "shorten_rows.in_yaml",
    "shorten_rows.on_rank": "shorten_rows.in_yaml",
    "shorten_rows.outlier": "shorten_rows.in_yaml",
    "smaller_model": "smaller_model.in_yaml",
    "smaller_model.weights": "smaller_model.in_yaml",
    "stuck_line": "stuck_line.in_yaml",
}
_CHANGES_OF_CODE: dict[str, str | None] = {
    **dict.fromkeys(("call_less", "no_grad", "numpy_batches", "pad_to_multiple", "reduce_logits")),
    **dict.fromkeys(("bound_cache", "drop_graph", "find_growth", "find_holder", "keep_less"), "report_to_toolkit"),
    **dict.fromkeys(("even_batches", "native_memory", "slow_callback"), "report_to_toolkit"),
}


def formers_command(of_a_trainer: Iterable[str]) -> ProgramKind:
    """Return the command's table. Each argument of its Trainer is a key of the same name."""
    settings = {
        name: SettingName(name, "setting.in_yaml", fixed=_FURTHER_KEYS.get(name, ()))
        for name in (*of_a_trainer, *_OWN_KEYS)
    }
    return ProgramKind(settings, _ADVICE, _CHANGES_OF_CODE)
