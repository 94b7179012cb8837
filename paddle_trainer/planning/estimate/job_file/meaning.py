"""`JobFile`: makes the `Job` that `paddleformers-cli train` would run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from paddle_trainer.language import tr
from paddle_trainer.planning.estimate.arguments_file import lever_settings, make_job
from paddle_trainer.planning.estimate.config import ModelConfig, read_config, whole
from paddle_trainer.planning.estimate.files import ConfigError, SavedFile, load
from paddle_trainer.planning.estimate.hub import find_model
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.job_file import keys
from paddle_trainer.planning.estimate.job_file.written import Values, as_lines, clean
from paddle_trainer.planning.estimate.parts.families import FAMILIES

_PRECISIONS = {"fp16": "float16", "float32": "float32"}  # the other compute types are all in bfloat16
_QUANTIZATIONS = {"nf4": "nf4", "wint4": "weight_only_int4", "wint8": "weight_only_int8", "wint4/8": "wint4/8"}
_LOSSES_WITH_NO_REFERENCE = ("or", "orpo", "simpo")
_ONLY_OF_THE_COMMAND = {"stage", "fine_tuning", "train_dataset_type"}
_ONLY_OF_PADDLENLP = {"max_length", "max_seq_length", "dataset_name_or_path", "dev_dataset_path"}
# The defaults that weigh most, and that few people know.
_WORTH_TELLING = {
    "fine_tuning": "lora",
    "per_device_train_batch_size": "batch_size",
    "max_seq_len": "seq_len",
    "compute_type": "precision",
    "fp16_opt_level": "amp_level",
    "_attn_implementation": "flash_attention",
}


def is_of_the_command(saved: SavedFile) -> bool:
    """The command takes JSON too, and PaddleNLP's scripts take YAML, so the keys tell first."""
    if saved.values.keys() & _ONLY_OF_THE_COMMAND:
        return True
    return saved.is_yaml and not saved.values.keys() & _ONLY_OF_PADDLENLP


def is_of_paddlefleet(job: Job) -> bool:
    family = FAMILIES.get(job.config.family or "")
    return family is not None and family.code_in(job.library).library == "paddlefleet"


@dataclass(frozen=True)
class JobFile:
    values: Values  # only those that the file has
    model: Values  # its config, as it was saved
    flags: Mapping[str, Any]  # by the name of a `Job`'s field. They win over the file.
    architecture: str | None
    notes: tuple[str, ...]

    @classmethod
    def read(cls, saved: SavedFile, folder: Path, flags: Mapping[str, Any], architecture: str | None) -> "JobFile":
        values, notes = clean(saved.values)
        for key in keys.REFUSED:
            if _is_set(values, key):
                line = as_lines({key: values[key]})[0]
                raise ConfigError(tr("memory cannot be forecast with {setting}", setting=line[:100]))
        if not values.get("model_name_or_path"):
            raise ConfigError(tr("it has no model_name_or_path"))
        if values.get("lora_path") and values.get("fine_tuning") != "full":
            values["lora_rank"] = _saved_rank(values["lora_path"], folder)
        model = load(find_model(values["model_name_or_path"], folder, values.get("download_hub")))
        return cls(values, model, flags, architecture, (*saved.notes, *notes))

    def __getitem__(self, key: str) -> Any:
        """Return what the file says, or else the command's default. That of our own keys is None."""
        return self.values.get(key, keys.DEFAULTS.get(key))

    def with_lines(self, lines: Mapping[str, Any]) -> "JobFile":
        return replace(self, values={**self.values, **lines})

    @property
    def evaluates(self) -> bool:
        return bool(self["do_eval"]) or self["evaluation_strategy"] not in ("no", False)

    @property
    def _may_quantize(self) -> bool:
        return self["continue_training"] and "DPO" not in self["stage"]

    @cached_property
    def job(self) -> Job:
        settings = self._training() | self._layout() | lever_settings(self.values)
        job = make_job(self._config(), {**settings, **self.flags})
        if job.sharding_degree < 2 and "sharding" not in self.flags:  # the command drops it
            job = replace(job, sharding=None, shards=None)
        if not job.layout.casts_parameters and "master_grad" not in self.flags:  # gradients are in float32 anyway
            job = replace(job, master_grad=False)
        if self["padding_free"]:  # the batch is one row
            job = replace(job, forbidden=(*job.forbidden, "micro_batch_size"))
        job = replace(job, fused_loss=self._fused_loss(job))
        self._check(job)
        job = replace(job, left_out=tuple(self._left_out(job)))
        return replace(job, config=job.config.with_notes(*self.notes, *self._notes_on(job)))

    def _training(self) -> Values:
        is_dpo = "DPO" in self["stage"]
        has_lora = self["fine_tuning"].lower() == "lora"
        sees_images = "VL" in self["stage"]
        return {
            "library": "paddleformers",
            "device": "cpu" if self["device"] == "cpu" else "gpu",
            "batch_size": self["per_device_train_batch_size"],
            "accumulation": self["gradient_accumulation_steps"],
            "seq_len": self["max_seq_len"],
            "precision": _PRECISIONS.get(self["compute_type"], "bfloat16"),
            "amp_level": self["fp16_opt_level"],
            "master_grad": self["amp_master_grad"],
            "flash_attention": self["_attn_implementation"] == "flashmask",
            "has_dense_mask": not self["use_attn_mask_startend_row_indices"],
            "recompute": all(self[key] == value for key, value in keys.FULL_RECOMPUTE.items()),
            "upstream_offload": "tensorwise_offload_optimizer" if self["tensorwise_offload_optimizer"] else None,
            "lora": self["lora_rank"] if has_lora else None,
            "quantization": _QUANTIZATIONS.get(self["compute_type"]) if self._may_quantize else None,
            "dpo": is_dpo,
            "reference_free": is_dpo and (self["reference_free"] or self["loss_type"] in _LOSSES_WITH_NO_REFERENCE),
            "trains_vision": sees_images and not has_lora and "freeze_vision" not in self["freeze_config"],
        }

    def _layout(self) -> Values:
        layout = {
            "is_laid_out": True,
            "sharding": self["sharding"] or None,
            "split_param": self["split_param"],
            "tensor_parallel": max(self["tensor_model_parallel_size"], 1),
            "sequence_parallel": self["sequence_parallel"],
            "pipeline_parallel": max(self["pipeline_model_parallel_size"], 1),
            "expert_parallel": max(self["expert_model_parallel_size"], 1),
        }
        if self["sharding"] and self["sharding_parallel_size"] > 0:
            layout["shards"] = self["sharding_parallel_size"]
        return layout

    def _config(self) -> ModelConfig:
        """Change the model's config as the command does. A vision-language model's text part has one of its own."""
        model = dict(self.model)
        if isinstance(model.get("text_config"), dict):
            model["text_config"] = model["text_config"] | self._copied_to(model["text_config"])
        else:
            model |= self._copied_to(model)
        return replace(read_config(model, self.architecture), dtype=None)  # the file has chosen the precision

    def _copied_to(self, config: Values) -> Values:
        copied = {"tensor_parallel_output": self["tensor_parallel_output"]}
        for key in (*keys.OF_THE_MODEL, "num_nextn_predict_layers"):
            if key in config or _is_set(self.values, key):
                copied[key] = self[key]
        for key in keys.OF_THE_SHAPE.keys() & self.values.keys():
            if key not in config and key != "tie_word_embeddings":
                raise ConfigError(tr("it sets {key}, which the model's config does not have", key=key))
            copied[key] = self[key]
        if "use_flash_attention" in config:  # `_attn_implementation` decides
            copied["use_flash_attention"] = False
        return copied

    def _check(self, job: Job) -> None:
        if job.flash_attention and (job.device == "cpu" or not job.is_half):
            raise ConfigError(tr("flashmask needs a GPU and half precision. Write _attn_implementation: eager"))
        if job.flash_attention and job.has_dense_mask:
            raise ConfigError(tr("flashmask needs use_attn_mask_startend_row_indices: true"))
        if self["padding_free"] and job.batch_size > 1 and not job.flash_attention:
            raise ConfigError(
                tr("memory cannot be forecast with padding_free: true, but for flashmask or batches of 1")
            )
        if self["use_filtered_label_loss"] and not self._filtering_saves(job):
            raise ConfigError(
                tr("memory cannot be forecast with use_filtered_label_loss: true, which copies the logits")
            )

    def _filtering_saves(self, job: Job) -> bool:
        """In the loss that most of PaddleFormers' classes share, it picks from logits that have all been made."""
        has_another_loss = job.dpo or is_of_paddlefleet(job) or self.model.get("model_type") == "ernie4_5_moe_vl"
        return has_another_loss or bool(self["use_fused_head_and_loss_fn"])

    def _fused_loss(self, job: Job) -> int | None:
        """It sets in only for rows that are longer than its chunks. PaddleFleet's models have another loss."""
        tokens: int = self["loss_subbatch_sequence_length"]
        has_it = self["use_fused_head_and_loss_fn"] and job.config.family and not is_of_paddlefleet(job)
        return tokens if has_it and 0 < tokens < job.seq_len else None

    def _left_out(self, job: Job) -> Iterator[str]:
        modelled = ("use_fused_head_and_loss_fn", "loss_subbatch_sequence_length") if job.fused_loss else ()
        yield from (key for key in keys.SAVING if _is_set(self.values, key) and key not in modelled)
        if self["_attn_implementation"] == "sdpa" and job.device != "cpu":  # its kernel depends on the mask and the GPU
            yield "_attn_implementation"
        if job.layout.sequence_parallel and self["sequence_parallel"]:
            yield "sequence_parallel"
        if self["recompute_granularity"] and not job.recompute:
            yield "recompute_granularity"
        if self["use_expert_parallel"] and job.expert_parallel == 1 and job.cards > 1 and job.experts:
            yield "use_expert_parallel"
        if "freeze_llm" in self["freeze_config"]:
            yield "freeze_config"

    def _notes_on(self, job: Job) -> Iterator[str]:
        defaults = {
            key: self[key] for key, flag in _WORTH_TELLING.items() if not {key, flag} & {*self.values, *self.flags}
        }
        if defaults:
            yield tr("The file leaves these to the command: {lines:names}.", lines=as_lines(defaults))
        yield from self._notes_on_ignored_keys(job)
        if job.left_out:
            left_out = as_lines({key: self[key] for key in job.left_out})
            yield tr(
                "The peak is an upper bound, since what these save is not modelled: {left_out:names}.",
                left_out=left_out,
            )
        if "recompute_granularity" in job.left_out:
            yield tr("Most models recompute only with {lines:names}.", lines=as_lines(keys.FULL_RECOMPUTE))
        if not self["packing"]:
            yield tr("This is for samples as long as max_seq_len. Without packing, shorter ones need less.")
        if self.evaluates and self["per_device_eval_batch_size"] > job.batch_size:
            batch = self["per_device_eval_batch_size"]
            yield tr("Evaluation is left out, and may need more: per_device_eval_batch_size is {batch}.", batch=batch)
        if self["device"].partition(":")[0] not in ("gpu", "cpu") and "device" not in self.flags:
            yield tr("This is for a GPU. The kernels of {device!r:.40} may differ.", device=self["device"])
        if job.device != "cpu" and "cards" not in self.flags:
            yield tr("The command takes every GPU that it sees. --cards says how many you have.")

    def _notes_on_ignored_keys(self, job: Job) -> Iterator[str]:
        if self.values.get("lora", bool(job.lora)) != bool(job.lora):
            yield tr("The command ignores lora. fine_tuning decides.")
        for key, precision in (("bf16", "bfloat16"), ("fp16", "float16")):
            if self.values.get(key, job.precision == precision) != (job.precision == precision):
                yield tr("The command ignores {key}. compute_type decides.", key=key)
        if not self._may_quantize and (self["weight_quantize_algo"] or self["compute_type"] in _QUANTIZATIONS):
            yield tr("The command does not quantize weights for DPO, or with continue_training: false.")
        elif self["weight_quantize_algo"]:
            yield tr("The command ignores weight_quantize_algo. compute_type decides, as in compute_type: nf4.")


def _is_set(values: Values, key: str) -> bool:
    """Tell whether a key is away from its default, and does more than say "off" in another way."""
    default = keys.DEFAULTS[key]
    value = values.get(key, default)
    if key.endswith("_parallel_size") or key == "loss_subbatch_sequence_length":
        return bool(value > 1)
    return bool(value != default and (value or default))


def _saved_rank(lora_path: str, folder: Path) -> int:
    """Adapters that are trained further keep their rank, whatever lora_rank says."""
    for path in (Path(lora_path, "lora_config.json"), folder / lora_path / "lora_config.json"):
        if path.is_file():
            return whole("r", load(path).get("r"))
    shown = repr(lora_path)[:200]
    raise ConfigError(tr("its lora_path, {name}, has no lora_config.json to tell the adapters' rank", name=shown))
