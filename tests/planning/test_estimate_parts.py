"""The decoder by parts: against the real classes that run here, and on today's models, whose classes do not."""

import json

import pytest

from tests.planning import real_families
from tests.planning.estimates import answer, run
from tests.planning.published_models import TODAY
from tests.planning.real_families import RUNNING, config_of, error_by_parts, sized
from tests.support import stack

WITHIN = 0.03
SEED = 2700
SHAPE = ("--batch-size", 2, "--seq-len", 128)
LONG_ROW = ("--batch-size", 1, "--seq-len", 4096, "--precision", "bfloat16", "--flash-attention")
ONE_OF_EACH_KIND = ("Qwen3-8B", "GLM-4.5-Air", "DeepSeek-V3", "GPT-OSS-20B", "Gemma-3-4B", "ERNIE-4.5-VL-28B-A3B-PT")
QWEN3 = TODAY["Qwen3-8B"].config | {"num_hidden_layers": 4}


@pytest.mark.parametrize("family", RUNNING)
def test_the_parts_have_the_peak_of_the_real_class(isolated, request, family):
    on_device = None if family in real_families.ONLY_ON_A_CPU else request.getfixturevalue("on_device")
    recompute = not stack.OLD_PADDLE and RUNNING.index(family) % 2 == 1
    assert abs(error_by_parts(isolated, on_device, family, sized(SEED), recompute)) < WITHIN


@pytest.mark.skipif("Mistral" not in RUNNING, reason="it does not run on this stack")
def test_mistral_keeps_no_logits_in_half_precision(isolated, on_device):
    assert abs(error_by_parts(isolated, on_device, "Mistral", real_families.TUNED._replace(words=30_000))) < WITHIN


@pytest.mark.skipif(stack.OLD_PADDLE, reason="its Llama calls other kernels")
def test_they_agree_with_a_class_under_flash_attention_too(isolated):
    by_class = isolated(real_families.on_a_gpu, "Llama", sized(SEED))
    by_parts = isolated(real_families.on_a_gpu, "Llama", sized(SEED), "--by-parts")
    assert (by_class[0], by_parts[0]) == ("class", "parts")
    assert by_parts[1] == pytest.approx(by_class[1], rel=WITHIN)


def count_parameters():
    from dataclasses import replace

    from paddle_trainer.planning.estimate import config, job, lazy_model, saved_quantization
    from paddle_trainer.planning.estimate.parts.decoder import MULTI_TOKEN

    counts = {}
    for name, published in TODAY.items():
        asked = job.Job(config=config.read_config(published.config), batch_size=1, seq_len=8)
        model = lazy_model.build_lazy_model(replace(saved_quantization.with_saved_quantization(asked), by_parts=True))
        counts[name] = model.parameters, model.count(lambda weight, _: weight.name.startswith(MULTI_TOKEN))
    return counts


@stack.needs_paddlenlp_3  # One stack is enough.
def test_todays_models_have_their_published_counts(isolated):
    assert isolated(count_parameters) == {name: (each.parameters, each.multi_token) for name, each in TODAY.items()}


@pytest.mark.skipif(stack.OLD_PADDLE, reason="the next test covers this stack")
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_todays_models_get_a_peak(isolated, name):
    published = TODAY[name]
    found = isolated(answer, published.config, *LONG_ROW)
    assert (found["status"], found["method"], found["missing"]) == (0, "parts", [])
    assert found["why_by_parts"] and found["parts"]
    assert found["parameters"] == published.parameters
    weights = 2 * (published.parameters + published.multi_token)
    assert found["breakdown"]["parameters"] == pytest.approx(weights, rel=1e-3)
    assert sum(found["breakdown"].values()) == found["peak_bytes"]
    assert any("vision tower" in note for note in found["notes"]) == bool(published.vision)


def answer_with_no_trainer(*args):
    import sys

    for name in list(sys.modules):
        if name.partition(".")[0] in ("paddlenlp", "paddleformers"):
            del sys.modules[name]
    sys.modules.update(paddlenlp=None, paddleformers=None)
    return answer(*args)


def test_no_trainer_has_to_be_installed(isolated):
    found = isolated(answer_with_no_trainer, QWEN3, *SHAPE)
    assert (found["status"], found["method"]) == (0, "parts")


def test_the_text_says_how_it_was_found(isolated, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config_of("Glm4Moe", real_families.TUNED)))
    assert isolated(run, tmp_path, *SHAPE) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "PaddleFormers builds this model with PaddleFleet" in text
    assert "its parts: grouped attention, dense MLPs, 2 of 12 routed experts in 5 layers, shared experts" in text
    assert "No real run of it has checked them" in text


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"linear_num_value_heads": 32}, "'linear_num_value_heads', set to 32, is not understood"),
        ({"architectures": ["UnheardOfForCausalLM"], "index_n_heads": 64}, "'index_n_heads'"),
        ({"attn_output_gate": True}, "'attn_output_gate'"),
        ({"layer_types": ["linear_attention", "full_attention"] * 2}, "'layer_types'"),
        ({"hidden_act": "relu2"}, "'relu2'"),
        ({"audio_config": {}, "text_config": QWEN3}, "'audio_config'"),
        ({"vision_config": {"depth": 2}, "model_type": "unheard_of"}, "'unheard_of'"),
    ],
)
def test_a_key_that_is_not_understood_is_refused_by_name(isolated, capsys, keys, named):
    assert isolated(answer, QWEN3 | keys, *SHAPE) == {"status": 2}
    assert named in capsys.readouterr().err
