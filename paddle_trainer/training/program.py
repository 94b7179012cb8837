"""A trainer, as the program that a session follows."""

from functools import partial
from pathlib import Path

from paddle_trainer.arguments import TracingArguments, outer_settings, scripts_names, tracing_options
from paddle_trainer.capture.census import Census, held_models, take_census
from paddle_trainer.capture.parameters import get_num_params, model_name, model_part, parameter_bytes
from paddle_trainer.compat.checkpointing import has_recompute
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.trainers import unambiguous_pad_id
from paddle_trainer.installation import TRAINERS, installed_version
from paddle_trainer.layout import Layout, layout_arguments
from paddle_trainer.levers.chunked_loss.head import can_chunk, find_head
from paddle_trainer.levers.known_code.provenance import has_parts, unknown_code
from paddle_trainer.levers.recompute.blocks import repeated_blocks
from paddle_trainer.log import harmless
from paddle_trainer.protocols import PaddleLayer, UpstreamTrainer
from paddle_trainer.session.tracer import folder_for_trainers
from paddle_trainer.trace.records import Model
from paddle_trainer.trace.settings import ALWAYS_KEPT, changed_fields, for_trace

# Where upstream's trainers keep the rest of a job's arguments. `zero_padding` is among the first.
_ARGUMENT_GROUPS = ("data_args", "gen_args", "model_args", "dpo_config", "kto_config", "args")
_MODEL_CONFIG = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    *("recompute", "recompute_granularity", "use_flash_attention", "_attn_implementation"),
)


class TrainerProgram:
    """It reads the trainer anew each time, since a user may replace any part of it."""

    has_trainer = True
    has_unlike_passes = False

    def __init__(self, trainer: UpstreamTrainer) -> None:
        self._trainer = trainer

    @property
    def model(self) -> PaddleLayer:
        return self._trainer.model

    @property
    def wrapper(self) -> PaddleLayer:
        return self._trainer.model_wrapped

    @property
    def finished_steps(self) -> int:
        return self._trainer.state.global_step

    @property
    def layer_step(self) -> int:
        return tracing_options(self._trainer.args).trace_layer_step

    @property
    def stall_seconds(self) -> float | None:
        return tracing_options(self._trainer.args).trace_stall_seconds

    @property
    def trace_dir(self) -> Path:
        args = self._trainer.args
        own = tracing_options(args).trace_dir or Path(args.output_dir, "trace")
        return folder_for_trainers() or Path(own).expanduser()

    @property
    def has_workers(self) -> bool:
        return self._trainer.args.dataloader_num_workers > 0

    @property
    def pipeline_stage(self) -> int | None:
        in_pipeline = Layout.of_trainer(self._trainer).pipeline_degree > 1
        return max(self._trainer.args.pipeline_parallel_rank, 0) if in_pipeline else None

    @property
    def pad_id(self) -> int | None:
        return unambiguous_pad_id(self._trainer.tokenizer, getattr(self._trainer.data_collator, "tokenizer", None))

    def trained_models(self) -> list[PaddleLayer]:
        return [self.model]

    def all_models(self) -> list[PaddleLayer]:
        return [self.model, *held_models(self._trainer)]

    def take_census(self, device: Device) -> Census:
        return take_census(self.model, self._trainer.optimizer, device, held_models(self._trainer))

    def describe_model(self) -> Model:
        model, head = self.model, harmless(find_head)(self.model)  # a fault in advice must not cost the trace
        return Model(
            name=model_name(model),
            parameters=get_num_params(model),
            trainable_parameters=get_num_params(model, only_trainable=True),
            parameter_bytes=parameter_bytes(model),
            can_recompute=has_recompute(model),
            can_split=has_parts(self._trainer),
            splits_loss=hasattr(self._trainer, "micro_batch_weight")
            or not unknown_code(self._trainer, "training_step"),
            blocks=list(harmless(repeated_blocks)(model) or ()),
            words=head.words if head else 0,
            can_chunk=bool(harmless(can_chunk)(self._trainer)),
            has_our_arguments=isinstance(self._trainer.args, TracingArguments),
            config=for_trace(_attributes(getattr(model, "config", None), _MODEL_CONFIG)),
            part=model_part(model, Layout.of_trainer(self._trainer).tensor_degree),
        )

    def describe_arguments(self) -> dict[str, object]:
        trainer = self._trainer
        found: dict[str, object] = {}
        if trainer.train_dataset is not None:  # a script may pack its rows without telling the trainer
            found["train_dataset"] = type(trainer.train_dataset).__name__
        for group in _ARGUMENT_GROUPS:
            found |= changed_fields(getattr(trainer, group, None))
        if isinstance(trainer.data_collator, partial):  # of PaddleFormers' command, whose DPO has no `data_args`
            found["padding_free"] = trainer.data_collator.keywords.get("padding_free") or None
        needed = _attributes(trainer.args, ALWAYS_KEPT) | layout_arguments(trainer)
        needed = {name: value for name, value in needed.items() if value is not None}
        unlike_ours = scripts_names(trainer.args)  # findings would take them for ours
        kept = {name: value for name, value in (found | needed).items() if name not in unlike_ours}
        for name, value in outer_settings.as_arguments().items():
            if kept.get(name) is None and value is not None:
                kept[name] = value
        return for_trace(kept, str(trainer.args.output_dir))

    def describe_software(self) -> dict[str, str]:
        """An upstream that is run from a checkout has no version."""
        packages = {base.__module__.partition(".")[0] for base in type(self._trainer).__mro__}
        return {name: installed_version(name) or "unknown" for name in packages.intersection(TRAINERS)}


def _attributes(owner: object, names: tuple[str, ...]) -> dict[str, object]:
    return {name: getattr(owner, name, None) for name in names}
