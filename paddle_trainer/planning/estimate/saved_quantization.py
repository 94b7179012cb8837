"""Tells what a checkpoint's own `quantization_config` means for a job. It needs no Paddle."""

from dataclasses import replace

from paddle_trainer.language import tr
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.quantization import INT4, INT8, MIXED

_KEY = "quantization_config"


def with_saved_quantization(job: Job) -> Job:
    """Take the key out of the job's config, and say in a note what the weights are counted in.

    Upstream trains only on weights that it has quantized itself. Others' formats, such as fp8, mxfp4, GPTQ, AWQ and
    bitsandbytes', have to be converted first.
    """
    values = dict(job.config.values)
    saved = values.pop(_KEY, None)
    job = replace(job, config=replace(job.config, values=values))
    if not isinstance(saved, dict):
        return job
    algorithm, method = _algorithm(saved.get("weight_quantize_algo")), saved.get("quant_method")
    counted = job.quantization or job.dtype
    if algorithm and job.lora and not job.quantization:
        is_double = any(map(saved.get, ("weight_double_quant", "qlora_weight_double_quant")))
        block = saved.get("weight_blocksize") or saved.get("qlora_weight_blocksize")
        job = replace(job, quantization=algorithm, double_quantization=is_double)
        if type(block) is int and block > 0:
            job = replace(job, quantization_block=block)
        note = tr('The frozen weights are counted in {algorithm}, as "quantization_config" says.', algorithm=algorithm)
    elif algorithm and algorithm != job.quantization:
        note = tr(
            '"quantization_config" says {algorithm!r:.40}, but this job has them in {counted}.',
            algorithm=algorithm,
            counted=counted,
        )
    elif method:
        note = tr(
            "The weights were saved in {method!r:.40}, which upstream does not train on. Convert them first: this "
            "job has them in {counted}.",
            method=method,
            counted=counted,
        )
    else:
        return job
    return replace(job, config=job.config.with_notes(note))


def _algorithm(saved: object) -> str | None:
    """PaddleFormers saves a list of layers for each algorithm."""
    if not saved:
        return None
    names = sorted(saved) if isinstance(saved, dict) else [saved]
    if names == [INT4, INT8]:
        return MIXED
    if len(names) > 1 or not isinstance(names[0], str):
        raise ConfigError(tr('its "weight_quantize_algo", {saved!r:.60}, is not understood', saved=saved))
    return names[0]
