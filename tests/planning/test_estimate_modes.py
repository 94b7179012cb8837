"""`estimate` for DPO and for today's layouts, against the peaks of real runs on the test device."""

import itertools
import json

import pytest

from tests.formers_cli import jobs
from tests.planning import estimates
from tests.planning.estimates import SMALL, real_peak
from tests.support import stack
from tests.support.modes import PRECISIONS
from tests.support.ranks import run_ranks

LLAMA = SMALL["Llama"]
WITHIN = 0.03
BF16 = {"precision": "bfloat16", "master_grad": True}
BF16_AT_O1 = {"precision": "bfloat16", "amp_level": "O1"}
BF16_KEYS = {"compute_type": "bf16", "fp16_opt_level": "O2", "amp_master_grad": True}
RECOMPUTE_KEYS = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
slow = pytest.mark.slow


def job_of(config, levers=None, **settings):
    from paddle_trainer.levers.choice import Choice
    from paddle_trainer.planning.estimate.config import read_config
    from paddle_trainer.planning.estimate.job import Job

    shape = {"batch_size": 4, "seq_len": 96}
    return Job(config=read_config(config), choice=Choice(**levers or {}), **shape | settings)


def estimated(config, budget=None, **settings):
    """The answer for the test device, which has no strided views and shards small weights. Call it in a child."""
    import paddle

    from paddle_trainer.planning.estimate import answer, ranks

    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    ranks.SMALLEST_SHARDED = estimates.SMALLEST_SHARDED
    return answer.estimate(job_of(config, **settings), budget, progress=lambda _: None)


def peak_of_the_command(folder, traced=False):
    """Paddle's counter over the last step of `paddleformers-cli train`. Call it in each rank."""
    import paddle

    flow = stack.upstream("trainer.trainer_callback").DefaultFlowCallback
    end_step, peaks = flow.on_step_end, []

    def note(*args, **kwargs):
        peaks.append(paddle.base.core.device_memory_stat_peak_value("Allocated", 0))
        paddle.base.core.device_memory_stat_reset_peak_value("Allocated", 0)
        return end_step(*args, **kwargs)

    flow.on_step_end = note
    stack.upstream("trainer").Trainer.save_model = lambda *_, **__: None
    if paddle.distributed.get_world_size() == 1:  # It gives the reference to Fleet, which one card has not started.
        paddle.distributed.fleet.distributed_model = lambda model: model
    jobs.work(folder, traced=traced)
    return peaks[-1]


def write_job(folder, config, **keys):
    """Packed rows are padded to their full length."""
    usual = {"device": "testdev", "packing": True, "max_steps": 2, "per_device_train_batch_size": 2, "lora_rank": 8}
    jobs.write_job(folder, config, **usual | {"max_seq_len": 192, "continue_training": False} | keys)
    return json.loads((folder / "model" / "config.json").read_text())


@jobs.needs_formers
@pytest.mark.parametrize(
    ("words", "keys", "settings"),
    [
        pytest.param(4000, {}, {}, id="full"),
        pytest.param(4000, BF16_KEYS | {"fine_tuning": "lora"}, BF16 | {"lora": 8}, id="lora"),
        pytest.param(4000, BF16_KEYS | {"loss_type": "simpo"}, BF16 | {"reference_free": True}, id="free", marks=slow),
        pytest.param(1000, BF16_KEYS, BF16, id="few words", marks=slow),
        pytest.param(9000, {"loss_chunk_size": 64}, {"levers": {"loss_chunk_size": 64}}, id="chunks", marks=slow),
        pytest.param(1500, {"recompute_layers": 6}, {"levers": {"recompute_layers": 6}}, id="recompute", marks=slow),
    ],
)
def test_dpo_as_the_command_runs_it(isolated, on_device, tmp_path, words, keys, settings):
    config = write_job(tmp_path, LLAMA | {"vocab_size": words}, stage="DPO", **keys)
    real = on_device(peak_of_the_command, tmp_path, traced="levers" in settings)
    found = isolated(estimated, config, batch_size=2, seq_len=192, dpo=True, **settings)
    print("RATIO", found["peak_bytes"] / real, real)
    assert found["peak_bytes"] == pytest.approx(real, rel=WITHIN)


@jobs.needs_formers
def test_the_commands_stage_1_shards_evenly(isolated, start_on_device, tmp_path):
    """No rank could take a whole table of 20,000 words and have only its share."""
    config = LLAMA | {"vocab_size": 20_000, "num_hidden_layers": 3}
    keys = BF16_KEYS | {"fp16_opt_level": "O1", "max_seq_len": 128, "per_device_train_batch_size": 1}
    config = write_job(tmp_path, config, sharding="stage1", **keys)
    real = max(run_ranks(start_on_device, peak_of_the_command, tmp_path, world_size=3))
    found = isolated(estimated, config, batch_size=1, seq_len=128, cards=3, sharding="stage1", **BF16_AT_O1)
    print("RATIO", found["peak_bytes"] / real, real)
    assert found["peak_bytes"] == pytest.approx(real, rel=WITHIN)


@slow
@stack.needs_paddlenlp_3
def test_split_param_in_paddlenlp(isolated, start_on_device):
    config = LLAMA | {"vocab_size": 20_000, "num_hidden_layers": 3}
    arguments = PRECISIONS["bf16-O2-master-grad"] | {"sharding": "stage1", "sharding_parallel_config": "split_param"}
    real = max(run_ranks(start_on_device, real_peak, config, arguments, world_size=3))
    found = isolated(estimated, config, cards=3, sharding="stage1", split_param=True, **BF16)
    print("RATIO", found["peak_bytes"] / real, real)
    assert found["peak_bytes"] == pytest.approx(real, rel=WITHIN)
    assert found["arguments"].items() >= arguments.items()


def stages_and_paddles(depths, stages):
    from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import SegmentLayers

    from paddle_trainer.planning.estimate.ranks import blocks_of_stage

    job, ours, paddles = job_of(LLAMA, pipeline_parallel=stages), [], []
    for depth in depths:
        layers = ["embedding", *range(depth), "norm", "head"]
        for stage, (start, end) in enumerate(itertools.pairwise(SegmentLayers(layers, stages).do_segment())):
            paddles.append([layer for layer in layers[start:end] if isinstance(layer, int)])
            ours.append(list(blocks_of_stage(job, stage, depth)))
    return ours, paddles


def test_layers_that_do_not_divide_go_to_the_stages_that_paddle_gives_them(isolated):
    ours, paddles = isolated(stages_and_paddles, [9, 12, 15, 30, 46, 61, 94], stages=8)
    assert ours == paddles
