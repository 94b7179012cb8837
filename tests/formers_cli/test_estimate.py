"""`estimate job.yaml`, against the command's own parser and against the peak of that very job."""

import argparse
import contextlib
import dataclasses
import io
import json

import pytest
import yaml

from paddle_trainer.commands import estimate
from paddle_trainer.commands.estimate.question import read_question
from paddle_trainer.planning.estimate.job_file import keys
from paddle_trainer.planning.estimate.job_file.written import as_lines
from tests.formers_cli.jobs import CONFIG, needs_formers, work, write_job
from tests.planning.estimates import run
from tests.support import device, stack

pytestmark = needs_formers


@pytest.fixture
def child_imports():
    return "command"


def real_defaults():
    classes = stack.upstream("cli.hparams.parser")._TRAIN_ARGS
    fields = [field for arguments in classes for field in dataclasses.fields(arguments)]
    defaults = {field.name: getattr(field.default, "value", field.default) for field in fields}  # One is an enum.
    return {name: None if default is dataclasses.MISSING else default for name, default in defaults.items()}


def test_every_key_of_the_command_is_known_with_its_default(isolated):
    real = isolated(real_defaults)
    assert {key: real[key] for key in keys.DEFAULTS} == keys.DEFAULTS
    assert real.keys() - keys.DEFAULTS.keys() - keys.RENAMED.keys() == keys.IDLE


def as_the_command_reads(files):
    readings = []
    for values in files:
        model, data, _, _, training = stack.upstream("cli.hparams").get_train_args(values | {"output_dir": "out"})
        algorithms = list(training.weight_quantize_algo or [None])
        readings.append(
            {
                "batch_size": training.per_device_train_batch_size,
                "accumulation": training.gradient_accumulation_steps,
                "seq_len": data.max_seq_len,
                "precision": "bfloat16" if training.bf16 else "float16" if training.fp16 else "float32",
                "amp_level": training.fp16_opt_level,
                "lora": model.lora_rank if model.lora else None,
                "quantization": algorithms[0] if len(algorithms) == 1 else "wint4/8",
                "flash_attention": model._attn_implementation == "flashmask",
                "sharding": training.sharding or None,
            }
        )
    return readings


def test_a_file_means_to_us_what_it_means_to_the_command(isolated, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    files = [
        {},
        {"fine_tuning": "Full", "lora": True, "lora_rank": 4, "fp16": True, "bf16": False, "sharding": "stage2"},
        {"lora": False, "weight_quantize_algo": "nf4", "fp16_opt_level": "O2"},
        {"compute_type": "float32", "bf16": True, "amp_master_grad": False, "_attn_implementation": "eager"},
        *({"compute_type": name} for name in ("fp16", "nf4", "wint4", "wint8", "wint4/8")),
    ]
    parser = argparse.ArgumentParser()
    estimate.add_arguments(parser)
    for values, real in zip(files, isolated(as_the_command_reads, files), strict=True):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(values | {"model_name_or_path": str(tmp_path)}))
        job, _ = read_question(parser.parse_args([str(tmp_path / "job.yaml")]))
        assert {name: getattr(job, name) for name in real} == real, values


def estimated(folder, *words):
    import paddle

    paddle.set_flags({"FLAGS_use_stride_kernel": False})  # The test device has no strided views.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run(folder / "job.yaml", "--json", *words)
    return json.loads(printed.getvalue())


def real_peak(folder, traced=False):
    """Of the whole process, from loading to saving."""
    import paddle

    from tests.support import like_cuda

    like_cuda.pin_batches()
    work(folder, traced=traced)
    return paddle.base.libpaddle.device_memory_stat_peak_value("Allocated", 0)


MODEL = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 5, "num_attention_heads": 6}
MODEL |= {"vocab_size": 3000}
JOB = {"device": device.NAME, "packing": True, "max_seq_len": 160, "per_device_train_batch_size": 3, "max_steps": 2}
HALF = {"compute_type": "bf16", "amp_master_grad": True}
JOBS = {
    "the defaults": HALF | {"fine_tuning": "LoRA", "use_attn_mask_startend_row_indices": True},
    "O2 and recompute": HALF | keys.FULL_RECOMPUTE | {"fp16_opt_level": "O2", "gradient_accumulation_steps": 2},
    "DPO": {"stage": "DPO", "fine_tuning": "lora", "max_seq_len": 256},
}
CONTEXT = 768 << 20  # which the margin has for CUDA


@pytest.mark.parametrize("lines", JOBS.values(), ids=JOBS)
def test_the_peak_is_that_of_the_job(isolated, on_device, tmp_path, lines):
    write_job(tmp_path, MODEL, **JOB | lines)
    assert isolated(estimated, tmp_path)["peak_bytes"] == pytest.approx(on_device(real_peak, tmp_path), rel=0.03)


@pytest.mark.parametrize(
    ("room", "key"), [(100 << 20, "gradient_accumulation_steps"), (52 << 20, "offload_optimizer_state")]
)
def test_the_job_fits_with_the_lines_to_change(isolated, on_device, tmp_path, room, key):
    write_job(tmp_path, MODEL, **JOB)
    answer = isolated(estimated, tmp_path, "--budget", f"{CONTEXT + room}B")
    fit = answer["fit"]
    assert answer["peak_bytes"] > room and key in fit["arguments"]
    with (tmp_path / "job.yaml").open("a") as file:
        file.write("\n".join(as_lines(fit["arguments"])))
    assert on_device(real_peak, tmp_path, traced=fit["needs_paddle_trainer_run"]) <= room
