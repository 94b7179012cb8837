"""What the tests and the benchmark of `estimate` share: shapes, and one case both estimated and really trained."""

import contextlib
import importlib
import io
import json
import socket
import tempfile
from functools import partial
from pathlib import Path

from paddle_trainer.levers import LEVERS
from tests.support import stack
from tests.support.modes import SMALLEST_SHARDED


def decoder(name, layers, width, heads, shared, inner, words, positions, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared, "max_position_embeddings": positions}
    return {"architectures": [f"{name}ForCausalLM"], "tie_word_embeddings": False} | sizes | more


def encoder(name, layers, width, heads, inner, words, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    return {"architectures": [name], "num_attention_heads": heads, "max_position_embeddings": 512} | sizes | more


def gpt2(layers, width, heads, words=50257, **more):
    sizes = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": 1024, "vocab_size": words}
    return {"architectures": ["GPT2LMHeadModel"]} | sizes | more


def t5(encoding, decoding, width, heads, head, inner, words):
    sizes = {"num_layers": encoding, "num_decoder_layers": decoding, "d_model": width, "num_heads": heads}
    sizes |= {"d_kv": head, "d_ff": inner, "vocab_size": words}
    return {"architectures": ["T5ForConditionalGeneration"], "decoder_start_token_id": 0} | sizes


def chatglm2(layers, width, heads, inner, words, positions):
    sizes = {"num_layers": layers, "hidden_size": width, "num_attention_heads": heads, "kv_channels": width // heads}
    sizes |= {"multi_query_group_num": 2, "ffn_hidden_size": inner, "padded_vocab_size": words, "seq_length": positions}
    return {"architectures": ["ChatGLMModel"], "add_qkv_bias": True} | sizes


# Well-known shapes, with the parameter counts that their makers publish.
PUBLISHED = {
    "BERT-base": (encoder("BertForSequenceClassification", 12, 768, 12, 3072, 30522, type_vocab_size=2), 109_483_778),
    "gpt2": (gpt2(12, 768, 12), 124_439_808),
    "SmolLM2-135M": (decoder("Llama", 30, 576, 9, 3, 1536, 49152, 8192, tie_word_embeddings=True), 134_515_008),
    "T5-base": (t5(12, 12, 768, 12, 64, 3072, 32128), 222_903_552),
    "gpt2-medium": (gpt2(24, 1024, 16), 354_823_168),
    "Qwen2-0.5B": (decoder("Qwen2", 24, 896, 14, 2, 4864, 151936, 131072, tie_word_embeddings=True), 494_032_768),
    "ChatGLM2-6B": (chatglm2(28, 4096, 32, 13696, 65024, 32768), 6_243_584_000),
    "Llama-2-7B": (decoder("Llama", 32, 4096, 32, 32, 11008, 32000, 4096), 6_738_415_616),
    "Qwen2-7B": (decoder("Qwen2", 28, 3584, 28, 4, 18944, 152064, 131072), 7_615_616_512),
    "Llama-3-8B": (decoder("Llama", 32, 4096, 32, 8, 14336, 128256, 8192), 8_030_261_248),
    "Mixtral-8x7B": (
        decoder("Mixtral", 32, 4096, 32, 8, 14336, 32000, 32768, num_local_experts=8, num_experts_per_tok=2),
        46_702_792_704,
    ),
    "Llama-2-70B": (decoder("Llama", 80, 8192, 64, 8, 28672, 32000, 4096), 68_976_648_192),
    "Qwen2-72B": (decoder("Qwen2", 80, 8192, 64, 8, 29568, 152064, 131072), 72_706_203_648),
}
# Small enough to train here. No size is one that the estimate's own small models have.
SMALL = {
    "Llama": decoder("Llama", 6, 192, 6, 2, 512, 4000, 256, fuse_rms_norm=False),
    "Llama, fused": decoder("Llama", 6, 192, 6, 2, 512, 4000, 256, fuse_attention_qkv=True, fuse_attention_ffn=True),
    "Qwen2, tied": decoder("Qwen2", 6, 192, 12, 4, 448, 4000, 2048, tie_word_embeddings=True),
    "Mistral": decoder("Mistral", 5, 160, 4, 2, 576, 3000, 256),
    "GPT-2": gpt2(6, 160, 4, 3000),
    "BERT": encoder("BertForSequenceClassification", 6, 192, 6, 640, 4000, num_labels=5),
    "ERNIE": encoder("ErnieForTokenClassification", 6, 160, 4, 640, 4000, num_labels=9),
    "T5": t5(6, 4, 128, 6, 24, 384, 3000),
    "ChatGLM2": chatglm2(6, 192, 6, 416, 4000, 256),
}
MIXTRAL = decoder("Mixtral", 5, 128, 8, 2, 192, 2000, 256, num_local_experts=4, num_experts_per_tok=2)
BATCH = {"per_device_train_batch_size": 4, "max_length": 96}
LORA_TARGETS = "q_proj,v_proj"


def run(*words):
    """The exit status. Call it in a child."""
    from paddle_trainer import cli

    def no_network(*_):
        raise AssertionError("estimate used the network")

    socket.socket.connect = socket.getaddrinfo = no_network
    return cli.main(["estimate", *map(str, words)])


def answer(config, *words, arguments=None):
    """The JSON, and in it the exit status. With `arguments`, the command is given a file of them."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(config))
        if arguments is not None:
            file = Path(folder, "arguments.json")
            file.write_text(json.dumps({"model_name_or_path": folder} | arguments))
        status = run(file, "--json", *words)
    return json.loads(printed.getvalue() or "{}") | {"status": status}


def for_the_test_device(config, arguments, cards=1):
    """It has no strided views, and its ranks shard smaller weights than a card's do."""
    import paddle

    from paddle_trainer.planning.estimate import ranks

    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    ranks.SMALLEST_SHARDED = SMALLEST_SHARDED
    targets = ("--lora-targets", LORA_TARGETS) if arguments.get("lora") else ()
    return answer(config, "--cards", cards, *targets, arguments=BATCH | arguments)


def real_peak(config, arguments, prepare=lambda model: None):
    """Paddle's counter over the steady steps of the whole model. Call it in each rank."""
    import paddle

    from tests.support import models
    from tests.support.training import callback

    arguments = BATCH | arguments
    length, rank = arguments.pop("max_length"), arguments.pop("lora", None) and arguments.pop("lora_rank")
    if "tensor_parallel_output" in arguments:  # upstream's scripts hand it on to the model
        config = config | {"tensor_parallel_output": arguments.pop("tensor_parallel_output")}
    has_levers = arguments.keys() & {lever.setting for lever in LEVERS}
    settings = (stack.arguments if has_levers else stack.stock_arguments)("output", max_steps=2, **arguments)
    model, peaks = _whole_model(config, settings, rank), []
    prepare(model)
    counter = f"{'host' if paddle.get_device() == 'cpu' else 'device'}_memory_stat"

    def note(*_, **__):
        peaks.append(getattr(paddle.base.libpaddle, f"{counter}_peak_value")("Allocated", 0))
        if not stack.OLD_PADDLE:
            getattr(paddle.base.libpaddle, f"{counter}_reset_peak_value")("Allocated", 0)

    (stack.Trainer if has_levers else stack.StockTrainer)(
        model=model,
        args=settings,
        train_dataset=_rows(config["architectures"][0], length),
        data_collator=models.collate,
        callbacks=[callback(on_step_end=note)],
    ).train()
    return peaks[-1]


def _whole_model(config, settings, lora_rank):
    import paddle

    sharding = importlib.import_module("paddle.distributed.sharding")
    sharding.group_sharded_parallel = partial(sharding.group_sharded_parallel, segment_size=SMALLEST_SHARDED)
    is_o2 = settings.fp16_opt_level == "O2" and (settings.bf16 or settings.fp16)
    dtype = ("bfloat16" if settings.bf16 else "float16") if is_o2 else "float32"
    paddle.set_default_dtype(dtype)
    name = config["architectures"][0]
    name = {"GPT2LMHeadModel": "GPTForCausalLM", "ChatGLMModel": "ChatGLMv2ForCausalLM"}.get(name, name)
    values = config | {"dtype": dtype, "use_cache": False, "bos_token_id": 0, "pad_token_id": 0}
    values |= {"n_inner": 4 * config["n_embd"]} if "n_embd" in config else {}
    if getattr(settings, "tensor_parallel_degree", 1) > 1:
        values |= {key: getattr(settings, key) for key in ("tensor_parallel_degree", "tensor_parallel_rank")}
    is_pipeline = getattr(settings, "pipeline_parallel_degree", 1) > 1
    model_class = getattr(stack.upstream("transformers"), name + "Pipe" * is_pipeline)
    built = model_class.config_class.from_dict(values | {"recompute": getattr(settings, "recompute", False)})
    for key in filter(lambda key: key.startswith("recompute_"), values):  # ERNIE's constructor drops them
        setattr(built, key, values[key])
    model = model_class(built)
    if lora_rank:
        peft = stack.upstream("peft")
        targets = [f".*{target}.*" for target in LORA_TARGETS.split(",")]
        model = peft.LoRAModel(model, peft.LoRAConfig(target_modules=targets, r=lora_rank, dtype=dtype))
        model.mark_only_lora_as_trainable()
    return model


def _rows(architecture, length):
    import numpy as np

    from tests.support import models

    tokens = np.random.default_rng(1).integers(3, 1000, (256, length))
    labels = tokens % 2 if architecture.endswith("Classification") else np.roll(tokens, -1, axis=1)
    labels = labels[:, 0] if architecture.endswith("SequenceClassification") else labels
    return models.Rows({"input_ids": row, "labels": label} for row, label in zip(tokens, labels, strict=True))
