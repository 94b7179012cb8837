import json
import os
import pickle
import runpy
import signal
import subprocess
import sys

import pytest

from paddle_trainer.analysis.summary import summarize
from tests.support import stack
from tests.support.programs import quickly, run_python
from tests.support.ranks import free_ports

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
    "children": "import os\nos.wait()",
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
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.removeprefix(plain.stderr).startswith("paddle-trainer: nothing was traced: no Python process")
    assert ours.stderr.count("\n") == plain.stderr.count("\n") + 1


def test_a_missing_script_gets_one_line(tmp_path):
    finished = run_python(*RUN, "absent.py", cwd=tmp_path)
    assert finished.returncode == 2
    assert finished.stderr == "paddle-trainer run: cannot open 'absent.py': No such file or directory\n"


WHO_AM_I = (
    "import sys; print(sys.argv[1:], __name__, [name for name in sys.modules if name.startswith(('paddle', 'wrapt'))])"
)


@pytest.mark.parametrize(
    "program",
    [("-m", "job"), ("python", "job.py"), ("tool",), ("./tool",), ("job.sh",), ("--", "job.py")],
    ids=" ".join,
)
def test_each_way_to_name_a_program_and_none_pays_without_paddle(tmp_path, program):
    (tmp_path / "job.py").write_text(WHO_AM_I)
    (tmp_path / "job.sh").write_text('python job.py "$@"')
    (tmp_path / "bin").mkdir()
    for tool in (tmp_path / "bin" / "tool", tmp_path / "tool")[: 1 + (program == ("./tool",))]:
        tool.write_text(f"#!{sys.executable}\n{WHO_AM_I}")
        tool.chmod(0o755)
    path = os.pathsep.join([str(tmp_path / "bin"), os.path.dirname(sys.executable), os.defpath])  # noqa: PTH120
    finished = run_python(*RUN, *program, "-m", "--trace-dir", cwd=tmp_path, PATH=path)
    assert finished.stdout == "['-m', '--trace-dir'] __main__ []\n"
    assert finished.stderr.startswith("paddle-trainer: nothing was traced") and finished.stderr.count("\n") == 1
    assert not (tmp_path / "trace").exists()


def test_the_users_own_sitecustomize_runs_and_so_do_pythons_flags(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 1")
    (tmp_path / "job.py").write_text("import sys, sitecustomize; print(sitecustomize.MINE, __debug__, sys.path)")
    plain, ours = (
        run_python("-O", *run, "job.py", cwd=tmp_path, first_on_path=[tmp_path / "site"]) for run in ((), RUN)
    )
    assert ours.stdout == plain.stdout and ours.stdout.startswith("1 False")


def test_pythons_flags_may_be_joined(tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(__debug__, sys.warnoptions)")
    ours = run_python("-Wignore::ImportWarning", "-uOm", *RUN[1:], "job.py", cwd=tmp_path)
    assert ours.stdout == "False ['ignore::ImportWarning']\n"


OLD_FINDER = """
import sys
class Finder:
    find_module = staticmethod(lambda *_: None)
sys.meta_path.insert(1, Finder)
import paddle
print(paddle.NAME)
"""


def test_paddle_is_imported_whatever_is_wrong_with_the_jobs_python(tmp_path):
    (tmp_path / "paddle.py").write_text("NAME = 'a stand-in'")
    (tmp_path / "wrapt.py").write_text("raise TypeError('too old')")
    (tmp_path / "job.py").write_text(OLD_FINDER)
    finished = run_python(*RUN, "job.py", cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (0, "a stand-in\n")
    assert "does not load in the job's Python (TypeError: too old)" in finished.stderr


LOOP = f"""
{quickly("import zlib, os, sys, paddle")}
from tests.session import loops
"""


def run_loop(folder, source, *before):
    (folder / "job.py").write_text(LOOP + source)
    return run_python(*RUN, *before, "job.py", cwd=folder)


def test_a_child_is_traced_and_its_workers_are_not(tmp_path):
    (tmp_path / "parent.py").write_text(
        "import subprocess, sys; sys.exit(subprocess.call([sys.executable, sys.argv[1]]))"
    )
    checks = "assert not {'paddlenlp', 'paddleformers'} & sys.modules.keys(); print('done'); sys.exit(3)"
    finished = run_loop(tmp_path, f"os.chdir('/'); loops.with_workers(); {checks}", "parent.py")
    assert (finished.returncode, finished.stdout) == (3, "done\n")
    assert finished.stderr.endswith(
        f"the trace is in {tmp_path}/trace. To read it: paddle-trainer summary {tmp_path}/trace\n"
    )
    assert len(list((tmp_path / "trace").iterdir())) == 1
    summary = summarize(tmp_path)
    assert (summary.status, summary.steps.count, summary.settings.arguments["num_workers"]) == ("failed", 6, 2)
    assert summary.exit_status == 3
    assert summary.peak.workers_bytes


@pytest.mark.parametrize(
    ("source", "status", "exit_status"),
    [
        ("paddle.nn.Linear(1 << 22, 1 << 22)", "out_of_memory", 1),
        pytest.param("loops.Net(); os.kill(os.getpid(), 9)", "killed", -signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_a_death_while_the_model_is_built_has_a_post_mortem(tmp_path, source, status, exit_status):
    finished = run_loop(tmp_path, source, "--trace-dir", "my traces")
    assert finished.returncode == exit_status
    assert finished.stderr.endswith(f"summary '{tmp_path}/my traces'\n")
    summary = summarize(tmp_path / "my traces")
    assert summary.status == status
    assert "while building or loading the model" in summary.findings[0].message
    assert "batch" not in summary.findings[0].advice


@pytest.mark.slow
def test_ctrl_c_ends_the_trace_and_the_program_dies_by_it(tmp_path):
    finished = run_loop(tmp_path, "loops.plain(); raise KeyboardInterrupt")
    assert finished.returncode == -signal.SIGINT and "the trace is in" in finished.stderr
    assert summarize(tmp_path).error == "KeyboardInterrupt"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "reason"),
    [("loops.Net()", "no paddle.nn.Layer with parameters"), ("paddle.enable_static()", "a static graph")],
)
def test_it_says_why_nothing_was_traced(tmp_path, source, reason):
    assert reason in run_loop(tmp_path, source).stderr.splitlines()[-1]
    assert not (tmp_path / "trace").exists()


IN_A_CHILD = """
import multiprocessing
def train():
    loops.plain()
    1 / 0
if __name__ == "__main__":
    child = multiprocessing.get_context("{}").Process(target=train)
    child.start()
    child.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_multiprocessing_is_traced_to_its_end(tmp_path, method):
    run_loop(tmp_path, IN_A_CHILD.format(method))
    summary = summarize(tmp_path)
    assert (summary.steps.count, summary.error) == (6, "ZeroDivisionError")


@pytest.mark.slow
def test_the_launchers_ranks_form_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = ("-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--ips", "127.0.0.1", "--nproc_per_node", "2")
    source = "paddle.distributed.init_parallel_env(); loops.plain(paddle.DataParallel(loops.Net()))"
    finished = run_loop(tmp_path, source, *launch, "--start_port", *free_ports(1))
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("the trace is in") == 1
    assert [rank.steps.count for rank in summarize(tmp_path).ranks] == [6, 6]
    assert len(list((tmp_path / "trace").iterdir())) == 2


def test_a_signal_to_the_command_reaches_the_program_once(tmp_path):
    handler = "signal.signal(signal.SIGINT, lambda *_: print('heard'))"
    (tmp_path / "job.py").write_text(f"import signal, sys; {handler}; print(flush=True); sys.stdin.read()")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, *RUN, tmp_path / "job.py"], start_new_session=True, text=True, **pipes
    ) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGINT)
        assert job.communicate()[0] == "heard\n"


SCRIPT = f"""
import json, pathlib
from dataclasses import dataclass
{quickly(f"from {stack.UPSTREAM}.trainer import PdArgumentParser, Trainer, TrainingArguments")}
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
    assert [path.parent for path in tmp_path.rglob("*.jsonl")] == [tmp_path / "elsewhere"]
    assert not (tmp_path / "trace").exists()
    assert finished.stderr.endswith(f"paddle-trainer summary {tmp_path / 'elsewhere'}\n")
    assert b"paddle_trainer" not in (tmp_path / "out" / "training_args.bin").read_bytes()


@pytest.mark.parametrize(("flags", "is_traced"), [(["--skip_memory_metrics"], 0), (["--no_skip_memory_metrics"], 1)])
def test_the_scripts_flags_decide(isolated, tmp_path, flags, is_traced):
    (tmp_path / "job.py").write_text(SCRIPT)
    isolated(as_under_run, "job.py", *FLAGS, *flags)
    assert ("train_mem_tensor_peak" in metrics_in(tmp_path)) == is_traced
    assert [path.parent for path in tmp_path.rglob("*.rank0.jsonl")] == [tmp_path / "out" / "trace"] * is_traced


def as_under_run(*argv):
    """In a process that has Paddle already, and so starts at once."""
    from paddle_trainer.session.tracer import trace_this_process

    retrofit()
    trace_this_process()
    sys.argv = list(argv)
    runpy.run_path(argv[0], run_name="__main__")


def retrofit():
    from paddle_trainer.training.retrofit import trace_upstream_trainers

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


def train_with_a_name_like_ours(way):
    import dataclasses

    from tests.support import models

    def derive(self):
        stack.StockTrainingArguments.__post_init__(self)
        self.micro_batch_size = -1

    retrofit()
    fields = [("micro_batch_size", int, -1), ("note", "OnlyForTypeCheckers", None)] if way == "field" else []
    namespace = {"property": {"micro_batch_size": property(lambda _: -1)}, "derived": {"__post_init__": derive}}
    own = dataclasses.make_dataclass("Own", fields, bases=(stack.StockTrainingArguments,), namespace=namespace.get(way))
    args, model, rows = own(**stack.settings("out")), models.Mlp(), set()
    model.hidden.register_forward_pre_hook(lambda _, inputs: rows.add(len(inputs[0])))
    stack.StockTrainer(model, args=args, train_dataset=models.mlp_rows(), data_collator=models.collate).train()
    return args.micro_batch_size, rows == {args.per_device_train_batch_size}


@pytest.mark.parametrize("way", ["field", "property", "derived"])
def test_an_argument_that_the_script_already_has_stays_the_scripts(isolated, tmp_path, way):
    assert isolated(train_with_a_name_like_ours, way) == (-1, True)
    summary = summarize(tmp_path / "out")
    assert summary.steps.count and "micro_batch_size" not in summary.settings.arguments


WITHOUT_OUR_NEEDS = """
import sys
sys.modules["msgspec"] = None
{}
print(type(Trainer.__new__(Trainer)) is Trainer)
"""


def test_a_trainer_is_left_alone_where_we_cannot_load(tmp_path):
    (tmp_path / "job.py").write_text(WITHOUT_OUR_NEEDS.format(quickly(f"from {stack.UPSTREAM}.trainer import Trainer")))
    finished = run_python(*RUN, "job.py", cwd=tmp_path)
    assert finished.stdout.endswith("True\n") and "cannot import msgspec" in finished.stderr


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
