"""Train MiniLM to embed text with in-batch negatives, on a batch that does not fit in memory whole.

    python examples/train_embeddings.py --output_dir output/whole --limit_mib 1000      # runs out of memory
    python examples/train_embeddings.py --output_dir output/split --limit_mib 1000 --micro_batch_size 8

It learns to match the first half of a docstring of the standard library with its second half. Every other docstring in
the batch is a negative, so gradient accumulation would train something else. Micro-batches split only the encoder: with
`--dropout 0`, the losses are those of a run with no limit and no micro-batches.
"""

# PdArgumentParser takes `Optional[X]`, but not `X | None`.
# ruff: noqa: UP045

import resource
from dataclasses import dataclass, field
from typing import Any, Optional

from paddle_trainer import Trainer, TrainingArguments

# isort: split

import paddle
import psutil
from paddle.nn import functional
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.transformers import BertModel, BertTokenizer

from common.docstrings import read_docstrings
from common.errors import exit_on_input_error
from common.pretrained import find_model, load_model, model_type, require_files
from common.runs import train_and_evaluate, use_device

TEMPERATURE = 0.05
DEFAULTS = {
    "do_train": True,
    "max_steps": 10,
    "per_device_train_batch_size": 128,
    "learning_rate": 5e-5,
    "logging_steps": 1,
    "remove_unused_columns": False,
    "disable_tqdm": True,
}


@dataclass
class ScriptArguments:
    model_name_or_path: str = field(
        default="sentence-transformers/all-MiniLM-L6-v2",
        metadata={"help": "A BERT model: its name on the Hugging Face hub, or its folder."},
    )
    max_seq_length: int = field(default=32, metadata={"help": "Each half is cut, or padded, to this many tokens."})
    dropout: float = field(default=0.1, metadata={"help": "0 makes runs with different micro-batches comparable."})
    limit_mib: Optional[int] = field(
        default=None, metadata={"help": "On a CPU under Linux: what training may take, beyond the loaded model."}
    )


class InBatchNegatives(Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False) -> Any:
        scores = embed(model, inputs["first"]) @ embed(model, inputs["second"]).T / TEMPERATURE
        loss = functional.cross_entropy(scores, paddle.arange(len(scores)))
        return (loss, scores) if return_outputs else loss


def embed(model: Any, input_ids: Any) -> Any:
    """Return the mean of the tokens that are not padding, at unit length."""
    counted = (input_ids != 0).astype("float32").unsqueeze(-1)
    return functional.normalize((model(input_ids)[0] * counted).sum(1))


def limit_memory(mebibytes: int) -> None:
    paddle.ones([64, 64]) @ paddle.ones([64, 64])  # The maths libraries abort if they are loaded under a limit.
    allowed = psutil.Process().memory_info().data + (mebibytes << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def main() -> None:
    parser = PdArgumentParser((ScriptArguments, TrainingArguments))
    parser.set_defaults(**DEFAULTS)
    options, args = parser.parse_args_into_dataclasses()
    use_device(args.device)
    set_seed(args.seed)

    folder = find_model(options.model_name_or_path)
    model_type(folder, ["bert"])
    require_files(folder, "vocab.txt")
    dropout = {"hidden_dropout_prob": options.dropout, "attention_probs_dropout_prob": options.dropout}
    model = load_model(BertModel, folder, use_cache=False, **dropout)
    tokenizer = BertTokenizer.from_pretrained(str(folder))

    def encode(words: list[str]) -> Any:
        tokens = tokenizer(" ".join(words), max_length=options.max_seq_length, truncation=True, padding="max_length")
        return tokens["input_ids"]

    texts = [example.text.split() for example in read_docstrings()]
    pairs = [{"first": encode(words[: len(words) // 2]), "second": encode(words[len(words) // 2 :])} for words in texts]
    trainer = InBatchNegatives(model=model, args=args, train_dataset=MapDataset(pairs))
    if options.limit_mib:
        limit_memory(options.limit_mib)
    train_and_evaluate(trainer)


if __name__ == "__main__":
    with exit_on_input_error():
        main()
