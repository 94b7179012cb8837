"""`estimate` for DPO, quantized weights and today's layouts, against the peaks of real runs on the test device."""

import itertools
import json

import pytest

from paddle_trainer.levers.choice import Choice
from paddle_trainer.planning.estimate.config import read_config
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.saved_quantization import with_saved_quantization
from tests.formers_cli import jobs
from tests.planning import estimates
from tests.planning.estimates import MIXTRAL, SMALL, real_peak
from tests.planning.published_models import TODAY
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


def assert_near(estimate, real):
    print(f"The estimate is off by {estimate / real - 1:+.2%}")  # `pytest -s` shows it
    assert estimate == pytest.approx(real, rel=WITHIN)


def job_of(config, levers=None, **settings):
    shape = {"batch_size": 4, "seq_len": 96}
    return Job(config=read_config(config), choice=Choice(**levers or {}), **shape | settings)


def estimated(config, budget=None, **settings):
    """The answer for the test device, which has no strided views and shards small weights. Call it in a child."""
    import paddle

    from paddle_trainer.planning.estimate import answer, ranks

    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    ranks.SMALLEST_SHARDED = estimates.SMALLEST_SHARDED
    return answer.estimate(job_of(config, **settings), budget, progress=lambda _: None)


def estimated_for_the_command(config, **settings):
    """Its batches have a mask, since the test device has no flash attention. Those read ahead wait on that device."""
    from paddle_trainer.planning.steady import BATCHES_HELD

    BATCHES_HELD["gpu"] = BATCHES_HELD["other device"]
    return estimated(config, **{"batch_size": 2, "seq_len": 192, "has_dense_mask": True} | settings)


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
        pytest.param(1000, {}, {}, id="full"),
        pytest.param(4000, BF16_KEYS | {"fine_tuning": "lora"}, BF16 | {"lora": 8}, id="lora"),
        pytest.param(4000, BF16_KEYS | {"loss_type": "simpo"}, BF16 | {"reference_free": True}, id="free"),
        pytest.param(4000, BF16_KEYS | RECOMPUTE_KEYS, BF16 | {"by_parts": True, "recompute": True}, id="by parts"),
        pytest.param(9000, {"loss_chunk_size": 64}, {"levers": {"loss_chunk_size": 64}}, id="chunks"),
    ],
)
def test_dpo_as_the_command_runs_it(isolated, on_device, tmp_path, words, keys, settings):
    config = write_job(tmp_path, LLAMA | {"vocab_size": words}, stage="DPO", **keys)
    real = on_device(peak_of_the_command, tmp_path, traced="levers" in settings)
    found = isolated(estimated_for_the_command, config, dpo=True, **settings)
    assert_near(found["peak_bytes"], real)


@jobs.needs_formers
def test_dpos_reference_model_is_not_sharded(isolated, start_on_device, tmp_path):
    config = write_job(tmp_path, LLAMA | {"num_hidden_layers": 3}, stage="DPO", sharding="stage2", **BF16_KEYS)
    real = max(run_ranks(start_on_device, peak_of_the_command, tmp_path))
    found = isolated(estimated_for_the_command, config, dpo=True, cards=2, sharding="stage2", **BF16)
    assert_near(found["peak_bytes"], real)


@jobs.needs_formers
@pytest.mark.parametrize(
    ("tokens", "keys", "settings"),
    [(96, {"fine_tuning": "lora"}, {"lora": 8}), (16, {}, {})],
    ids=["the logits decide", "the head decides"],
)
def test_the_fused_head_and_loss(isolated, on_device, tmp_path, tokens, keys, settings):
    keys = keys | {"use_fused_head_and_loss_fn": True, "loss_subbatch_sequence_length": tokens}
    config = write_job(tmp_path, LLAMA | {"num_hidden_layers": 3, "vocab_size": 9000}, **keys)
    found = isolated(estimated_for_the_command, config, fused_loss=tokens, **settings)
    assert_near(found["peak_bytes"], on_device(peak_of_the_command, tmp_path))


@jobs.needs_formers
def test_the_commands_stage_1_shards_evenly(isolated, start_on_device, tmp_path):
    """No rank could take a whole table of 20,000 words and have only its share."""
    config = LLAMA | {"vocab_size": 20_000, "num_hidden_layers": 3}
    keys = BF16_KEYS | {"fp16_opt_level": "O1", "max_seq_len": 128, "per_device_train_batch_size": 1}
    config = write_job(tmp_path, config, sharding="stage1", **keys)
    real = max(run_ranks(start_on_device, peak_of_the_command, tmp_path, world_size=3))
    found = isolated(
        estimated_for_the_command, config, batch_size=1, seq_len=128, cards=3, sharding="stage1", **BF16_AT_O1
    )
    assert_near(found["peak_bytes"], real)


@slow
@stack.needs_paddlenlp_3
def test_split_param_in_paddlenlp(isolated, start_on_device):
    config = LLAMA | {"vocab_size": 20_000, "num_hidden_layers": 3}
    arguments = PRECISIONS["bf16-O2-master-grad"] | {"sharding": "stage1", "sharding_parallel_config": "split_param"}
    real = max(run_ranks(start_on_device, real_peak, config, arguments, world_size=3))
    found = isolated(estimated, config, cards=3, sharding="stage1", split_param=True, **BF16)
    assert_near(found["peak_bytes"], real)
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


@slow
@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 4}, id="5 layers in 2 stages"),
        pytest.param({"sharding": "stage3", "lora": True, "lora_rank": 8}, id="LoRA under stage 3"),
    ],
)
def test_more_layouts_on_two_cards(isolated, start_on_device, arguments):
    config = LLAMA | {"num_hidden_layers": 5, "vocab_size": 1200}
    real = max(run_ranks(start_on_device, real_peak, config, arguments))
    found = isolated(estimates.for_the_test_device, config, arguments, 2)
    assert_near(found["peak_bytes"], real)


@slow
@stack.needs_paddlenlp_3
def test_sequence_parallel_gets_an_upper_bound(isolated, start_on_device):
    arguments = {"tensor_parallel_degree": 2, "sequence_parallel": True}
    config = LLAMA | {"sequence_parallel": True, "seq_length": 96, "tensor_parallel_output": False}
    real = max(run_ranks(start_on_device, real_peak, config, arguments))
    found = isolated(estimated, config, cards=2, tensor_parallel=2, sequence_parallel=True)
    assert real < found["peak_bytes"] < 1.2 * real
    assert "activations" in found["upper_bounds"]


def quantized(settings, function, *args):
    from tests.planning import upstream_layers

    return upstream_layers.with_quantized_layers(settings, function, *args)


def with_experts(function, *args, **kwargs):
    from tests.planning import upstream_layers

    return upstream_layers.with_experts(function, *args, **kwargs)


WIDE = LLAMA | {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_hidden_layers": 3}


@jobs.needs_formers
@pytest.mark.parametrize("algorithm", ["nf4", "weight_only_int4"])
def test_qlora_as_the_command_runs_it(isolated, on_device, tmp_path, algorithm):
    """The rows are short, so that the weights and what is dequantized make most of the peak."""
    keys = BF16_KEYS | {"fine_tuning": "lora", "max_seq_len": 96, "per_device_train_batch_size": 1}
    config = write_job(tmp_path, WIDE | {"vocab_size": 1000}, **keys)
    real = on_device(quantized, {"weight_quantize_algo": algorithm}, peak_of_the_command, tmp_path)
    found = isolated(
        estimated_for_the_command, config, batch_size=1, seq_len=96, lora=8, quantization=algorithm, **BF16
    )
    assert_near(found["peak_bytes"], real)


@stack.needs_paddlenlp_3
def test_paddlenlps_qlora_keeps_what_it_dequantizes(isolated, on_device):
    arguments = PRECISIONS["bf16-O2"] | {"lora": True, "lora_rank": 8, "per_device_train_batch_size": 1}
    config = WIDE | {"vocab_size": 1000}
    stored = {"weight_quantize_algo": "fp4", "weight_double_quant": True, "weight_blocksize": 32}
    real = on_device(quantized, stored, real_peak, config, arguments)
    settings = {"lora": 8, "lora_targets": ("q_proj", "v_proj"), "precision": "bfloat16"}
    found = isolated(estimated, config | {"quantization_config": stored}, batch_size=1, **settings)
    assert_near(found["peak_bytes"], real)


@jobs.needs_formers
@pytest.mark.parametrize(
    ("cards", "experts", "crowded"),
    [(4, 12, False), (2, 8, True)],
)
def test_expert_parallel_with_upstreams_layer(isolated, start_on_device, tmp_path, cards, experts, crowded):
    mixture = {"num_experts": experts, "num_experts_per_tok": 4, "moe_intermediate_size": 96, "num_hidden_layers": 3}
    keys = {"use_expert_parallel": True, "expert_model_parallel_size": 2, "moe_token_dispatcher_type": "alltoall"}
    keys |= BF16_KEYS | {"compute_type": "fp16", "scale_loss": 1}  # The test device lacks a kernel in bfloat16.
    config = write_job(tmp_path, LLAMA | mixture | {"vocab_size": 1000}, sharding="stage1", **keys)
    real = max(
        run_ranks(start_on_device, with_experts, peak_of_the_command, tmp_path, crowded=crowded, world_size=cards)
    )
    layout = {"cards": cards, "sharding": "stage1", "expert_parallel": 2, "precision": "float16"}
    found = isolated(estimated_for_the_command, config | {"fuse_attention_ffn": True}, **BF16 | layout)
    peak = found["worst_routing_peak_bytes" if crowded else "peak_bytes"]
    assert_near(peak, real)


BF16_LORA = {"precision": "bfloat16", "lora": 8, "flash_attention": True, "recompute": True, "batch_size": 1}


@stack.needs_paddlenlp  # One stack is enough.
def test_deepseeks_fp8_checkpoint_in_upstreams_own_layout(isolated):
    config = TODAY["DeepSeek-V3"].config | {"quantization_config": {"quant_method": "fp8"}}
    layout = {"cards": 128, "sharding": "stage1", "pipeline_parallel": 8, "expert_parallel": 16, "accumulation": 16}
    found = isolated(estimated, config, seq_len=4096, **BF16_LORA | BF16 | layout | {"lora": None})
    # The second stage is the first with eight layers of experts. Nobody else has its experts, so it has their state.
    experts, the_rest = 8 * 16 * 3 * 7168 * 2048, 8 * 232_997_120
    assert any("stage 1 of the pipeline" in note for note in found["notes"])
    assert found["breakdown"]["parameters"] == pytest.approx(2 * (experts + the_rest), rel=1e-3)
    assert found["breakdown"]["optimizer"] == pytest.approx(12 * (experts + the_rest / 16), rel=1e-3)
    assert any("'fp8'" in note and "bfloat16" in note for note in found["notes"])


@stack.needs_paddlenlp  # One stack is enough.
def test_gpt_oss_experts_are_neither_quantized_nor_adapted(isolated):
    config = TODAY["GPT-OSS-20B"].config | {"num_hidden_layers": 4, "layer_types": []}
    found = isolated(estimated, config, quantization="nf4", **BF16_LORA)
    attention = [(2880, 4096), (2880, 512), (2880, 512), (4096, 2880)]
    saved = 4 * sum(inputs * outputs for inputs, outputs in attention) * (2 - 0.5 - 4 / 64)
    adapters = 2 * 4 * 8 * sum(map(sum, attention))
    assert found["breakdown"]["gradients"] == adapters
    assert found["breakdown"]["parameters"] == 2 * found["parameters"] - saved + adapters


@slow
@stack.needs_paddlenlp  # One stack is enough.
def test_expert_parallel_is_offered_where_sharding_alone_does_not_fit(isolated):
    config = MIXTRAL | {"hidden_size": 2048, "intermediate_size": 8192, "num_local_experts": 16, "vocab_size": 32000}
    found = isolated(estimated, config, "24GiB", cards=4, precision="bfloat16", batch_size=1)
    assert found["fits"]
    assert found["arguments"].items() >= {"expert_parallel_degree": 4, "sharding": "stage1"}.items()


@pytest.mark.parametrize(
    ("saved", "settings", "expected", "note"),
    [
        ({"quant_method": "gptq", "bits": 4}, {"lora": 8}, None, "saved in 'gptq'"),
        ({"quant_method": "bitsandbytes"}, {"lora": 8, "quantization": "nf4"}, "nf4", "has them in nf4"),
        ({"weight_quantize_algo": "nf4"}, {"lora": 8}, "nf4", "counted in nf4"),
        ({"weight_quantize_algo": "nf4"}, {}, None, "has them in float32"),
        ({"weight_quantize_algo": {"weight_only_int8": [], "weight_only_int4": []}}, {"lora": 8}, "wint4/8", "wint4/8"),
    ],
)
def test_a_checkpoints_own_quantization(saved, settings, expected, note):
    job = with_saved_quantization(job_of(LLAMA | {"quantization_config": saved}, **settings))
    assert job.quantization == expected
    assert note in job.config.notes[-1]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quantization": "nf4"}, "need LoRA"),
        ({"quantization": "llm.int8", "lora": 8}, "does not train on llm.int8"),
        ({"quantization": "a8w8linear", "lora": 8}, "'a8w8linear' cannot be forecast"),
        ({"dpo": True, "levers": {"micro_batch_size": 2}}, "sees the whole batch"),
        ({"expert_parallel": 3, "cards": 3, "sharding": "stage1"}, "4 experts do not split among 3"),
        ({"expert_parallel": 4, "cards": 2, "sharding": "stage1"}, "takes 4 GPUs at a time"),
        ({"expert_parallel": 2, "cards": 4}, "needs sharding stage1"),
        ({"expert_parallel": 2, "cards": 8, "tensor_parallel": 4, "sharding": "stage1"}, "a multiple of tensor"),
    ],
)
def test_what_upstream_would_not_run_is_refused(settings, reason):
    assert reason in job_of(MIXTRAL, **settings).refusal()
