"""Fine-tune a chat model with upstream's SFTTrainer, from a JSON file of arguments. It needs PaddleNLP 3.

    python examples/finetune_sft.py examples/finetune_sft.json
    python examples/finetune_sft.py examples/finetune_sft.json --zero_padding false --output_dir output/unpacked
    paddle-trainer compare output/unpacked output/sft

Flags after the file override it. The file teaches SmolLM2-135M-Instruct to say which package of the standard library a
docstring is from. For your own data, set `train_file`, and `max_steps` to -1 to go through all of it.
"""

# PdArgumentParser takes `Optional[X]`, but not `X | None`.
# ruff: noqa: UP045

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Optional

from paddle_trainer import TracingArguments, TracingMixin

# isort: split

from paddlenlp.data import DataCollatorForSeq2Seq
from paddlenlp.datasets import MapDataset, ZeroPaddingMapDataset
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.transformers import GPTTokenizer, LlamaForCausalLM
from paddlenlp.trl import SFTConfig, SFTTrainer

from common.docstrings import read_docstrings
from common.errors import InputError, exit_on_input_error
from common.pretrained import find_model, load_model, model_type, require_files
from common.runs import split_rows, train_and_evaluate, use_device
from common.text_files import read_text

START, END = "<|im_start|>", "<|im_end|>"  # of a turn, in ChatML
IGNORED = -100

Row = dict[str, list[int]]


# These two classes are all that differs from a PaddleNLP script.
class Trainer(TracingMixin, SFTTrainer):  # type: ignore[misc]
    pass


@dataclass
class Arguments(TracingArguments, SFTConfig):  # type: ignore[misc]
    pass


@dataclass
class ScriptArguments:
    model_name_or_path: str = field(
        metadata={"help": "A Llama that chats in ChatML, with vocab.json and merges.txt: a hub name, or a folder."}
    )
    train_file: Optional[str] = field(
        default=None, metadata={"help": 'One {"src": question, "tgt": answer} a line. Defaults to docstrings.'}
    )
    held_out: float = field(default=0.02, metadata={"help": "The share of samples kept to evaluate."})
    zero_padding: bool = field(default=False, metadata={"help": "Pack samples into rows of up to max_seq_length."})


class Exchange(NamedTuple):
    question: str
    answer: str


def parse_arguments() -> tuple[ScriptArguments, Arguments]:
    parser = PdArgumentParser((ScriptArguments, Arguments))
    if len(sys.argv) < 2 or not sys.argv[1].endswith(".json"):
        options, args = parser.parse_args_into_dataclasses()
        return options, args
    try:
        options, args = parser.parse_json_file_and_cmd_lines()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot use the arguments in {sys.argv[1]}: {error}") from None
    return options, args


def read_exchanges(train_file: str | None) -> list[Exchange]:
    if train_file is None:
        return [Exchange(f"Which package is this from?\n{each.text}", each.label) for each in read_docstrings()]
    lines = enumerate(read_text(Path(train_file)).split("\n"), 1)
    return [parse_exchange(line, f"{train_file}, line {number}") for number, line in lines if line.strip()]


def parse_exchange(line: str, place: str) -> Exchange:
    try:
        sample = json.loads(line)
    except ValueError:
        sample = None
    match sample:
        case {"src": str(question), "tgt": str(answer)}:
            return Exchange(question, answer)
    raise InputError(f'{place}: expected {{"src": "a question", "tgt": "its answer"}}')


def load_chat_model(name_or_path: str, args: Arguments) -> tuple[Any, Any]:
    folder = find_model(name_or_path)
    model_type(folder, ["llama"])
    files = require_files(folder, "vocab.json", "merges.txt")
    tokenizer = GPTTokenizer(*files, pad_token=END, eos_token=END)
    if not {START, END} <= tokenizer.encoder.keys():
        raise InputError(f"{files[0]} lacks {START} or {END}, so the model does not chat in ChatML")
    return load_model(LlamaForCausalLM, folder, dtype=weights_dtype(args), use_cache=False), tokenizer


def weights_dtype(args: Arguments) -> str:
    if args.fp16_opt_level == "O2" and args.bf16:
        return "bfloat16"
    if args.fp16_opt_level == "O2" and args.fp16:
        return "float16"
    return "float32"


def encode(exchange: Exchange, tokenizer: Any) -> Row:
    """Make a row in which only the answer counts. Paddle's models do not shift labels, so each is the next token."""
    start, end = tokenizer.encoder[START], tokenizer.encoder[END]
    user, gap, role, answer = (
        tokenizer(text)["input_ids"] for text in (f"user\n{exchange.question}", "\n", "assistant\n", exchange.answer)
    )
    prompt = [start, *user, end, *gap, start, *role]
    ids = [*prompt, *answer]
    labels = [IGNORED] * (len(prompt) - 1) + [*answer, end]
    return {"input_ids": ids, "labels": labels, "position_ids": list(range(len(ids)))}


def as_dataset(rows: list[Row], options: ScriptArguments, tokenizer: Any, length: int) -> Any:
    if options.zero_padding:
        return ZeroPaddingMapDataset(rows, tokenizer=tokenizer, max_length=length)
    return MapDataset(rows)


def main() -> None:
    options, args = parse_arguments()
    use_device(args.device)
    set_seed(args.seed)

    exchanges = read_exchanges(options.train_file)
    model, tokenizer = load_chat_model(options.model_name_or_path, args)
    encoded = (encode(exchange, tokenizer) for exchange in exchanges)
    rows = [row for row in encoded if len(row["input_ids"]) <= args.max_seq_length]
    print(f"{len(rows):,} of {len(exchanges):,} samples fit in max_seq_length, and are used.")
    training, held_out = (
        as_dataset(part, options, tokenizer, args.max_seq_length)
        for part in split_rows(rows, options.held_out, args.seed)
    )

    trainer = Trainer(
        model=model,
        args=args,
        data_args=options,
        train_dataset=training,
        eval_dataset=held_out,
        tokenizer=tokenizer,
        data_collator=DataCollatorForSeq2Seq(tokenizer, return_tensors="np", return_attention_mask=True),
    )
    train_and_evaluate(trainer)


if __name__ == "__main__":
    with exit_on_input_error():
        main()
