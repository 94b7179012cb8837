"""`estimate` against real runs, against published counts, and on models that it must refuse."""

import json
from dataclasses import replace

import pytest

from tests.planning import estimates
from tests.planning.estimates import BATCH, MIXTRAL, PUBLISHED, SMALL, answer, real_peak
from tests.support import stack
from tests.support.device import set_device_capacity
from tests.support.modes import PRECISIONS
from tests.support.ranks import run_ranks

LLAMA = SMALL["Llama"]
SHAPE = ("--batch-size", 4, "--seq-len", 96)
HALF = ("--precision", "bfloat16")
# The largest errors that docs/benchmarks.md gives.
ONE_CARD, LAYOUTS = 0.0034, 0.024
ALL_LEVERS = {"recompute_layers": 4, "loss_chunk_size": 80, "micro_batch_size": 2}
TENSOR = {"tensor_parallel_degree": 2, "tensor_parallel_output": False}
slow = pytest.mark.slow


def case(*values, marks=()):
    words = (",".join(f"{k}={v}" for k, v in each.items()) if isinstance(each, dict) else str(each) for each in values)
    return pytest.param(*values, marks=marks, id="-".join(filter(None, words)))


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("model", "precision", "arguments"),
    [
        case("Llama, fused", "bf16-O2-master-grad", {}),
        case("Qwen2, tied", "bf16-O2", {"lora": True, "lora_rank": 8, "recompute": True}),
        case("BERT", "fp16-O1", {}, marks=slow),
        case("T5", "fp32", {"recompute_layers": 10}, marks=slow),
        case("T5", "fp32", {"recompute_layers": 7}, marks=slow),  # of its decoder, only the block that makes the bias
        case("GPT-2", "fp16-O2", {}, marks=slow),
        case("Qwen2, tied", "fp32", ALL_LEVERS),
    ],
)
def test_one_card(isolated, on_device, model, precision, arguments):
    arguments = PRECISIONS[precision] | arguments
    found = isolated(estimates.for_the_test_device, SMALL[model], arguments)
    assert found["peak_bytes"] == pytest.approx(on_device(real_peak, SMALL[model], arguments), rel=ONE_CARD)
    assert sum(found["breakdown"].values()) == found["peak_bytes"]
    assert (found["status"], found["upper_bounds"], found["missing"]) == (0, [], [])


@slow
@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("precision", "arguments"),
    [
        case("bf16-O2-master-grad", {"sharding": "stage2"}),
        case("bf16-O2", {"sharding": "stage3"}),
        case("bf16-O2", {"sharding": "stage2", "offload_optimizer_state": True}),
        case("fp32", TENSOR),
        case("fp32", {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 4}),
    ],
)
def test_the_fullest_of_two_cards(isolated, start_on_device, precision, arguments):
    arguments = PRECISIONS[precision] | arguments
    real = max(run_ranks(start_on_device, real_peak, LLAMA, arguments, world_size=2))
    assert isolated(estimates.for_the_test_device, LLAMA, arguments, 2)["peak_bytes"] == pytest.approx(
        real, rel=LAYOUTS
    )


def with_heavier_odd_layers(function, *args, **kwargs):
    import paddle

    modeling = stack.upstream("transformers.llama.modeling")
    build = modeling.LlamaModel.__init__

    def build_two_kinds(model, config):
        build(model, config)
        for layer in list(model.layers)[1::2]:
            layer.mlp = paddle.nn.Sequential(layer.mlp, paddle.nn.Tanh(), type(layer.mlp)(config))

    modeling.LlamaModel.__init__ = build_two_kinds
    return function(*args, **kwargs)


def test_layers_of_two_kinds_on_a_cpu(isolated):
    config = LLAMA | {"num_hidden_layers": 9}
    found = isolated(with_heavier_odd_layers, answer, config, *SHAPE, "--device", "cpu")
    assert found["peak_bytes"] == pytest.approx(isolated(with_heavier_odd_layers, real_peak, config, {}), rel=ONE_CARD)
    assert max(found["measured"]["layers"]) < 9 and "of Python" in found["margin"]


@pytest.mark.skipif(not stack.OLD_PADDLE, reason="PaddleNLP's Mixtral cannot train on Paddle 3.3")
def test_a_mixture_of_experts(isolated):
    found = isolated(answer, MIXTRAL, *SHAPE, "--device", "cpu")
    assert found["peak_bytes"] == pytest.approx(isolated(real_peak, MIXTRAL, {}), rel=ONE_CARD)
    assert found["worst_routing_peak_bytes"] >= found["peak_bytes"]


def planned_peak():
    from tests.planning.common import llama_trainer
    from tests.support import models

    library = stack.upstream("transformers")
    model = library.LlamaForCausalLM(library.LlamaConfig.from_dict(LLAMA | {"use_cache": False}))
    return llama_trainer(models.causal_rows(16, 96), model, batch=4).plan_memory().peak(16, 256)


def test_it_agrees_with_a_plan(isolated):
    found = isolated(answer, LLAMA, "--batch-size", 16, "--seq-len", 256, "--device", "cpu")
    assert found["peak_bytes"] == pytest.approx(isolated(planned_peak), rel=0.005)


def count_parameters(folder):
    from paddle_trainer.planning.estimate import config, files, job, lazy_model, upstream

    counts = {}
    for name, (values, _) in PUBLISHED.items():
        (folder / "config.json").write_text(json.dumps(values))
        read = config.read_config(files.load(folder))
        read = replace(read, architecture=upstream.trainable_class(read.architecture))
        counts[name] = lazy_model.build_lazy_model(job.Job(config=read, batch_size=1, seq_len=8)).parameters
    return counts


@stack.needs_paddlenlp_3
def test_published_parameter_counts(isolated, tmp_path):
    assert isolated(count_parameters, tmp_path) == {name: count for name, (_, count) in PUBLISHED.items()}


def answer_and_resident_peak(*args):
    import resource

    return answer(*args), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@stack.needs_paddlenlp_3
def test_72_billion_parameters_take_little_memory(isolated):
    config, count = PUBLISHED["Qwen2-72B"]
    words = ("--batch-size", 1, "--seq-len", 4096, *HALF, "--cards", 8, "--sharding", "stage1", "--budget", "80GiB")
    found, resident = isolated(answer_and_resident_peak, config, *words)
    assert resident < 1.5 * 2**30
    assert (found["status"], found["fits"], found["largest_batch_size"]) == (1, False, 0)
    assert found["breakdown"]["parameters"] == pytest.approx(2 * count, rel=1e-3)
    assert found["breakdown"]["optimizer"] == pytest.approx(12 * count / 8, rel=0.02)


def test_stage_3_needs_room_for_the_whole_model_at_first(isolated):
    config, count = PUBLISHED["Llama-2-7B"]
    found = isolated(answer, config, "--batch-size", 1, "--seq-len", 8, "--cards", 64, "--sharding", "stage3")
    assert found["breakdown"]["parameters"] == pytest.approx(4 * count / 64, rel=0.01)
    assert found["peak_bytes"] == pytest.approx(4 * count, rel=0.01)
    assert any("builds the whole model" in note for note in found["notes"])


@stack.needs_paddlenlp_3
def test_flash_attention_keeps_no_scores(isolated):
    config, words = PUBLISHED["Qwen2-0.5B"][0], ("--batch-size", 1, "--seq-len", 4096, *HALF, "--lora", 8)
    plain = isolated(answer, config, *words)
    flash = isolated(answer, config | {"use_flash_attention": True}, *words, "--budget", "24GB")
    scores = 24 * 14 * 4096**2  # which plain attention keeps in float32, and again in half precision
    assert plain["breakdown"]["activations"] - flash["breakdown"]["activations"] == pytest.approx(6 * scores, rel=0.05)
    assert flash["fits"] and "CUDA's context" in flash["margin"]
    assert any("calculated: scaled_dot_product_attention" in note for note in flash["notes"])


def real_peak_within(capacity, arguments):
    set_device_capacity(capacity)
    return real_peak(LLAMA, arguments)


def as_for_the_test_device(function, *args, **kwargs):
    import paddle

    from paddle_trainer.planning import margin

    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    margin._ASSUMED_CUDA_CONTEXT = 0  # the test device has neither
    return function(*args, **kwargs)


@stack.needs_paddlenlp_3
def test_the_levers_that_it_offers_fit_a_card_of_that_size(isolated, on_device):
    arguments = BATCH | {"offload_activations": False}
    found = isolated(as_for_the_test_device, answer, LLAMA, "--budget", "84MiB", arguments=arguments)
    assert (found["status"], found["fits"]) == (1, False)
    peak = on_device(real_peak_within, 84 * 2**20, found["fit"]["arguments"])
    assert peak == pytest.approx(found["fit"]["peak_bytes"], rel=ONE_CARD)
    with pytest.raises((MemoryError, OSError)):
        on_device(real_peak_within, 84 * 2**20, {})


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("others", [case({}, marks=slow), case({"loss_chunk_size": 32, "recompute_layers": 6})])
def test_offloaded_activations_fit_a_card_of_the_size_that_it_gives(isolated, on_device, others):
    arguments = {"per_device_train_batch_size": 8, "offload_activations": True} | others
    found = isolated(as_for_the_test_device, answer, LLAMA, arguments=BATCH | arguments)
    needed = found["peak_bytes"] + found["margin_bytes"]
    peak = on_device(real_peak_within, needed, arguments)
    assert found["peak_bytes"] <= peak <= needed
    assert found["offloaded"]["activations"] > 0


@slow
@stack.needs_paddlenlp_3
def test_a_very_long_row_is_offered_the_mix_with_only_the_blocks_inputs_offloaded(isolated):
    config = PUBLISHED["Qwen2-72B"][0]
    words = ("--batch-size", 1, "--seq-len", 16384, *HALF, "--flash-attention", "--lora", 8, "--budget", "174GiB")
    fit = isolated(answer, config, *words)["fit"]
    assert fit["arguments"].keys() >= {"loss_chunk_size", "recompute_layers", "offload_activations"}
    inputs_of_blocks = 80 * 16384 * 8192 * 2
    assert fit["offloaded"]["activations"] <= 1.2 * inputs_of_blocks


@stack.needs_paddlenlp_3
def test_listed_layouts_fit_when_pasted_into_a_file_of_arguments(isolated):
    config, budget = PUBLISHED["Qwen2-7B"][0], ("--cards", 8, "--budget", "40GB")
    found = isolated(answer, config, "--batch-size", 1, "--seq-len", 2048, *HALF, "--flash-attention", *budget)
    first, *_, last = found["layouts"]
    assert found["fits"] and found["arguments"] == first["arguments"]
    assert "tensor_parallel_degree" not in first["arguments"] and last["arguments"]["tensor_parallel_degree"] > 1
    pasted = isolated(answer, config, *budget, arguments=last["arguments"] | {"max_length": 2048})
    assert pasted["fits"] and pasted["peak_bytes"] == last["peak_bytes"]


def test_flags_win_over_a_file_of_arguments(isolated):
    arguments = BATCH | PRECISIONS["bf16-O2"] | {"release_grads": True}
    found = isolated(answer, LLAMA, "--precision", "float32", "--batch-size", 2, arguments=arguments)
    assert (found["precision"], found["batch_size"], found["seq_len"]) == ("float32", 2, 96)
    assert any('"release_grads" is not modelled' in note for note in found["notes"])


def test_the_text_and_the_released_keys(isolated, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    assert isolated(estimates.run, tmp_path, *SHAPE, *HALF, "--budget", "1MiB", "--accumulation", 2) == 1
    lines = capsys.readouterr().out.splitlines()
    parameters = 2 * 4000 * 192 + 6 * (2 * 192 * 192 + 2 * 192 * 64 + 3 * 192 * 512 + 2 * 192) + 192
    assert lines[0] == f"LlamaForCausalLM: {parameters:,} parameters in 6 layers"
    assert ["optimizer", f"{12 * parameters / 2**20:.1f}", "MiB", "calculated"] in map(str.split, lines)
    assert any(line.startswith("  activations") and line.endswith("measured on small models") for line in lines)
    assert any(line.startswith("--accumulation changes the peak only") for line in lines)
    assert lines[-1] == "It does not fit in 1.0 MiB. Not even one sample does."
    found = isolated(answer, LLAMA, *SHAPE, "--budget", "1GiB", "--optimizer", "momentum")
    assert found.keys() >= {
        *("architecture", "layers", "parameters", "batch_size", "seq_len", "recompute", "optimizer", "precision"),
        *("lora_rank", "measured", "peak_bytes", "breakdown", "calculated", "upper_bounds", "margin_bytes", "margin"),
        *("budget_bytes", "fits", "largest_batch_size"),
    }
    assert found["measured"].keys() >= {"device", "precision", "layers", "error"}
    assert found["breakdown"]["optimizer"] == 4 * parameters


def peaks_with_a_trial_lever():
    import paddle

    from paddle_trainer.compat.entry_points import LAYER_CALL
    from paddle_trainer.levers import LEVERS
    from paddle_trainer.levers.base import Lever

    class Ballast(Lever):
        """Holds so many MiB from the start of a pass."""

        setting, advice = "ballast_size", ""
        values = saving = None

        def applied(self, value, target):
            def call(run, *args, **kwargs):
                self.held = paddle.empty([value * 2**20], "uint8")
                return run(*args, **kwargs)

            return LAYER_CALL.subscribed(call, outermost=True)

    LEVERS.append(Ballast())
    return answer(LLAMA, *SHAPE), answer(LLAMA, *SHAPE, "--ballast-size", 3)


def test_a_lever_in_the_list_gets_a_flag_and_a_forecast(isolated):
    plain, heavier = isolated(peaks_with_a_trial_lever)
    assert heavier["peak_bytes"] - plain["peak_bytes"] == 3 * 2**20
    assert heavier["arguments"] == plain["arguments"] | {"ballast_size": 3}


def test_no_flat_verdict_rests_on_a_bound(isolated):
    config = LLAMA | {"use_fused_linear_cross_entropy": True}
    found = isolated(answer, config, "--batch-size", 64, "--seq-len", 256, "--budget", "1GiB")
    assert (found["fits"], found["status"], found["upper_bounds"]) == (None, 2, ["activations", "temporaries"])


def branches_on_length(values):
    return values.tanh() if values.shape[1] > 40 else values


def branches_on_what_only_the_third_small_model_has(values):
    return values.tanh() if values.shape[1] > 100 else values


def follows_the_data(values):
    return values + values[values > 0].tanh().mean()


def pads_to_a_multiple(values):
    import paddle

    return values + paddle.tile(values[:, :1], [1, -(-values.shape[1] // 64) * 64, 1]).mean()


def with_in_each_layer(extra, *args):
    mlp = getattr(stack.upstream("transformers.llama.modeling"), "MLP" if stack.FORMERS else "LlamaMLP")
    forward = mlp.forward
    mlp.forward = lambda layer, values: forward(layer, extra(values))
    return answer(*args)


def with_no_description_by_parts(*args):
    from paddle_trainer.planning.estimate.parts.families import FAMILIES

    del FAMILIES["llama"]
    return with_in_each_layer(*args)


def test_a_class_that_defeats_its_small_models_is_measured_by_parts(isolated):
    found = isolated(with_in_each_layer, branches_on_length, LLAMA, *SHAPE)
    assert found["method"] == "parts"
    assert "does not follow from its shape alone" in found["why_by_parts"]


@pytest.mark.parametrize(
    "extra", [branches_on_length, branches_on_what_only_the_third_small_model_has, follows_the_data, pads_to_a_multiple]
)
def test_a_model_that_defeats_its_small_models_gets_only_what_is_known(isolated, capsys, extra):
    found = isolated(with_no_description_by_parts, extra, LLAMA, *SHAPE, "--budget", "80GiB")
    assert "does not follow from its shape alone" in capsys.readouterr().err
    assert (found["status"], found["fits"], found["peak_bytes"]) == (2, None, None)
    weights = 4 * found["parameters"]
    assert found["breakdown"] == {"parameters": weights, "gradients": weights, "optimizer": 2 * weights}
    assert "activations" in found["missing"]
