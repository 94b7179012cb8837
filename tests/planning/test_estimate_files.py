"""`estimate` on files as people have them."""

import json

import pytest

from paddle_trainer import cli
from paddle_trainer.planning.estimate.arguments_file import read_arguments
from paddle_trainer.planning.estimate.config import read_config
from paddle_trainer.planning.estimate.files import load
from tests.planning.estimates import PUBLISHED, SMALL, answer, decoder, encoder, run
from tests.support import stack

LLAMA, BERT = SMALL["Llama"], SMALL["BERT"]
SHAPE = ("--batch-size", "4", "--seq-len", "96")
ERNIE = encoder("", 12, 768, 12, 3072, 40000, max_position_embeddings=2048, type_vocab_size=4)
ERNIE = {key: value for key, value in ERNIE.items() if key not in ("architectures", "intermediate_size")}
ERNIE |= {"task_type_vocab_size": 3, "use_task_id": True, "init_class": "ErnieModel"}
ERNIE_BODY = 117_944_832
QWEN3 = decoder("Qwen3", 28, 1024, 16, 8, 3072, 151936, 40960, head_dim=128, model_type="qwen3")


def write(folder, config=LLAMA, **changes):
    values = {key: value for key, value in (config | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(values))
    return str(folder)


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("config", "parameters", "note"),
    [
        pytest.param(PUBLISHED["gpt2-medium"][0] | {"n_inner": None}, 354_823_168, "", id="no n_inner"),
        pytest.param(*PUBLISHED["ChatGLM2-6B"], "", id="ChatGLM2"),
        pytest.param(ERNIE, ERNIE_BODY + 2 * 769, "its own default of 3,072", id="no head"),
        pytest.param(
            {"init_class": "ErnieForSequenceClassification", "init_args": [ERNIE], "num_classes": 7},
            ERNIE_BODY + 7 * 769,
            "",
            id="init_args",
        ),
        pytest.param({"init_class": "UIE", "init_args": [ERNIE]}, ERNIE_BODY + 2 * 769, "returns no loss", id="UIE"),
        pytest.param(BERT | {"problem_type": "multi_label_classification"}, 3_281_285, "", id="multi-label"),
        pytest.param(BERT | {"num_labels": 1}, 3_281_285 - 4 * 193, "", id="regression"),
        pytest.param(LLAMA | {"tie_word_embeddings": "false"}, 3_897_792, "", id="false in quotes"),
        pytest.param(LLAMA | {"tensor_parallel_degree": 2}, 3_897_792, "changes nothing here", id="saved in parts"),
        pytest.param(
            LLAMA | {"use_fused_rms_norm": True, "use_fused_rope": True}, 3_897_792, "GPU kernels", id="fused"
        ),
        pytest.param(BERT | {"use_fused_rope": True}, 3_281_285, "changes nothing in Bert", id="an idle key"),
    ],
)
def test_a_file_that_is_read_rightly(isolated, config, parameters, note):
    found = isolated(answer, config, *SHAPE)
    assert (found["status"], found["parameters"]) == (0, parameters)
    assert note in " ".join(found["notes"])


@stack.needs_paddlenlp_3
def test_another_familys_class_is_noted(isolated):
    found = isolated(answer, QWEN3 | {"head_dim": 64}, *SHAPE, "--architecture", "Qwen2ForCausalLM")
    assert "The config is of a 'qwen3' model" in " ".join(found["notes"])


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        (QWEN3, "--architecture Qwen2ForCausalLM", 'ignores "head_dim": 128'),
        (LLAMA | {"architectures": ["LamaForCausalLM"]}, "", "has no model 'LamaForCausalLM'"),
        (LLAMA | {"num_attention_heads": 5}, "", "does not split into 5 heads"),
        (LLAMA, "--lora 4 --lora-targets query", "There are: down_proj"),
        (LLAMA, "--seq-len 257", "it allows 256 positions"),
        (LLAMA, "--tensor-parallel 3", "do not split among 3 GPUs"),
        (LLAMA, "--pipeline-parallel 5", "too few for 5 stages"),
        (LLAMA, "--sharding stage2", "Give more --cards"),
        (LLAMA, "--flash-attention", "needs a GPU and half precision"),
        (LLAMA, "--recompute-layers 7", "it has 6 layers"),
        (BERT, "--pipeline-parallel 2", "there is none"),
        (BERT, "--loss-chunk-size 8", "its loss has no chunks"),
        (SMALL["GPT-2"] | {"recompute_granularity": "none"}, "--recompute", "recompute changes nothing"),
    ],
)
def test_a_question_that_is_refused(isolated, tmp_path, capsys, config, words, cause):
    assert isolated(run, write(tmp_path, config), *SHAPE, *words.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Give a local config.json"),
        ("", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="nested"),
        ("[]", "not an object"),
        ({"num_hidden_layers": None}, 'no "num_hidden_layers"'),
        ({"hidden_size": None}, 'no "hidden_size"'),
        ({"hidden_size": "32"}, '"hidden_size" must be a whole number'),
        ({"num_hidden_layers": 10**9}, "the limit is 1,000"),
        ({"n_embd": 64}, "in more than one way"),
        ({"tie_word_embeddings": "no"}, "must be true or false"),
        ('{"hidden_size": 8, "hidden_size": 16}', "twice"),
        ('{"model_name_or_path": "./Qwen/Qwen2-7B"}', "there is no file or folder"),
        ('{"model_name_or_path": ".", "sharding": "stage4"}', "must be one of"),
        ('{"model_name_or_path": ".", "sharding": "stage2 offload"}', "an offloaded optimizer"),
        ('{"model_name_or_path": ".", "sharding": "stage3", "offload_optim": true}', "offload_optim under sharding"),
        ({"architectures": None}, "--architecture"),
    ],
)
def test_a_file_that_cannot_be_used(tmp_path, capsys, content, cause):
    if isinstance(content, dict):
        write(tmp_path, **content)
    elif content is not None:
        (tmp_path / "config.json").write_text(content)
    assert cli.main(["estimate", str(tmp_path), *SHAPE]) == 2
    assert cause in capsys.readouterr().err


# Notepad's choices, with the byte-order mark that it writes, and a name that each can hold.
NOTEPAD = [
    pytest.param("utf-8", "", "模型", id="UTF-8"),
    pytest.param("utf-8", "\N{BOM}", "模型", id="UTF-8 with BOM"),
    pytest.param("utf-16-le", "\N{BOM}", "模型", id="UTF-16 LE"),
    pytest.param("utf-16-be", "\N{BOM}", "模型", id="UTF-16 BE"),
    pytest.param("cp1252", "", "model", id="ANSI"),
]


def save(file, values, encoding, mark=""):
    file.write_text(mark + json.dumps(values, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    return file


@pytest.mark.parametrize(("encoding", "mark", "name"), NOTEPAD)
def test_a_config_and_arguments_that_notepad_saved(tmp_path, encoding, mark, name):
    (tmp_path / name).mkdir()
    save(tmp_path / name / "config.json", LLAMA | {"note": name}, encoding, mark)
    file = save(tmp_path / "arguments.json", {"model_name_or_path": name, "max_length": 96}, encoding, mark)
    arguments = read_arguments(load(file), file)
    assert arguments.settings == {"seq_len": 96}
    assert read_config(load(arguments.model)).values == LLAMA | {"note": name}


@pytest.mark.parametrize(("encoding", "note"), [("cp1252", "café"), ("gbk", "中文")])
def test_text_in_a_legacy_code_page_is_refused_with_the_remedy(tmp_path, capsys, encoding, note):
    file = save(tmp_path / "config.json", LLAMA | {"note": note}, encoding)
    assert cli.main(["estimate", str(file), *SHAPE]) == 2
    assert "Save it as UTF-8" in capsys.readouterr().err


def test_paddlenlps_arguments_for_quantized_weights_and_experts(tmp_path):
    values = {"model_name_or_path": write(tmp_path), "weight_quantize_algo": "nf4", "weight_double_quant": True}
    values |= {"use_expert_parallel": True, "expert_parallel_degree": 4, "sharding_parallel_config": "split_param"}
    arguments = read_arguments(values, tmp_path / "arguments.json")
    expected = {"quantization": "nf4", "double_quantization": True, "expert_parallel": 4, "split_param": True}
    assert (arguments.settings, arguments.notes) == (expected, [])


@pytest.mark.parametrize(
    ("flag", "needed"), [("--reference-free", "--dpo"), ("--double-quantization", "--quantization")]
)
def test_a_flag_that_needs_another(tmp_path, capsys, flag, needed):
    assert cli.main(["estimate", write(tmp_path), *SHAPE, flag]) == 2
    assert f"{flag} needs {needed}" in capsys.readouterr().err
