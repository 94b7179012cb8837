"""Reads the job that `estimate` is asked about, from its flags and its file."""

import argparse
import dataclasses
from collections.abc import Iterator

from paddle_trainer.commands import CommandError
from paddle_trainer.language import tr
from paddle_trainer.levers import LEVERS
from paddle_trainer.planning.estimate.arguments_file import make_job, read_arguments
from paddle_trainer.planning.estimate.config import read_config
from paddle_trainer.planning.estimate.files import load, read
from paddle_trainer.planning.estimate.hub import find_model
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.job_file.meaning import JobFile, is_of_the_command

_OF_A_CONFIG = {"architectures", "model_type", "init_class"}
_NEEDS = {"lora_targets": "lora", "double_quantization": "quantization", "reference_free": "dpo"}


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def read_question(options: argparse.Namespace) -> tuple[Job, JobFile | None]:
    """Return the job and, if it is one for PaddleFormers' command, its file. Flags win over a file."""
    names = {*(lever.setting for lever in LEVERS), *(field.name for field in dataclasses.fields(Job))} - {"config"}
    settings = {name: value for name, value in vars(options).items() if name in names and value}
    path = find_model(options.config)
    saved = read(path)
    is_a_config = bool(saved.values.keys() & _OF_A_CONFIG)
    if not is_a_config and is_of_the_command(saved):
        file = JobFile.read(saved, path.parent, settings, options.architecture)
        _check_flags(options, file.job)
        return file.job, file
    if not is_a_config and "model_name_or_path" in saved.values:
        arguments = read_arguments(saved.values, path)
        settings = arguments.settings | settings
        config = read_config(load(arguments.model), options.architecture)
        config = dataclasses.replace(config, values=config.values | arguments.of_the_model).with_notes(*arguments.notes)
    else:
        config = read_config(saved.values, options.architecture)
    for name in ("batch_size", "seq_len"):
        if name not in settings:
            raise CommandError(tr("{flag} is needed", flag=flag_of(name)))
    job = make_job(config, settings)
    if job.expert_ranks > 1 and job.sharding_degree > 1 and not job.sharding:  # upstream takes no other
        job = dataclasses.replace(job, sharding="stage1")
    _check_flags(options, job)
    return dataclasses.replace(job, config=config.with_notes(*saved.notes, *_notes_on_idle_flags(options, job))), None


def _check_flags(options: argparse.Namespace, job: Job) -> None:
    for flag, needed in _NEEDS.items():
        if getattr(options, flag) and not getattr(job, needed):
            raise CommandError(tr("{flag} needs {other_flag}", flag=flag_of(flag), other_flag=flag_of(needed)))


def _notes_on_idle_flags(options: argparse.Namespace, job: Job) -> Iterator[str]:
    if options.amp_level and not job.is_half:
        yield tr("--amp-level changes nothing in float32.")
    if options.accumulation and job.pipeline_parallel == 1 and job.sharding != "stage3":
        yield tr("--accumulation changes the peak only in a pipeline and under sharding stage3.")
    if (job.choice.micro_batch_size or 0) >= job.batch_size:
        yield tr("micro_batch_size changes nothing: it holds the whole batch.")
    if (job.choice.block_chunk_size or 0) >= (job.choice.micro_batch_size or job.batch_size) * job.seq_len:
        yield tr("block_chunk_size changes nothing: it holds all the tokens.")
    if job.choice.offload_optimizer_state and job.upstream_offload:
        yield tr("offload_optimizer_state changes nothing beside {setting}.", setting=job.upstream_offload)
    if job.expert_parallel > 1 and not job.experts:
        yield tr("Expert parallel changes nothing: the model has no experts.")
    if job.recompute and job.choice.recompute_layers:
        yield tr("recompute_layers changes nothing: recompute takes every layer.")
