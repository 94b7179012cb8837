"""Write the model and the conversations that formers_job.yaml names. The job asks which package a docstring is from."""

import argparse
import json
import random
import shutil
from pathlib import Path

from common.docstrings import read_docstrings
from common.errors import exit_on_input_error
from common.labelled_files import Example
from common.pretrained import find_model

FOLDER = Path("output/chat")
HELD_OUT = 16
MOST_CHARACTERS = 80  # so that several conversations fit into a packed row


def copy_model(source: Path, target: Path) -> None:
    """Copy it, since the command writes an index beside the weights, and its config needs a change."""
    shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config = json.loads((target / "config.json").read_bytes())
    config["fuse_rms_norm"] = False  # A CPU has no such kernel.
    (target / "config.json").write_text(json.dumps(config, indent=2))


def write_conversations(examples: list[Example], path: Path) -> None:
    with path.open("w") as file:
        for example in examples:
            question = {"role": "user", "content": f"Which package? {example.text[:MOST_CHARACTERS]}"}
            answer = {"role": "assistant", "content": example.label}
            print(json.dumps({"messages": [question, answer]}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    copy_model(find_model(parser.parse_args().model_name_or_path), FOLDER / "model")

    examples = read_docstrings()
    random.Random(0).shuffle(examples)
    write_conversations(examples[:HELD_OUT], FOLDER / "eval.jsonl")
    write_conversations(examples[HELD_OUT:], FOLDER / "train.jsonl")
    print(f"Wrote the model and {len(examples):,} conversations to {FOLDER}")


if __name__ == "__main__":
    with exit_on_input_error():
        main()
