"""Trains a small Llama on random tokens with PaddleNLP's own Trainer. It downloads nothing, and takes seconds.

It does not import paddle_trainer. Under `paddle-trainer run`, it takes our arguments too:

    paddle-trainer run examples/train_llama.py --output_dir output/llama --seq_len 1024 --loss_chunk_size 128
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments, set_seed
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from common.runs import use_device

VOCABULARY, SAMPLES = 32000, 64
DEFAULTS = {
    "max_steps": 2,
    "per_device_train_batch_size": 1,
    "logging_steps": 1,
    "disable_tqdm": True,
    "report_to": "none",
    "save_strategy": "no",
}


@dataclass
class ScriptArguments:
    seq_len: int = field(default=256, metadata={"help": "Tokens in each sample."})
    hidden_size: int = field(default=64, metadata={"help": "The model's width."})
    layers: int = field(default=4, metadata={"help": "The number of transformer blocks."})


def small_llama(options: ScriptArguments) -> Any:
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.hidden_size,
        intermediate_size=4 * options.hidden_size,
        num_hidden_layers=options.layers,
        num_attention_heads=4,
        max_position_embeddings=options.seq_len,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def random_samples(seq_len: int) -> Any:
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, (SAMPLES, seq_len + 1))
    return MapDataset([{"input_ids": sample[:-1], "labels": sample[1:]} for sample in tokens])


def main() -> None:
    parser = PdArgumentParser((ScriptArguments, TrainingArguments))
    parser.set_defaults(**DEFAULTS)
    options, args = parser.parse_args_into_dataclasses()
    use_device(args.device)
    set_seed(args.seed)
    Trainer(small_llama(options), args=args, train_dataset=random_samples(options.seq_len)).train()


if __name__ == "__main__":
    main()
