"""Under PaddleFormers' command, tracing leaves the result alone, and its figures are those that a stock job shows."""

import math

import numpy as np
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace.records import Step
from tests.formers_cli.jobs import BF16, CONFIG, EVALUATING, losses, needs_formers, work, write_job
from tests.support import device, stack
from tests.support.ranks import run_ranks
from tests.support.training import records

pytestmark = needs_formers

MANY_WORDS = {"vocab_size": 8000}  # so that the batches which the loader has ready hardly count in a peak
TIMED_STEPS = 3  # On a device without events, padding is counted only in the steps that wait for it.
JOBS = {
    "packed SFT": {"packing": True, **EVALUATING},
    "LoRA without padding": {"fine_tuning": "lora", "padding_free": True, "gradient_accumulation_steps": 2},
    "packed DPO": {"stage": "DPO", "fine_tuning": "lora", "packing": True},
    "pre-training with workers": {"stage": "PT", "packing": True, "dataloader_num_workers": 1},
}


def watch_stock_job(folder):
    """Its log, and by Paddle's counter and the pad token: each pass's real tokens, and the peak of each stage."""
    import paddle

    core, trainer = paddle.base.core, stack.StockTrainer
    tokens, peaks = [], {"train": 0, "eval": 0}

    def watched(method, stage):
        def watching(self, *args, **kwargs):
            if stage == "train":
                tokens.append(np.count_nonzero(args[1]["input_ids"].numpy() != CONFIG["pad_token_id"]))
            core.device_memory_stat_reset_peak_value("Allocated", 0)
            result = method(self, *args, **kwargs)
            peaks[stage] = max(peaks[stage], core.device_memory_stat_peak_value("Allocated", 0))
            return result

        return watching

    trainer.training_step = watched(trainer.training_step, "train")
    trainer.evaluate = watched(trainer.evaluate, "eval")
    return work(folder, "output_dir=./stock", traced=False), tokens, peaks


@pytest.mark.parametrize("job", JOBS)
def test_losses_tokens_and_peaks_are_the_stock_jobs(on_device, tmp_path, job):
    keys = JOBS[job]
    write_job(tmp_path, MANY_WORDS, device=device.NAME, **keys)
    stock, tokens, peaks = on_device(watch_stock_job, tmp_path)
    traced = on_device(work, tmp_path)

    assert len(losses(stock)) == 4
    for name in ("loss", "eval_loss", "rewards/margins"):
        assert losses(traced, name) == losses(stock, name)
    summary = summarize(tmp_path / "out")
    assert summary.status == "finished"
    steps = records(tmp_path / "out/trace", Step)[:TIMED_STEPS]
    real_tokens = np.reshape(tokens, (4, -1)).sum(axis=1).tolist()
    assert [step.tokens - step.padding for step in steps] == real_tokens[:TIMED_STEPS]
    assert summary.peak.tensor_bytes == pytest.approx(peaks["train"], rel=0.05)
    if "do_eval" in keys:
        assert summary.stages["eval"].runs == len(losses(stock, "eval_loss")) == 2
        assert summary.stages["eval"].tensor_bytes == pytest.approx(peaks["eval"], rel=0.05)
    if keys.get("stage") == "DPO":  # The reference pass is the same model without its adapters.
        assert {layer.calls for layer in summary.layers if layer.name.endswith("lm_head")} == {2}


def test_dpos_reference_model_counts_among_the_parameters_on_two_ranks(start_on_device, tmp_path):
    from safetensors.numpy import load_file

    write_job(tmp_path, stage="DPO", device=device.NAME, max_steps=2, sharding="", **BF16, **EVALUATING)
    stock, _ = run_ranks(start_on_device, work, tmp_path, "output_dir=./stock", traced=False)
    traced, _ = run_ranks(start_on_device, work, tmp_path)

    assert losses(stock)[0] == pytest.approx(math.log(2))  # The two models start alike.
    assert (losses(traced), losses(traced, "eval_loss")) == (losses(stock), losses(stock, "eval_loss"))
    summary = summarize(tmp_path / "out")
    assert [rank.steps.count for rank in summary.ranks] == [2, 2]
    assert summary.stages["eval"].runs == len(losses(stock, "eval_loss")) == 2
    one_model = 2 * sum(weight.size for weight in load_file(tmp_path / "model/model.safetensors").values())
    assert summary.settings.model.parameter_bytes == one_model
    assert summary.breakdown.parameters == pytest.approx(2 * one_model, rel=0.06)  # Each block is rounded up.


def load_saved_arguments(folder):
    import paddle

    return type(paddle.load(str(folder / "out/training_args.bin"))).__mro__


def test_an_adapter_from_a_traced_job_exports_as_a_stock_one_does(isolated, tmp_path):
    write_job(tmp_path, fine_tuning="lora")
    isolated(work, tmp_path)
    isolated(work, tmp_path, "output_dir=./stock", traced=False)
    assert not [cls for cls in isolated(load_saved_arguments, tmp_path) if cls.__module__.startswith("paddle_trainer")]

    isolated(work, tmp_path, command="export")
    isolated(work, tmp_path, "output_dir=./stock", command="export", traced=False)
    (ours,), (stock,) = (list(tmp_path.glob(f"{name}/export/*.safetensors")) for name in ("out", "stock"))
    assert ours.read_bytes() == stock.read_bytes()
    assert summarize(tmp_path / "out").steps.count == 4  # Exporting has left no later, empty run.
