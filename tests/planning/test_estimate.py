import json
import socket
from pathlib import Path

import pytest

from paddle_trainer import cli
from paddle_trainer.estimation.config import read_config
from tests.planning.common import counted_peak, llama_trainer, needs_recompute
from tests.support import models, stack

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 2000,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "torch_dtype": "bfloat16",
    "fuse_rms_norm": False,
    "tie_word_embeddings": False,
}
SHAPE = ("--batch-size", "4", "--seq-len", "96")


def write(folder, **changes):
    values = {key: value for key, value in (LLAMA | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(values))
    return str(folder)


def estimate(*words):
    def no_network(*_):
        raise AssertionError("estimate used the network")

    socket.socket.connect = socket.getaddrinfo = no_network
    return cli.main(["estimate", *SHAPE, *words])


def train_whole(batch, length, *, lora, recompute):
    from paddle_trainer.planning.recompute import recompute_set

    model = models.llama(lora=lora, vocab_size=2000, num_hidden_layers=8, tie_word_embeddings=False)
    with recompute_set(model, recompute):
        llama_trainer(models.causal_rows(4 * batch, length), model, batch=batch).train()
    return counted_peak()


@pytest.mark.parametrize(
    ("batch", "length", "options"),
    [
        (4, 96, ""),
        (1, 8, ""),  # a shallow copy peaks in the embedding's backward, and the whole model does not
        pytest.param(4, 96, "--recompute --lora 4 --lora-targets q_proj,v_proj", marks=needs_recompute),
    ],
)
def test_against_training_the_whole_model(isolated, tmp_path, capsys, batch, length, options):
    shape = ("--batch-size", str(batch), "--seq-len", str(length))
    assert isolated(estimate, write(tmp_path), *shape, "--json", *options.split()) == 0
    printed = capsys.readouterr()
    answer = json.loads(printed.out)
    assert "Probing a copy with 3 layers" in printed.err
    assert sum(answer["breakdown"].values()) == answer["peak_bytes"]
    real = isolated(train_whole, batch, length, lora=bool(options), recompute=bool(options))
    assert answer["peak_bytes"] == pytest.approx(real, rel=0.01)


T5 = {"vocab_size": 128, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 5, "num_heads": 2}


def train_whole_t5():
    library = stack.upstream("transformers")
    model = library.T5ForConditionalGeneration(library.T5Config(bos_token_id=0, use_cache=False, **T5))
    llama_trainer(models.causal_rows(32, 96), model, batch=4, recompute=True).train()
    return counted_peak()


@stack.needs_paddlenlp_3
def test_an_encoder_and_a_decoder(isolated, tmp_path, capsys):
    config = T5 | {"architectures": ["T5ForConditionalGeneration"], "decoder_start_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert isolated(estimate, str(tmp_path), "--recompute", "--json") == 0
    forecast = json.loads(capsys.readouterr().out)["peak_bytes"]
    assert forecast == pytest.approx(isolated(train_whole_t5), rel=0.01)


def test_the_text_says_what_was_measured_and_what_fits(isolated, tmp_path, capsys):
    assert isolated(estimate, write(tmp_path), "--precision", "bfloat16", "--budget", "1MiB") == 1
    lines = capsys.readouterr().out.splitlines()
    parameters = 2 * 2000 * 32 + 8 * (4 * 32 * 32 + 3 * 32 * 64 + 2 * 32) + 32
    assert lines[0] == f"LlamaForCausalLM: {parameters:,} parameters in 8 layers"
    assert ["optimizer", f"{12 * parameters / 2**20:.1f}", "MiB", "calculated"] in map(str.split, lines)
    assert any(line.startswith("Measured on cpu in float32") for line in lines)
    assert lines[-1] == "It does not fit in 1.0 MiB. Not even one row does."


@pytest.mark.parametrize(
    ("changes", "words", "cause"),
    [
        ({"hidden_size": 1 << 20, "num_attention_heads": 1 << 13}, (), "Its probes, with 3 of 8 layers, need about"),
        ({"architectures": ["LamaForCausalLM"]}, (), "has no model 'LamaForCausalLM'"),
        ({"architectures": ["LlamaModel"]}, (), "--architecture"),
        ({"num_attention_heads": 5}, (), "LlamaForCausalLM cannot train with it"),
        ({}, ("--lora", "4", "--lora-targets", "query"), "There are: down_proj"),
        ({}, ("--seq-len", "513"), "it allows 512 positions"),
    ],
)
def test_a_model_that_cannot_be_probed(isolated, tmp_path, capsys, changes, words, cause):
    assert isolated(estimate, write(tmp_path, **changes), *words) == 2
    assert cause in capsys.readouterr().err


@stack.needs_paddlenlp
def test_recompute_that_the_model_ignores_is_refused(isolated, tmp_path, capsys):
    folder = write(tmp_path, architectures=["GPT2LMHeadModel"], model_type="gpt2", recompute_granularity="none")
    assert isolated(estimate, folder, "--recompute") == 2
    assert "recompute changes nothing" in capsys.readouterr().err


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
        ({"num_decoder_layers": 2}, "differ in depth"),
        ({"architectures": None}, "--architecture"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
    ],
)
def test_a_file_that_cannot_be_used(tmp_path, capsys, content, cause):
    if isinstance(content, dict):
        write(tmp_path, **content)
    elif content is not None:
        (tmp_path / "config.json").write_text(content)
    assert cli.main(["estimate", str(tmp_path), *SHAPE]) == 2
    assert cause in capsys.readouterr().err


def test_a_models_name_is_not_looked_up(isolated, capsys):
    assert isolated(estimate, "meta-llama/Llama-2-7b") == 2
    assert "No such file or directory" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings_that_editors_save_in(tmp_path, encoding):
    file = tmp_path / "saved.json"
    file.write_text(json.dumps(LLAMA | {"note": "café"}, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert read_config(file).values.items() >= read_config(Path(write(tmp_path))).values.items()
