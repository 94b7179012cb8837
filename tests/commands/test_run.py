import json
import pickle
import sys

import pytest

from tests.support import stack
from tests.support.programs import run_python

RUN = ("-m", "paddle_trainer", "run")

LIKE_PYTHON = {
    "surroundings": """
import atexit, pickle, sys, neighbour
class Mine: pass
print(__name__, __file__, __spec__, __package__, sys.argv, sys.path[0], "paddle" in sys.modules)
atexit.register(lambda: print(pickle.loads(pickle.dumps(Mine())).__class__))
""",
    "exit status": "raise SystemExit(7)",
    "exit message": "raise SystemExit('no data')",
    "exception": "def load():\n    open('absent.txt')\nload()",
    "syntax error": "def load(:",
    "terminated": "import os, signal, time\nos.kill(os.getpid(), signal.SIGTERM)\ntime.sleep(60)",
    "interrupted": "raise KeyboardInterrupt",
    "saved on Windows": "\ufeffprint(ascii('é'))\r\n",
}


@pytest.mark.parametrize("case", LIKE_PYTHON)
def test_a_script_behaves_as_under_plain_python(tmp_path, case):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").touch()
    (tmp_path / "code" / "job.py").write_bytes(LIKE_PYTHON[case].encode())
    command = ("code/job.py", "--help", "--", "-x", "two words", "--version")
    plain, ours = (run_python(*prefix, *command, cwd=tmp_path) for prefix in ((), RUN))
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)


def test_a_missing_script_gets_one_line(tmp_path):
    finished = run_python(*RUN, "absent.py", cwd=tmp_path)
    assert finished.returncode == 2
    assert finished.stderr == "paddle-trainer run: cannot open 'absent.py': No such file or directory\n"


SCRIPT = f"""
import json, pathlib
from dataclasses import dataclass
from {stack.UPSTREAM}.trainer import PdArgumentParser, Trainer, TrainingArguments
from tests.support import models

@dataclass
class MyArguments(TrainingArguments):
    scale: float = 1.0

class MyTrainer(Trainer):
    def __init__(self, scale, settings):
        Trainer.__init__(self, models.Mlp(), None, settings, models.collate, models.mlp_rows())
        self.scale = scale

    def compute_loss(self, model, inputs, *args, **kwargs):
        return self.scale * super().compute_loss(model, inputs, *args, **kwargs)

[args] = PdArgumentParser(MyArguments).parse_args_into_dataclasses()
trainer = MyTrainer(args.scale, args)
metrics = trainer.train().metrics
trainer.save_model()
assert isinstance(trainer, MyTrainer) and isinstance(args, MyArguments)
pathlib.Path("metrics.json").write_text(json.dumps(metrics))
"""
FLAGS = ["--output_dir", "out", "--max_steps", "2", "--device", "cpu", "--report_to", "none", "--scale", "0"]
FLAGS += ["--amp_master_grad", "false"]


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_an_unchanged_script_with_its_own_subclasses_is_traced(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    finished = run_python(*RUN, "job.py", *FLAGS, "--trace_dir", "elsewhere", cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    metrics = metrics_in(tmp_path)
    assert metrics["train_loss"] == 0
    assert metrics["train_mem_tensor_peak"] > 0 and metrics["init_mem_cpu_peak"] > 0
    assert len(list((tmp_path / "elsewhere").rglob("*.jsonl"))) == 1
    assert b"paddle_trainer" not in (tmp_path / "out" / "training_args.bin").read_bytes()


def run_command(*words):
    from paddle_trainer.cli import main

    return main(["run", *words])


@pytest.mark.parametrize(("flags", "is_traced"), [(["--skip_memory_metrics"], 0), (["--no_skip_memory_metrics"], 1)])
def test_the_scripts_flags_decide(isolated, tmp_path, flags, is_traced):
    (tmp_path / "job.py").write_text(SCRIPT)
    assert isolated(run_command, "job.py", *FLAGS, *flags) == 0
    assert ("train_mem_tensor_peak" in metrics_in(tmp_path)) == is_traced
    assert (tmp_path / "out" / "trace").exists() == is_traced


def retrofit():
    from paddle_trainer.retrofit import trace_upstream_trainers

    trace_upstream_trainers()


def train_with(trainer_name, make_arguments):
    from tests.support import models

    retrofit()
    args = make_arguments("out")
    trainer = getattr(stack, trainer_name)(
        models.Mlp(), args=args, train_dataset=models.mlp_rows(), data_collator=models.collate
    )
    return trainer.train().metrics, pickle.dumps(args)


@pytest.mark.parametrize(
    ("trainer_name", "make_arguments"), [("StockTrainer", stack.stock_arguments), ("Trainer", stack.arguments)]
)
def test_arguments_built_in_code_are_traced_once(isolated, tmp_path, trainer_name, make_arguments):
    metrics, pickled = isolated(train_with, trainer_name, make_arguments)
    assert metrics["train_mem_tensor_peak"] > 0
    assert len(list((tmp_path / "out" / "trace").rglob("*.jsonl"))) == 1
    assert isolated(load_without_run, pickled) == ("TrainingArguments", 4)


def load_without_run(pickled):
    args = pickle.loads(pickled)
    return type(args).__name__, args.max_steps


def build_arguments_with_their_own_init():
    retrofit()

    class Preset(stack.StockTrainingArguments):
        def __init__(self, steps):
            super().__init__(**stack.settings("out", max_steps=steps))

    args = Preset(7)
    return (
        args.max_steps,
        args.skip_memory_metrics,
        stack.stock_arguments("out", skip_memory_metrics=True).skip_memory_metrics,
    )


def test_the_scripts_own_init_runs_and_its_own_choice_stands(isolated):
    steps, skips, switched_off = isolated(build_arguments_with_their_own_init)
    assert (steps, skips, switched_off) == (7, False, True)


def parse_with_a_clashing_name():
    import dataclasses

    retrofit()
    theirs = dataclasses.make_dataclass("DataArguments", [("trace_dir", str, "theirs")])
    sys.argv = ["job.py", "--output_dir", "out", "--trace_dir", "given", "--trace_layer_step", "3"]
    sys.argv += ["--amp_master_grad", "false"]
    data, args = stack.PdArgumentParser((theirs, stack.StockTrainingArguments)).parse_args_into_dataclasses()
    return data.trace_dir, args.trace_dir, args.trace_layer_step


def test_a_flag_that_the_script_already_has_stays_the_scripts(isolated):
    assert isolated(parse_with_a_clashing_name) == ("given", None, 3)


def train_seq2seq():
    from tests.support import models

    retrofit()
    upstream = stack.upstream("trainer")
    args = upstream.Seq2SeqTrainingArguments(**stack.settings("out"))
    trainer = upstream.Seq2SeqTrainer(models.Mlp(), args=args, data_collator=models.collate)
    return trainer.evaluate(models.mlp_rows())


@stack.needs_paddlenlp
def test_upstreams_own_subclasses_are_traced(isolated):
    assert isolated(train_seq2seq)["eval_mem_tensor_peak"] > 0


def train_sft(folder):
    from datasets import Dataset

    from tests.support import models

    retrofit()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb")
    names = ["input_ids", "attention_mask"]
    tokenizer = stack.upstream("transformers").BertTokenizer(str(folder / "vocab.txt"), model_input_names=names)
    trl = stack.upstream("trl")
    args = trl.SFTConfig(**stack.settings("out", max_seq_length=8, dataset_text_field="text"))
    rows = Dataset.from_dict({"text": ["a b a b"] * 16})
    return trl.SFTTrainer(models.llama(), args=args, tokenizer=tokenizer, train_dataset=rows).train().metrics


@stack.needs_paddlenlp_3
def test_sft_trainer_is_traced(isolated, tmp_path):
    assert isolated(train_sft, tmp_path)["train_mem_tensor_peak"] > 0
