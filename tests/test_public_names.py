"""What release 0.1.0 documented. Adding to it passes; removing, renaming or reordering anything fails."""

import argparse
import dataclasses
import importlib
import inspect

import pytest

from paddle_trainer import cli
from paddle_trainer.planning.estimate.job import Job
from tests.support import stack

# Parameters as they were released. None stands for an attribute.
TRACING_ARGUMENTS = (
    "skip_memory_metrics=True, trace_dir=None, trace_layer_step=2, trace_reset_rss_peak=True, micro_batch_size=None, "
    "auto_micro_batch=False, memory_budget=None"
)
CALLS = {
    "TracingArguments": TRACING_ARGUMENTS,
    "StepClock": "",
    "TrainerMemoryTracker": "skip_memory_metrics=False, *, stage='train', reset_rss_peak=True",
    "GPUMemoryMonitor": "",
    "get_num_params": "model, only_trainable=False",
    "MicroBatchLoader": "dataset, global_batch_size, micro_batch_size, collate_fn=None, *, shuffle=False, seed=0, "
    "drop_last=False, consumed_samples=0, rank=None, world_size=None, num_workers=0",
    "read_trace": "path",
}
SHAPE = "batch_size=None, seq_len=None, *, recompute=None"
MEMBERS = {
    "trainer": {"plan_memory": ""},
    "callback": {"on_compute_loss": "args, state, control, inputs, loss, **kwargs"},
    "tracker": {
        "start": "stage=None",
        "stop_and_update_metrics": "metrics=None, stage=None",
        "cpu_mem_used": "",
        **dict.fromkeys(["cpu_mem_used_peak", "metrics", "__enter__", "__exit__"]),
    },
    "monitor": {
        **dict.fromkeys(["start_monitoring", "stop_monitoring", "reset_peak_stats"], ""),
        **dict.fromkeys(["get_current_stats", "get_peak_stats", "get_peak_stats_str"], ""),
        "record_error": "error",
        **dict.fromkeys(["__enter__", "__exit__"]),
    },
    "stats": dict.fromkeys(
        [
            *("device", "name", "capacity", "allocated", "reserved", "allocated_percent", "reserved_percent"),
            *("exact", "retries_at_least", "out_of_memory_errors", "card_used", "other_processes"),
        ]
    ),
    "loader": dict.fromkeys(["consumed_samples", "epoch", "__iter__"]),
    "batch": dict.fromkeys(["weights", "samples", "size", "__iter__"]),
    "plan": {
        **dict.fromkeys(["peak", "breakdown", "margin"], SHAPE),
        "largest_batch": "budget, seq_len=None, *, recompute=None, margin=True",
        **dict.fromkeys(["evaluation_peak", "error", "is_reliable", "batch_size", "seq_len", "recompute", "notes"]),
    },
    "breakdown": dict.fromkeys(
        ["parameters", "gradients", "optimizer", "activations", "temporaries", "inputs", "other"]
    ),
    "trace": dict.fromkeys(["path", "header", "__iter__"]),
}
REQUIRED = object()
COMMANDS = {  # the positional arguments in order, and each flag's default
    "summary": (["RUN"], {"--json": False}),
    "report": (["RUN"], {"-o": None, "--output": None, "--format": "html"}),
    "compare": (["A", "B"], {"--json": False, "--max-memory-increase": None, "--max-time-increase": None}),
    "run": (["SCRIPT"], {}),
    "doctor": ([], {"--device": None}),
    "estimate": (
        ["CONFIG"],
        {
            **dict.fromkeys(["--batch-size", "--seq-len"], REQUIRED),
            **dict.fromkeys(["--lora", "--lora-targets", "--budget", "--architecture"]),
            "--recompute": False,
            "--json": False,
            "--optimizer": "adamw",
            "--precision": "float32",
        },
    ),
}
CHOICES = {
    "--format": {"html", "chrome"},
    "--optimizer": {"adamw", "momentum", "sgd"},
    "--precision": {"float32", "bfloat16", "float16"},
}


def parameters_of(function):
    return [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]


def still_takes(function, released):
    """Whether every call that the released parameters allowed still means the same."""
    then, now = parameters_of(eval(f"lambda {released}: None")), parameters_of(function)
    by_position = [each for each in then if each.kind is each.POSITIONAL_OR_KEYWORD]
    defaults = {each.name: each.default for each in now if each.kind is not each.POSITIONAL_ONLY}
    required = {each.name for each in now if each.default is each.empty and "VAR" not in each.kind.name}
    return (
        now[: len(by_position)] == by_position
        and all(each.name in defaults and defaults[each.name] == each.default for each in then)
        and required <= {each.name for each in then}
    )


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, True),
        (lambda a, b=1, d=3: None, True),
        (lambda a, *, d=3: None, False),
        (lambda a, c=2, b=1, *, d=3: None, False),
        (lambda a, *, b=1, d=3: None, False),
        (lambda a, b=2, *, d=3: None, False),
        (lambda a, b=1, *, d=4: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, d=3, e: None, False),
    ],
)
def test_only_additions_pass(function, passes):
    assert still_takes(function, "a, b=1, *, d=3") == passes


def broken_promises(folder):
    import paddle_trainer as package
    from tests.support import models
    from tests.support.training import make_trainer

    trainer = make_trainer(folder, max_steps=1)
    plan = trainer.plan_memory()
    trainer.train()
    loader = package.MicroBatchLoader(models.mlp_rows(), 4, 2, models.collate)
    with package.GPUMemoryMonitor() as monitor, package.TrainerMemoryTracker() as tracker:
        stats = monitor.get_current_stats()
    owners = {"trainer": trainer, "callback": stack.ours().TrainerCallback(), "tracker": tracker, "monitor": monitor}
    owners |= {"stats": stats, "loader": loader, "batch": next(iter(loader)), "trace": package.read_trace(folder)}
    owners |= {"plan": plan, "breakdown": plan.breakdown(), "package": package}
    return [
        f"{owner}.{name}"
        for owner, members in (MEMBERS | {"package": CALLS}).items()
        for name, released in members.items()
        if not hasattr(owners[owner], name)
        or not (released is None or still_takes(getattr(owners[owner], name), released))
    ]


def test_functions_classes_and_their_members(isolated, tmp_path):
    assert isolated(broken_promises, tmp_path) == []


def check_upstream_classes():
    import paddle_trainer

    home = importlib.import_module("paddle_trainer.formers") if stack.FORMERS else paddle_trainer
    upstream = stack.upstream("trainer")
    assert issubclass(home.TrainerCallback, upstream.TrainerCallback)
    for kind in ["", "Seq2Seq"][: 1 if stack.FORMERS else 2]:
        trainer, arguments = (getattr(home, kind + name) for name in ("Trainer", "TrainingArguments"))
        stock = getattr(upstream, f"{kind}TrainingArguments")
        assert issubclass(trainer, getattr(upstream, f"{kind}Trainer")) and issubclass(
            trainer, paddle_trainer.TracingMixin
        )
        assert issubclass(arguments, stock) and issubclass(arguments, paddle_trainer.TracingArguments)
        ours, theirs = ([field.name for field in dataclasses.fields(each)] for each in (arguments, stock))
        assert ours[: len(theirs)] == theirs


def test_trainers_and_arguments_extend_upstreams(isolated):
    isolated(check_upstream_classes)


def default_of(action, command):
    """A flag of `estimate` that is left out gives way to a file of arguments, and then to the job's own default."""
    if command == "estimate" and action.default is None:
        return getattr(Job, action.dest, None) or None
    return action.default


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_their_flags(command):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    parser = argparse.ArgumentParser()
    importlib.import_module(f"paddle_trainer.commands.{command}").add_arguments(parser)
    positional, flags = COMMANDS[command]
    assert [action.metavar for action in parser._actions if not action.option_strings] == positional
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    for flag, default in flags.items():
        assert default is REQUIRED or default_of(actions[flag], command) == default, flag
        assert CHOICES.get(flag, set()) <= set(actions[flag].choices or ()), flag
    assert all(flags.get(flag) is REQUIRED for flag, action in actions.items() if action.required)
