"""The scripts on tiny models, and as slow tests on the real ones."""

import csv
import json
import runpy
import sys

import numpy as np
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from tests.support import stack
from tests.support.isolation import REPOSITORY, ChildError
from tests.support.programs import run_python

pytestmark = stack.needs_paddlenlp

EXAMPLES = REPOSITORY / "examples"
SFT_ARGUMENTS = EXAMPLES / "finetune_sft.json"
TRACED = ["--skip_memory_metrics", "false"]


def run_example(name, *arguments):
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [name, *map(str, arguments)]
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def results(output_dir):
    return json.loads((output_dir / "all_results.json").read_text())


def classify_with_a_tiny_model(folder):
    from tests.support import models

    models.bert(num_labels=2).save_pretrained(str(folder))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "dull"]))
    options = "--do_train --do_eval --do_predict --num_train_epochs 8 --learning_rate 1e-2 --train_file rows.csv"
    run_example("finetune_classifier", "--model_name_or_path", folder, "--output_dir", "out", *options.split(), *TRACED)


def test_the_classifier_learns_a_users_file_from_a_model_folder(isolated, tmp_path):
    (tmp_path / "rows.csv").write_text("text;label\n" + "a fine;good\na a dull;bad\n" * 30)
    isolated(classify_with_a_tiny_model, tmp_path / "model")
    metrics = results(tmp_path / "out")
    assert metrics["eval_accuracy"] == 1
    assert all(metrics[f"{stage}_mem_tensor_peak"] > 0 for stage in ("init", "train", "eval", "test"))
    with (tmp_path / "out" / "predictions.csv").open() as file:
        predicted = {(row["text"], row["prediction"]) for row in csv.DictReader(file)}
    assert predicted == {("a fine", "good"), ("a a dull", "bad")}


def classify_with_no_network():
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    huggingface_hub.constants.HF_HUB_CACHE = "empty"
    run_example("finetune_classifier", "--output_dir", "out", "--do_train")


def test_with_no_network_it_says_how_to_pass_a_folder(isolated):
    with pytest.raises(ChildError, match=r"SystemExit: error: .*pass --model_name_or_path FOLDER"):
        isolated(classify_with_no_network)


def load_bert_with_old_names(folder):
    sys.path.insert(0, str(EXAMPLES))
    from safetensors.numpy import save_file

    from common.pretrained import load_model
    from tests.support import models

    model = models.bert()
    model.config.architectures = ["BertModel"]
    model.config.save_pretrained(str(folder))
    save_file({"embeddings.LayerNorm.gamma": np.full(32, 7, "float32")}, folder / "model.safetensors", {"format": "pt"})
    return load_model(type(model), folder).bert.embeddings.layer_norm.weight.numpy()


def test_berts_old_layer_norm_names_load_and_the_folder_is_left_alone(isolated, tmp_path):
    assert (isolated(load_bert_with_old_names, tmp_path / "model") == 7).all()
    assert {path.name for path in (tmp_path / "model").iterdir()} == {"config.json", "model.safetensors"}


def train_a_tiny_language_model(family, folder, *flags):
    from tests.support import models

    getattr(models, family)(num_hidden_layers=4).save_pretrained(str(folder))
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate([*"abc", "<|endoftext|>"])}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "text.txt").write_text("abc" * 400)
    options = ["--model_name_or_path", folder, "--train_file", folder / "text.txt", "--output_dir", folder / "out"]
    options += ["--do_train", "--do_eval", "--max_steps", 2, "--max_seq_length", 128]
    run_example("finetune_causal_lm", *options, *TRACED, *flags)
    return results(folder / "out")


@pytest.mark.parametrize("family", ["gpt", "llama"])
def test_lora_and_recompute_each_lower_the_peak(isolated, tmp_path, family):
    full, lora, recompute = (
        isolated(train_a_tiny_language_model, family, tmp_path / str(index), *flags)
        for index, flags in enumerate([[], ["--lora"], ["--recompute"]])
    )
    assert lora["train_mem_tensor_peak"] < 0.95 * full["train_mem_tensor_peak"]
    assert recompute["train_mem_tensor_peak"] < 0.8 * full["train_mem_tensor_peak"]
    assert recompute["train_loss"] == pytest.approx(full["train_loss"])


def tune_a_tiny_chat_model(folder, *flags):
    from tests.support import models

    models.llama().save_pretrained(str(folder))
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "Ċ", *"abcdefghijklmnopqrstuvwxyz"]  # "Ċ" is a newline
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    options = ["--model_name_or_path", folder, "--train_file", "chat.jsonl", "--output_dir", folder / "out"]
    run_example("finetune_sft", SFT_ARGUMENTS, *options, "--max_seq_length", 96, *flags)
    return results(folder / "out")


@stack.needs_paddlenlp_3
def test_sft_learns_the_answers_packed_or_not_and_compare_tells_which(isolated, tmp_path, capsys):
    questions = [{"src": "why" * (1 + n % 5), "tgt": "yes"} for n in range(40)]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, [*questions, {"src": "x" * 99, "tgt": "no"}])))
    for packed in ("true", "false"):
        metrics = isolated(tune_a_tiny_chat_model, tmp_path / packed, "--zero_padding", packed, "--learning_rate", 0.03)
        assert metrics["eval_loss"] < 1 and metrics["train_mem_tensor_peak"] > 0  # It starts at ln(128), or 4.9.
    assert "40 of 41 samples" in capsys.readouterr().out
    assert main(["compare", str(tmp_path / "true/out"), str(tmp_path / "false/out"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["settings"]["zero_padding"] == {"a": True, "b": None}


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("job.json", '{"output_dir": ', r"cannot use the arguments in job\.json"),
        ("chat.jsonl", '{"src": "a", "tgt": "b"}\n\n{"src": "a"}', r"chat\.jsonl, line 3: expected"),
    ],
)
def test_sft_names_the_file_that_it_cannot_use(isolated, tmp_path, name, content, message):
    (tmp_path / "job.json").write_text(SFT_ARGUMENTS.read_text())
    (tmp_path / name).write_text(content)
    with pytest.raises(ChildError, match=f"SystemExit: error: {message}"):
        isolated(run_example, "finetune_sft", "job.json", "--train_file", "chat.jsonl")


@stack.needs_paddlenlp_3
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_smollm2_learns_to_answer_from_the_shipped_arguments(start_child, tmp_path):
    options = ["--output_dir", tmp_path, "--max_steps", 3, "--per_device_train_batch_size", 1, "--held_out", 0.008]
    start_child(run_example, "finetune_sft", SFT_ARGUMENTS, *options).result(timeout=580)
    metrics, summary = results(tmp_path), summarize(tmp_path)
    assert metrics["eval_loss"] < metrics["train_loss"] < 9  # Random weights give ln(49152), or 10.8.
    assert summary.settings.model.parameters == 134_515_008 and summary.settings.arguments["zero_padding"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_minilm_learns_the_docstrings(start_child, tmp_path):
    options = ["--output_dir", tmp_path, "--do_train", "--do_eval", *TRACED]
    start_child(run_example, "finetune_classifier", *options).result(timeout=880)
    assert results(tmp_path)["eval_accuracy"] > 0.85


@pytest.mark.slow
def test_distilgpt2_starts_from_its_pretrained_weights(tmp_path):
    """In a Python of its own, as a user starts it."""
    options = ["--do_train", "--lora", "--max_steps", 1, "--per_device_train_batch_size", 1, *TRACED]
    finished = run_python(EXAMPLES / "finetune_causal_lm.py", "--output_dir", tmp_path, *options)
    assert finished.returncode == 0, finished.stderr
    assert results(tmp_path)["train_loss"] < 6  # Random weights give ln(50257), or 10.8.
