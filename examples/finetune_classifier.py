"""Fine-tune a pretrained BERT to classify text, and see where its memory and time go.

    python examples/finetune_classifier.py --output_dir output/classifier \
        --do_train --do_eval --do_predict --skip_memory_metrics false

By default it learns which package of the standard library a docstring comes from. For your own data, pass
`--train_file`: CSV, TSV, JSON or JSON Lines, with a `text` and a `label` in each row.
"""

# PdArgumentParser takes `Optional[X]`, but not `X | None`.
# ruff: noqa: UP045

import csv
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

from paddle_trainer import Trainer, TrainingArguments  # The one import that differs from a PaddleNLP script.

# isort: split

from paddlenlp.data import DataCollatorWithPadding
from paddlenlp.datasets import MapDataset
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.transformers import BertForSequenceClassification, BertTokenizer

from common.docstrings import read_docstrings
from common.errors import exit_on_input_error
from common.labelled_files import Example, read_examples
from common.pretrained import find_model, load_model, model_type, require_files
from common.runs import report, split_rows, train_and_evaluate, use_device

DEFAULTS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 32,
    "learning_rate": 2e-4,
    "warmup_ratio": 0.1,
    "logging_steps": 10,
    "eval_steps": 40,  # With --do_eval, upstream would otherwise evaluate at every log.
    "disable_tqdm": True,
}


@dataclass
class ScriptArguments:
    model_name_or_path: str = field(
        default="sentence-transformers/all-MiniLM-L6-v2",
        metadata={"help": "A BERT model: its name on the Hugging Face hub, or its folder."},
    )
    train_file: Optional[str] = field(
        default=None, metadata={"help": "CSV, TSV, JSON or JSON Lines. Defaults to the standard library's docstrings."}
    )
    text_column: str = field(default="text", metadata={"help": "The column of train_file that holds the text."})
    label_column: str = field(default="label", metadata={"help": "The column of train_file that holds the label."})
    encoding: Optional[str] = field(default=None, metadata={"help": "The encoding of train_file, if not UTF-8."})
    held_out: float = field(default=0.15, metadata={"help": "The share of rows kept to evaluate and predict."})
    max_seq_length: int = field(default=32, metadata={"help": "Longer texts are cut to this many tokens."})


def load_examples(options: ScriptArguments) -> list[Example]:
    if options.train_file is None:
        return read_docstrings()
    return read_examples(Path(options.train_file), options.text_column, options.label_column, options.encoding)


def load_classifier(name_or_path: str, labels: list[str]) -> tuple[Any, Any]:
    folder = find_model(name_or_path)
    model_type(folder, ["bert"])
    require_files(folder, "vocab.txt")
    model = load_model(BertForSequenceClassification, folder, num_labels=len(labels), use_cache=False)
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {label: index for index, label in enumerate(labels)}
    return model, BertTokenizer.from_pretrained(str(folder))


def accuracy(prediction: Any) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids.reshape(-1)).mean())}


def save_predictions(path: Path, examples: list[Example], predicted: list[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", "prediction"])
        writer.writerows([*example, label] for example, label in zip(examples, predicted, strict=True))


def main() -> None:
    parser = PdArgumentParser((ScriptArguments, TrainingArguments))
    parser.set_defaults(**DEFAULTS)
    options, args = parser.parse_args_into_dataclasses()
    if not (args.do_train or args.do_eval or args.do_predict):
        parser.error("nothing to do: pass --do_train, --do_eval or --do_predict")
    use_device(args.device)
    set_seed(args.seed)

    examples = load_examples(options)
    labels = sorted({example.label for example in examples})
    training, held_out = split_rows(examples, options.held_out, args.seed)
    model, tokenizer = load_classifier(options.model_name_or_path, labels)

    def encode(example: Example) -> dict[str, Any]:
        tokens = tokenizer(example.text, max_length=options.max_seq_length, truncation=True)
        return {**tokens, "labels": model.config.label2id[example.label]}

    trainer = Trainer(
        model=model,
        args=args,
        data_collator=DataCollatorWithPadding(tokenizer, return_tensors="np"),
        train_dataset=MapDataset(list(map(encode, training))),
        eval_dataset=MapDataset(list(map(encode, held_out))),
        tokenizer=tokenizer,
        compute_metrics=accuracy,
    )
    train_and_evaluate(trainer)
    if args.do_predict:
        output = trainer.predict(trainer.eval_dataset)
        report(trainer, "test", output.metrics)
        if args.should_save:
            predicted = [labels[index] for index in output.predictions.argmax(-1)]
            save_predictions(Path(args.output_dir, "predictions.csv"), held_out, predicted)


if __name__ == "__main__":
    with exit_on_input_error():
        main()
