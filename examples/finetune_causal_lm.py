"""Fine-tune a pretrained language model, and see what LoRA and recompute each save.

    run="python examples/finetune_causal_lm.py --do_train --skip_memory_metrics false"
    $run --output_dir output/full
    $run --output_dir output/lora --lora
    $run --output_dir output/recompute --recompute
    paddle-trainer compare output/full output/lora

It takes a GPT-2 or a Llama, such as HuggingFaceTB/SmolLM2-135M-Instruct. By default it trains for a few steps on the
standard library's docstrings. For your own text, pass `--train_file`, and `--max_steps -1` to go through all of it.
"""

# PdArgumentParser takes `Optional[X]`, but not `X | None`.
# ruff: noqa: UP045

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

from paddle_trainer import Trainer, TrainingArguments  # The one import that differs from a PaddleNLP script.

# isort: split

import numpy as np
from paddlenlp.datasets import MapDataset
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.transformers import GPTForCausalLM, GPTTokenizer, LlamaForCausalLM

from common.docstrings import read_docstrings
from common.errors import InputError, exit_on_input_error
from common.pretrained import find_model, load_model, model_type, require_files
from common.runs import split_rows, train_and_evaluate, use_device
from common.text_files import read_text

DEFAULTS = {
    "max_steps": 5,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "logging_steps": 1,
    "eval_steps": 500,  # With --do_eval, upstream would otherwise evaluate at every log.
    "disable_tqdm": True,
}

# By `model_type`. With its own defaults, PaddleNLP's GPT cannot recompute, and ignores the label 0, which is "!".
GPT = (GPTForCausalLM, {"recompute_granularity": "full_attn", "recompute_use_reentrant": True, "ignore_index": -100})
MODELS: dict[str, tuple[Any, dict[str, Any]]] = {"gpt2": GPT, "gpt": GPT, "llama": (LlamaForCausalLM, {})}


@dataclass
class ScriptArguments:
    model_name_or_path: str = field(
        default="distilbert/distilgpt2",
        metadata={"help": "A GPT-2 or Llama with vocab.json and merges.txt: a Hugging Face name, or a folder."},
    )
    train_file: Optional[str] = field(
        default=None, metadata={"help": "Plain text. Defaults to the standard library's docstrings."}
    )
    encoding: Optional[str] = field(default=None, metadata={"help": "The encoding of train_file, if not UTF-8."})
    held_out: float = field(default=0.02, metadata={"help": "The share of rows kept to evaluate."})
    max_seq_length: int = field(default=256, metadata={"help": "The text is cut into rows of this many tokens."})
    lora: bool = field(default=False, metadata={"help": "Freeze the model, and train low-rank adapters."})
    lora_rank: int = field(default=8, metadata={"help": "The rank of the adapters."})
    plan: bool = field(default=False, metadata={"help": "Print which batch sizes and lengths would fit."})


def load_text(options: ScriptArguments) -> str:
    if options.train_file is None:
        return "\n\n".join(example.text for example in read_docstrings())
    return read_text(Path(options.train_file), options.encoding)


def load_language_model(name_or_path: str) -> tuple[Any, Any]:
    folder = find_model(name_or_path)
    model_class, config = MODELS[model_type(folder, list(MODELS))]
    tokenizer = GPTTokenizer(*require_files(folder, "vocab.json", "merges.txt"))
    return load_model(model_class, folder, dtype="float32", use_cache=False, **config), tokenizer


def with_lora(model: Any, rank: int) -> Any:
    config = LoRAConfig(target_modules=[".*q_proj", ".*v_proj", ".*qkv_proj"], r=rank, lora_alpha=2 * rank)
    adapted = LoRAModel(model, config)
    adapted.mark_only_lora_as_trainable()
    return adapted


def cut_into_rows(tokens: list[int], length: int) -> list[dict[str, Any]]:
    """Cut the tokens into rows. Paddle's models do not shift the labels, so each label is the next token."""
    if not 0 < 2 * length < len(tokens):
        raise InputError(f"the text's {len(tokens)} tokens do not make two rows of --max_seq_length {length}")
    ids = np.array(tokens, dtype="int64")
    return [
        {"input_ids": ids[start : start + length], "labels": ids[start + 1 : start + length + 1]}
        for start in range(0, len(ids) - length, length)
    ]


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def main() -> None:
    parser = PdArgumentParser((ScriptArguments, TrainingArguments))
    parser.set_defaults(**DEFAULTS)
    options, args = parser.parse_args_into_dataclasses()
    if not (args.do_train or args.do_eval or options.plan):
        parser.error("nothing to do: pass --do_train, --do_eval or --plan")
    use_device(args.device)
    set_seed(args.seed)

    text = load_text(options)
    model, tokenizer = load_language_model(options.model_name_or_path)
    rows = cut_into_rows(tokenizer(text)["input_ids"], options.max_seq_length)
    training, held_out = split_rows(rows, options.held_out, args.seed)

    if options.lora:
        model = with_lora(model, options.lora_rank)
    trainer = Trainer(
        model=model,
        args=args,
        data_collator=collate,
        train_dataset=MapDataset(training),
        eval_dataset=MapDataset(held_out),
        tokenizer=tokenizer,
    )
    if options.plan:
        print(trainer.plan_memory())
    train_and_evaluate(trainer)


if __name__ == "__main__":
    with exit_on_input_error():
        main()
