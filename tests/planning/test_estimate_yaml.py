"""`estimate` on the YAML of PaddleFormers' command. tests/formers_cli/test_estimate.py holds it to the real one."""

import argparse
import contextlib
import dataclasses
import io
import json

import pytest
import yaml

from paddle_trainer import cli
from paddle_trainer.commands import estimate
from paddle_trainer.commands.estimate.question import read_question
from tests.planning.estimates import SMALL, run
from tests.planning.published_models import TODAY

LLAMA = SMALL["Llama"] | {"model_type": "llama", "max_position_embeddings": 4096}
CLEAN = """\
model_name_or_path: 模型
stage: SFT
fine_tuning: full
max_seq_len: 1000
packing: true
per_device_train_batch_size: 4
learning_rate: 1.0e-5
fp16_opt_level: O2
recompute_granularity: full
recompute_method: uniform
recompute_num_layers: 1
"""
COLON, SPACE = "\N{FULLWIDTH COLON}", "\N{IDEOGRAPHIC SPACE}"


@pytest.fixture
def save(tmp_path):
    def save(text, encoding="utf-8", name="job.yaml", config=LLAMA):
        for folder in ("模型", "model"):
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / "config.json").write_text(json.dumps(config))
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def job_of(file, *words):
    parser = argparse.ArgumentParser()
    estimate.add_arguments(parser)
    return read_question(parser.parse_args([str(file), *words]))[0]


def meaning(job):
    return dataclasses.replace(job, config=None), job.config.values


def changed(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


SAVED = {
    "BOM and CRLF": ("\N{BOM}" + changed("\n", "\r\n"), "utf-8", ""),
    "UTF-16 LE": ("\N{BOM}" + changed("\n", "\r\n"), "utf-16-le", ""),
    "UTF-16 BE": ("\N{BOM}" + CLEAN, "utf-16-be", ""),
    "Chinese comments": (f"### 数据{COLON}训练\n" + changed("\n", "  # 最大长度\n"), "utf-8", ""),
    "comments in GBK": ("# 数据\n" + changed("模型", "model  # 模型路径"), "gbk", ""),
    "marks of a document": (f"---\n\n{CLEAN}\n...\n", "utf-8", ""),
    "indented": ("  " + changed("\n", "\n  "), "utf-8", ""),
    "an exponent with no point": (changed("1.0e-5", "1e-5"), "utf-8", ""),
    "words for true": (changed("true", "Yes") + "amp_master_grad: 1\nsharding: true\n", "utf-8", ""),
    "null": (CLEAN + "lora_path:\nrecompute_modules: ~\nmemory_budget: null\n", "utf-8", ""),
    "an anchor": (changed("size: 4", "size: &batch 4") + "per_device_eval_batch_size: *batch\n", "utf-8", ""),
    "a merged anchor": ("base: &b {max_seq_len: 1000}\n" + changed("max_seq_len: 1000", "<<: *b"), "utf-8", "base"),
    "a tab": (changed("len: ", "len:\t"), "utf-8", "line 4"),
    "tabs before comments": (changed("\n", "\t# why\n"), "utf-8", "line 1"),
    "a full-width colon": (changed("len: ", f"len{COLON}"), "utf-8", "line 4"),
    "a full-width space": (changed("len: ", f"len:{SPACE}"), "utf-8", "line 4"),
    "no space": (changed("len: ", "len:"), "utf-8", "line 4"),
    "spaces from a web page": (changed(" ", "\N{NO-BREAK SPACE}"), "utf-8", "Mend it"),
    "a number in quotes": (changed("1000", '"1000"'), "utf-8", "max_seq_len: 1000"),
    "an exponent": (changed("1000", "1e3"), "utf-8", "max_seq_len: 1000"),
    "true in quotes": (changed("true", '"True"'), "utf-8", "packing: true"),
    "another case": (changed("SFT", "sft").replace("O2", "o2"), "utf-8", "stage: SFT, fp16_opt_level: O2"),
    "a key twice": ("max_seq_len: 64\n" + CLEAN, "utf-8", "max_seq_len is on lines 1 and 5"),
    "an earlier release's keys": (
        CLEAN.partition("recompute_")[0] + "recompute: true\nattn_impl: flashmask\ntensor_parallel_degree: 1",
        "utf-8",
        "recompute_method: uniform",
    ),
}


@pytest.mark.parametrize(("text", "encoding", "note"), SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_means_what_a_clean_one_does(save, text, encoding, note):
    clean = job_of(save(CLEAN))
    job = job_of(save(text, encoding))
    assert meaning(job) == meaning(clean)
    new_notes = " ".join(each for each in job.config.notes if each not in clean.config.notes)
    assert note in new_notes and bool(note) == bool(new_notes)


@pytest.mark.parametrize("name", ["job.YML", "job.yaml.txt", "job.json"])
def test_a_file_by_another_name(save, name):
    text = json.dumps(yaml.safe_load(CLEAN)) if name == "job.json" else CLEAN
    assert meaning(job_of(save(text, name=name))) == meaning(job_of(save(CLEAN)))


def test_paddlenlps_arguments_in_yaml_get_none_of_the_commands_defaults(save):
    job = job_of(save("model_name_or_path: model\nmax_length: 64\nper_device_train_batch_size: 2"))
    assert (job.seq_len, job.lora, job.precision) == (64, None, "float32")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("max_seq_length: 64", "no key 'max_seq_length'. Did you mean max_seq_len?"),
        ("Max-Seq-Len: 64", "Did you mean max_seq_len?"),
        ("memory_buget: 1GiB", "Did you mean memory_budget?"),
        ("training:\n  lora_rank: 4", "'training' is a section"),
        ("max_seq_len: 8k", "max_seq_len must be a whole number"),
        ("max_seq_len: 8,192", "max_seq_len must be a whole number"),
        ("max_seq_len: true", "max_seq_len must be a whole number"),
        ("max_seq_len: .inf", "max_seq_len must be a whole number"),
        ("max_seq_len: ${length}", "max_seq_len must be a whole number"),
        ("max_seq_len:", "max_seq_len has no value"),
        ('amp_master_grad: "false"', "which the command takes for true"),
        ("fp16_opt_level: 02", "must be one of O1, O2"),
        ("fine_tuning: qlora", "must be one of lora, full"),
        ("stage: dsv3_pretrain", "must be one of SFT"),
        ("sharding: stage2 offload", "must be one of"),
        ("memory_budget: 24", "memory_budget needs a number and its unit"),
        ("model_name_or_path: 7", "model_name_or_path must be text"),
        ("model_name_or_path: ./modle", "there is no file or folder './modle'"),
        ("attn_impl: eager\n_attn_implementation: sdpa", "gives them different values"),
        ("  seed: 1", "it is not YAML (line 12"),
        ("seed: 'open", "it is not YAML"),
        ("---\nseed: 1", "it is not YAML (line 12"),
        ("run_name: 2024-13-45", "it is not YAML"),
        ("optim: muon", "cannot be forecast with optim: muon"),
        ("context_parallel_size: 2", "cannot be forecast with context_parallel_size: 2"),
        ("virtual_pp_degree: 2", "cannot be forecast with virtual_pipeline_model_parallel_size: 2"),
        ("n_routed_experts: 8", "which the model's config does not have"),
        ("compute_type: float32", "Write _attn_implementation: eager"),
        ("padding_free: true\n_attn_implementation: eager", "padding_free"),
        ("use_filtered_label_loss: true", "which copies the logits"),
        ("use_attn_mask_startend_row_indices: false", "flashmask needs"),
        ("fine_tuning: lora\nlora_path: model", "has no lora_config.json"),
    ],
)
def test_a_file_that_is_refused_by_its_cause(save, capsys, lines, cause):
    assert cli.main(["estimate", str(save(CLEAN + lines))]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [("", "utf-8", "it has no lines"), ("seed: 1", "utf-8", "no model_name_or_path"), (CLEAN, "gbk", "Save the file")],
    ids=["empty", "no model", "a path in GBK"],
)
def test_a_file_that_names_no_model(save, capsys, text, encoding, cause):
    assert cli.main(["estimate", str(save(text, encoding))]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lines", "words", "expected", "note"),
    [
        ("", "", {"cards": 1, "sharding": None, "master_grad": True, "recompute": True, "left_out": ()}, "--cards"),
        ("", "--cards 4 --seq-len 64", {"sharding": "stage1", "sharding_degree": 4, "seq_len": 64}, ""),
        ("sharding: ''", "--cards 4", {"sharding": None, "is_laid_out": True}, ""),
        ("sharding: stage3\nsharding_parallel_size: 8", "", {"cards": 8, "sharding": "stage3"}, ""),
        (
            "tensor_model_parallel_size: 2\npipeline_model_parallel_size: 2\nexpert_model_parallel_size: 4",
            "",
            {"cards": 8, "sharding_degree": 2, "accumulation": 1},
            "",
        ),
        ("lora: true", "", {"lora": None}, "ignores lora"),
        ("fp16: true", "", {"precision": "bfloat16"}, "ignores fp16"),
        ("fine_tuning: lora\ncompute_type: wint8", "", {"quantization": "weight_only_int8", "lora": 8}, ""),
        ("fine_tuning: lora\nweight_quantize_algo: nf4", "", {"quantization": None}, "as in compute_type: nf4"),
        ("stage: DPO\ncompute_type: nf4", "", {"dpo": True, "quantization": None}, "does not quantize"),
        ("stage: DPO\nloss_type: simpo", "", {"reference_free": True}, ""),
        ("stage: VL-SFT", "", {"trains_vision": True}, ""),
        ("stage: VL-SFT\nfreeze_config: freeze_vision freeze_aligner", "", {"trains_vision": False}, ""),
        ("recompute_method: block", "", {"recompute": False, "left_out": ("recompute_granularity",)}, "only with"),
        ("release_grads: true", "", {"left_out": ("release_grads",)}, "an upper bound"),
        ("tp_delay_scale_loss: true", "", {"left_out": ()}, "does not take these keys: tp_delay_scale_loss"),
        (
            "use_fused_head_and_loss_fn: true\nloss_subbatch_sequence_length: 8",
            "",
            {"fused_loss": 8, "left_out": ()},
            "",
        ),
        ("loss_subbatch_sequence_length: 0\nsep_parallel_size: 1\nfp8: ''", "", {"left_out": ()}, ""),
        ("evaluation_strategy: steps", "", {}, "per_device_eval_batch_size is 8"),
        ("recompute_layers: 0\npadding_free: true", "", {"forbidden": ("recompute_layers", "micro_batch_size")}, ""),
        ("fine_tuning: lora\nlora_path: adapters", "", {"lora": 64}, ""),
    ],
)
def test_what_the_keys_mean(save, tmp_path, lines, words, expected, note):
    (tmp_path / "adapters").mkdir()
    (tmp_path / "adapters/lora_config.json").write_text('{"r": 64}')
    job = job_of(save(CLEAN + lines), *words.split())
    assert {name: getattr(job, name) for name in expected} == expected
    assert note in " ".join(job.config.notes)


def test_the_command_changes_the_models_config(save):
    values = job_of(save(CLEAN + "num_hidden_layers: 2", config=LLAMA | {"num_nextn_predict_layers": 1})).config.values
    assert (values["num_hidden_layers"], values["num_nextn_predict_layers"]) == (2, 0)


def printed(file, *words):
    """Call it in a child."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = run(file, *words)
    return status, output.getvalue()


def follow_the_lines(file, budget):
    """Paste the lines that are printed at the end of the file, and ask again."""
    status, text = printed(file, "--budget", budget)
    lines = text.partition("With these lines")[2].split("\n\n")[1]
    file.write_text(file.read_text() + lines)
    return status, text, yaml.safe_load(lines), printed(file, "--budget", budget)


WIDE = LLAMA | {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336}
WIDE |= {"num_hidden_layers": 32, "vocab_size": 128256}
QWEN3 = TODAY["Qwen3-8B"].config
CHANGING = {"per_device_train_batch_size", "fine_tuning"}
UNTUNED = "model_name_or_path: model\nfine_tuning: full\nper_device_train_batch_size: 4\nmax_seq_len: 2048\n"


@pytest.mark.parametrize(
    ("config", "budget", "keys"),
    [
        (WIDE, "200GiB", {"per_device_train_batch_size", "gradient_accumulation_steps"}),
        (QWEN3, "200GiB", {"per_device_train_batch_size"}),
        (QWEN3, "100GiB", {"recompute_granularity", "offload_optimizer_state"}),
        (QWEN3, "24GiB", {"recompute_granularity", "fp16_opt_level", "fine_tuning"}),
    ],
)
def test_the_lines_to_change_make_it_fit(isolated, save, config, budget, keys):
    status, text, lines, (new_status, new_text) = isolated(follow_the_lines, save(UNTUNED, config=config), budget)
    assert (status, new_status) == (1, 0)
    assert keys <= lines.keys() and "It fits in" in new_text
    if config is QWEN3:  # PaddleFleet's models cannot accumulate on one GPU
        assert "gradient_accumulation_steps" not in lines
    else:
        assert lines["per_device_train_batch_size"] * lines["gradient_accumulation_steps"] == 4
    assert ("These change what you train" in text) == bool(config is QWEN3 and lines.keys() & CHANGING)
    assert ("paddle-trainer run" in " ".join(text.split())) == any(key.startswith("offload") for key in lines)
    assert "--" not in text.replace("--cards", "")


def test_a_job_that_no_line_makes_fit(isolated, save):
    status, text = isolated(printed, save(UNTUNED + "stage: DPO", config=QWEN3), "--budget", "8GiB")
    assert status == 1 and "no change that was tried makes it" in " ".join(text.split())


def test_a_layout_as_upstreams_examples_have_it_gets_an_upper_bound(isolated, save):
    layout = "tensor_model_parallel_size: 2\npipeline_model_parallel_size: 2\nsequence_parallel: true\n"
    status, text = isolated(printed, save(CLEAN + layout, config=QWEN3), "--cards", 8, "--budget", "80GB", "--json")
    answer = json.loads(text)
    assert (status, answer["fits"], answer["arguments"]["sharding"]) == (0, True, "stage1")
    assert "activations" in answer["upper_bounds"] and "sequence_parallel" in " ".join(answer["notes"])


def test_the_files_own_budget_picks_levers(isolated, save):
    file = save(UNTUNED + "fp16_opt_level: O2\nmemory_budget: 50%", config=QWEN3)
    status, text = isolated(printed, file, "--budget", "180GiB", "--json")
    answer = json.loads(text)
    assert (status, answer["fits"], answer["budget_bytes"]) == (0, True, 90 << 30)
    assert answer["peak_bytes"] + answer["margin_bytes"] <= 90 << 30
    assert answer["notes"][-1].endswith("pick: offload_activations: true, offload_optimizer_state: true.")
