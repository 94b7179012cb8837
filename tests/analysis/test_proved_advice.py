"""Takes each finding's advice, applies it and runs again.

A job is a function whose keywords are training arguments, and the few changes of code in `CHANGES`.
"""

import json
import os
import re
import signal
import time
from itertools import pairwise

import numpy as np
import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB, format_bytes
from tests.analysis import test_real_findings as faults
from tests.analysis.helpers import finding
from tests.fitting import test_state_in_trainers as saving
from tests.support import models, stack, tuning
from tests.support.device import set_device_capacity
from tests.support.isolation import REPOSITORY
from tests.support.modes import Mode
from tests.support.once import once
from tests.support.training import callback, make_trainer, plant
from tests.training import test_stalls as stalls

slow = pytest.mark.slow
CHANGES = {
    "lora": {"lora": True},
    "half_precision": {"precision": "bf16-O2"},
    "shorten_rows": {"length": 16},
    "reduce_logits": {"reduce": True},
    "drop_graph": {"as_numbers": True},
    "call_less": {"every": 10},
    "find_growth": {"piles_up": False},
    "stuck_line": {"trace_stall_seconds": 60},
    "bound_cache": {"cache": False},
    "prepare_rows": {"prepared": True},
    "pad_to_longest": {"pad_to": 1},
    "group_by_length": {"grouped": True},
    "pad_to_multiple": {},
}
# These send the user to look at a machine or a log, and change nothing in the job.
LOOKS = {"read_log", "more_memory", "slow_storage"}


def applying(remedy):
    """A job's keywords. The settings are those that a person would copy from the text."""
    read = {
        name: json.loads(value.replace("True", "true"))
        for name, value in re.findall(r'(\w+)=(\d+|True|"[^"]+")', remedy.text)
    }
    if not remedy.settings:
        return CHANGES[remedy.id] or read
    assert read == remedy.settings
    return CHANGES.get(remedy.id, {}) | read


@pytest.fixture
def run(request, tmp_path):
    """Gives the summary of a job's run, however that ends. A `Mode` runs it on ranks of the device."""
    folders = (tmp_path / str(number) for number in range(100))

    def run_job(where, job, folder=None, **keywords):
        folder = folder or next(folders)
        if where == CPU_RANKS:
            children = Mode("data").start(request.getfixturevalue(CPU), job, folder, **keywords)
        elif isinstance(where, Mode):
            children = where.start(request.getfixturevalue("start_on_device"), job, folder, **keywords)
        else:
            children = [request.getfixturevalue(where)(job, folder, **keywords)]
        for child in children:
            child.wait_until(lambda child=child: child.poll() is not None or any(each.poll() for each in children))
        for child in children:
            child.kill()  # as a launcher does once a rank has failed
            print(child.stderr[-3000:])
        return summarize(folder)

    return run_job


CPU, DEVICE, CPU_RANKS = "start_child", "start_on_device", "two ranks over gloo"
SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
FAMILIES = {
    "llama": models.llama,
    "gpt": models.gpt,
    "bert": models.bert,
    "qwen2": lambda **config: models._build("Qwen2", "ForCausalLM", 0, {"num_key_value_heads": 2} | config),
}


def train(folder, mode=None, *, family="llama", config=None, length=96, shortest=None, frozen=None, **keywords):
    """`frozen` matches the names of parameters that do not train."""
    if capacity := keywords.pop("capacity", None):
        set_device_capacity(int(capacity * MIB))
    mode = mode or Mode(precision=keywords.pop("precision", "fp32"))
    config = SMALL | (config or {}) | ({"lora": True} if keywords.pop("lora", False) else {})
    evaluates, count = keywords.pop("evaluates", False), keywords.pop("samples", 32)
    arguments = mode.arguments(folder, **{"max_steps": 4 if shortest else 2, "logging_steps": 100} | keywords)
    model = mode.llama(arguments, **config) if family == "llama" else FAMILIES[family](**config)
    for name, parameter in model.named_parameters():
        parameter.stop_gradient |= bool(frozen and re.search(frozen, name))
    rows = (models.classification_rows if family == "bert" else models.causal_rows)(count, length, shortest=shortest)
    trainer = stack.Trainer(model, args=arguments, train_dataset=rows, eval_dataset=rows, data_collator=models.collate)
    trainer.evaluate() if evaluates else trainer.train()


def tune(folder, builder, **keywords):
    tuning.BUILDERS[builder](folder, length=64, config=SMALL | {"vocab_size": 2000}, max_steps=2, **keywords).train()


def case(name, *values, marks=()):
    return pytest.param(*values, id=name, marks=marks)


WORDS = {"vocab_size": 4000}
ONE_ROW = {"per_device_train_batch_size": 1}
LOGITS, RECOMPUTE, SPLIT = "loss_chunk_size", "recompute_layers", "micro_batch_size"
ACCUMULATE, RELEASE = "per_device_train_batch_size", "release_grads"


@stack.needs_peak_reset
@pytest.mark.parametrize(
    ("where", "job", "keywords", "with_a_figure", "without"),
    [
        case("llama", CPU, train, {"config": WORDS}, {SPLIT, LOGITS, RECOMPUTE}, set()),
        case("gpt", CPU, train, {"family": "gpt"}, {SPLIT, RECOMPUTE}, set()),
        case("lora", CPU, train, {"lora": True, **ONE_ROW}, {RECOMPUTE}, set()),
        case(
            "frozen embeddings",
            CPU,
            train,
            {"frozen": "embed|layers.0", "config": WORDS},
            {SPLIT, LOGITS, RECOMPUTE},
            set(),
            marks=slow,
        ),
        case(
            "tied",
            CPU,
            train,
            {"family": "gpt", "config": {"vocab_size": 30000}, "length": 64},
            {SPLIT, LOGITS, RELEASE},
            set(),
            marks=slow,
        ),
        case(
            "one row",
            CPU,
            train,
            {"family": "qwen2", "config": WORDS, "length": 256, **ONE_ROW},
            {LOGITS, RECOMPUTE, RELEASE},
            set(),
            marks=slow,
        ),
        case(
            "bert",
            CPU,
            train,
            {"family": "bert", "per_device_train_batch_size": 7},
            {SPLIT, RECOMPUTE},
            set(),
            marks=slow,
        ),
        case(
            "mixed lengths",
            CPU,
            train,
            {
                "config": WORDS,
                "length": 256,
                "shortest": 16,
                "per_device_train_batch_size": 2,
                "gradient_accumulation_steps": 2,
            },
            {SPLIT, LOGITS, RECOMPUTE},
            set(),
            marks=slow,
        ),
        case("half recomputed", CPU, train, {RECOMPUTE: 1, SPLIT: 2}, {SPLIT, RECOMPUTE}, set(), marks=slow),
        case(
            "upstream recomputes",
            CPU,
            train,
            {"recompute": True, "config": WORDS},
            {SPLIT, LOGITS, RELEASE},
            set(),
            marks=[slow, stack.needs_paddlenlp],
        ),
        case("chunked", CPU, train, {LOGITS: 64, "config": WORDS}, {RECOMPUTE}, {SPLIT}, marks=slow),
        case(
            "layers not measured",
            CPU,
            train,
            {"trace_layer_step": 0, "config": WORDS},
            set(),
            {SPLIT, LOGITS, RECOMPUTE},
            marks=slow,
        ),
        case("mostly state", CPU, train, {"length": 2}, set(), {"lora"}),
        case("mostly weights", DEVICE, train, {"length": 2, "lora": True}, set(), {"half_precision"}, marks=slow),
        case(
            "evaluation",
            CPU,
            train,
            {"evaluates": True, "config": WORDS},
            set(),
            {LOGITS, "per_device_eval_batch_size"},
            marks=slow,
        ),
        case(
            "sft", CPU, tune, {"builder": "sft-lora"}, {LOGITS, RECOMPUTE}, set(), marks=[slow, stack.needs_paddlenlp_3]
        ),
        case("dpo", CPU, tune, {"builder": "dpo"}, set(), set(), marks=[slow, stack.needs_paddlenlp_3]),
        *(
            case(str(mode), mode, train, {"config": WORDS}, set(), set(), marks=slow)
            for mode in (
                Mode(precision="fp16-O1"),
                Mode(precision="bf16-O2"),
                *map(Mode, ("data", "stage2", "stage3", "tensor", "pipeline")),
            )
        ),
        case("shared state", Mode("data"), train, {"length": 2}, set(), {"lora", "sharding"}, marks=slow),
    ],
)
def test_each_remedy_lowers_the_peak_by_what_it_says_and_the_best_is_first(
    run, where, job, keywords, with_a_figure, without
):
    before = run(where, job, **keywords)
    remedies = finding(before, "dominant_part").remedies
    peak, savings = before.peak.tensor_bytes, []
    for remedy in remedies:
        after = run(where, job, **keywords | applying(remedy))
        savings.append(saved := peak - after.peak.tensor_bytes)
        print(f"{remedy.id} promised {remedy.saves_bytes} and saved {saved} of {peak}")
        assert after.status == "finished" and saved > 0.04 * peak, remedy
        assert remedy.text not in finding(after, "dominant_part").advice or remedy.id == "shorten_rows"
        if remedy.saves_bytes:
            assert abs(remedy.saves_bytes - saved) <= 0.1 * saved and format_bytes(remedy.saves_bytes) in remedy.text, (
                remedy
            )
    assert all(earlier > 0.9 * later for earlier, later in pairwise(savings)), remedies
    assert {remedy.id for remedy in remedies if remedy.saves_bytes} >= with_a_figure
    assert {remedy.id for remedy in remedies} >= without


CASE_23 = {
    "family": "qwen2",
    "config": {"vocab_size": 150_000, "hidden_size": 16},
    "length": 256,
    "capacity": 400,
    **ONE_ROW,
}
DEEP = {"config": {"num_hidden_layers": 8}, "length": 256, **ONE_ROW}


def test_logits_that_do_not_fit_are_named_and_the_advised_setting_finishes_the_run(run):
    found = finding(run(DEVICE, train, **CASE_23), "out_of_memory")
    assert "The logits, 1 x 256 x 150,000, take 146.5 MiB" in found.message and "recompute" not in found.advice
    assert list(found.remedies[0].settings) == [LOGITS]
    assert run(DEVICE, train, **CASE_23 | applying(found.remedies[0])).status == "finished"


@pytest.mark.parametrize(
    ("where", "job", "keywords", "first"),
    [
        case(
            "eight times too many rows",
            DEVICE,
            train,
            {"per_device_train_batch_size": 8, "length": 256, "capacity": 14},
            "auto_micro_batch",
        ),
        case("one deep row", DEVICE, train, DEEP | {"capacity": 20}, "auto_micro_batch", marks=slow),
        case(
            "logits and blocks",
            DEVICE,
            train,
            DEEP | {"config": {"num_hidden_layers": 8, "vocab_size": 10_000}, "capacity": 46},
            "auto_micro_batch",
            marks=slow,
        ),
        case(
            "state",
            DEVICE,
            train,
            {"config": {"hidden_size": 256}, "length": 32, "capacity": 14},
            "offload_optimizer_state",
        ),
        case(
            "evaluation",
            DEVICE,
            train,
            {"evaluates": True, "per_device_eval_batch_size": 32, "capacity": 6},
            "per_device_eval_batch_size",
            marks=slow,
        ),
        case(
            "evaluation's logits",
            DEVICE,
            train,
            CASE_23 | {"evaluates": True, "capacity": 200, "samples": 4},
            "per_device_eval_batch_size",
            marks=slow,
        ),
        case("predictions", DEVICE, faults.evaluate_logits, {"capacity": 40 * MIB}, "reduce_logits", marks=slow),
        case("a leak", DEVICE, faults.keep_losses, {"capacity": 100 * MIB}, "drop_graph", marks=slow),
        case(
            "no step can be redone",
            Mode("stage2"),
            train,
            {"per_device_train_batch_size": 16, "capacity": 14},
            SPLIT,
            marks=slow,
        ),
        case(
            "no micro-batches",
            Mode("pipeline"),
            train,
            {"per_device_train_batch_size": 16, "capacity": 14},
            ACCUMULATE,
            marks=slow,
        ),
    ],
)
def test_after_running_out_the_first_remedy_finishes_the_run(run, where, job, keywords, first):
    found = finding(run(where, job, **keywords), "out_of_memory")
    assert found.remedies[0].id == first
    for remedy in found.remedies:
        assert run(where, job, **keywords | applying(remedy)).status == "finished", remedy


STATE, BLOCKS = "offload_optimizer_state", "block_chunk_size"
MOSTLY_STATE = {"config": saving.WIDE, "length": 16}  # 7.8 MiB of weights
LONG_ROW = {
    "config": {"num_hidden_layers": 2, "max_position_embeddings": 1024},
    "length": 1024,
    "max_steps": 1,
} | ONE_ROW


def remedy_named(summary, name, setting):
    return next(remedy for remedy in finding(summary, name).remedies if setting in remedy.settings)


def all_settings(summary):
    return {setting for found in summary.findings for remedy in found.remedies for setting in remedy.settings}


@pytest.mark.parametrize(("job", "setting"), [(MOSTLY_STATE, STATE), (LONG_ROW, BLOCKS)], ids=["state", "blocks"])
def test_offloading_the_state_and_chunking_blocks_lower_the_peak(run, job, setting):
    before = run(DEVICE, train, **job)
    remedy = remedy_named(before, "dominant_part", setting)
    after = run(DEVICE, train, **job | applying(remedy))
    assert after.peak.tensor_bytes < 0.6 * before.peak.tensor_bytes
    assert remedy.text not in finding(after, "dominant_part").advice
    if setting in all_settings(after):
        again = run(DEVICE, train, **job | applying(remedy_named(after, "dominant_part", setting)))
        assert again.peak.tensor_bytes < 0.96 * after.peak.tensor_bytes


@pytest.mark.parametrize(
    ("job", "phase", "position", "setting"),
    [
        case("in the update", MOSTLY_STATE | {"capacity": 22}, "optimizer", 0, STATE),
        case("before the update", MOSTLY_STATE | {"capacity": 22, "length": 256}, "forward", 0, STATE, marks=slow),
        case(
            "beside a pass", MOSTLY_STATE | {"capacity": 34, "length": 256} | ONE_ROW, "forward", 1, STATE, marks=slow
        ),
        case("a long row", LONG_ROW | {"capacity": 16}, "forward", 1, BLOCKS),
    ],
)
def test_offloading_the_state_and_chunking_blocks_finish_a_run_that_ran_out(run, job, phase, position, setting):
    failed = run(DEVICE, train, **job)
    remedy = finding(failed, "out_of_memory").remedies[position]
    assert failed.last.phase == phase and setting in remedy.settings
    assert run(DEVICE, train, **job | applying(remedy)).status == "finished"


@slow
@stack.needs_paddlenlp_3
def test_a_checkpoint_that_does_not_fit_resumes_as_advised(on_device, tmp_path):
    on_device(saving.train, tmp_path / "roomy", **saving.SAVING)
    job = {"capacity": saving.SMALL_DEVICE, "checkpoint": tmp_path / "roomy/checkpoint-2", "skip_memory_metrics": False}
    with pytest.raises((MemoryError, OSError)):
        on_device(saving.train, tmp_path / "small", **job)
    remedy = finding(summarize(tmp_path / "small"), "out_of_memory").remedies[0]
    assert remedy.id == STATE
    assert len(on_device(saving.train, tmp_path / "advised", **job | applying(remedy))["losses"]) == 1


@pytest.mark.parametrize(
    ("where", "keywords"),
    [
        case("on a CPU", CPU, {}, marks=slow),
        case("little state", DEVICE, {"lora": True}, marks=slow),
        case("the gradients do not fit", DEVICE, {"capacity": 15}),
    ],
)
def test_offloading_the_state_is_not_advised_where_it_would_not_help(run, where, keywords):
    summary = run(where, train, **MOSTLY_STATE | keywords)
    assert any(found.remedies for found in summary.findings) and STATE not in all_settings(summary)


def test_after_a_recovery_the_advice_is_to_start_from_what_fitted(run):
    job = DEEP | {"length": 128, "capacity": 13, "auto_micro_batch": True}
    before = run(DEVICE, train, **job)
    [remedy] = finding(before, "dominant_part").remedies
    after = run(DEVICE, train, **job | applying(remedy) | {"auto_micro_batch": False})
    assert before.breakdown.activations > before.breakdown.temporaries  # of the attempt that failed
    assert "what fitted" in remedy.text and after.status == "finished"


def padding_to(multiple):
    def collate(rows):
        batch = models.collate(rows)
        extra = ((0, 0), (0, -batch["input_ids"].shape[1] % multiple))
        ids, labels = np.pad(batch["input_ids"], extra), np.pad(batch["labels"], extra, constant_values=models.IGNORED)
        return {"input_ids": ids, "labels": labels, "attention_mask": (ids != models.PAD).astype("int64")}

    return collate


def in_order(folder, rows, batch, multiple, words=models.VOCABULARY, **arguments):
    class Stream(paddle.io.IterableDataset):
        def __iter__(self):
            return iter(rows)

    arguments |= {"per_device_train_batch_size": batch, "max_steps": len(rows) // batch, "logging_steps": 100}
    extras = {"data_collator": padding_to(multiple)}
    make_trainer(folder, models.llama(vocab_size=words), Stream(), extras=extras, **arguments).train()


def pad(folder, pad_to=1, long_rows=0, grouped=False):
    """Each batch of 8 has `long_rows` of 96 tokens, and short ones."""
    short, long = models.causal_rows(64, 16, shortest=14).rows, models.causal_rows(64, 96).rows
    rows = [(long if number % 8 < long_rows else short)[number] for number in range(64)]
    in_order(folder, sorted(rows, key=lambda row: len(row["labels"])) if grouped else rows, 8, pad_to)


def lengthen(folder, pad_to_multiple_of=1, **arguments):
    set_device_capacity(96 * MIB)
    rows = [models.causal_rows(1, length).rows[0] for length in range(128, 512, 48)]
    in_order(folder, rows, 1, pad_to_multiple_of, 8000, **arguments)


def lag_on_rank_1(folder, mode, **arguments):
    class Slow(models.Rows):
        def __getitem__(self, index):
            time.sleep(0.06 * int(os.environ["PADDLE_TRAINER_ID"]))
            return super().__getitem__(index)

    mode.trainer(folder, rows=Slow(models.causal_rows(200).rows), max_steps=8, **arguments).train()


def long_rows_on_rank_1(folder, mode, length=128):
    mode.trainer(folder, rows=models.causal_rows(32, length if os.environ["PADDLE_TRAINER_ID"] == "1" else 16)).train()


def lose_a_worker(folder, dataloader_num_workers=1):
    class Crashing(models.Rows):
        def __getitem__(self, index):
            if paddle.io.get_worker_info():
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    make_trainer(folder, rows=Crashing(models.mlp_rows().rows), dataloader_num_workers=dataloader_num_workers).train()


def work_in_a_callback(folder, every=1):
    def work(state, **_):
        time.sleep(0.2 * (state.global_step % every == 0))

    trainer = plant(folder, "forward", lambda: time.sleep(0.1), max_steps=10)
    trainer.add_callback(callback(on_step_end=work))
    trainer.train()


def pause_once(folder, trace_stall_seconds=stalls.WAIT):
    plant(folder, "forward", stalls.on_call(3, stalls.pause), trace_stall_seconds=trace_stall_seconds).train()


def is_gone(name):
    return lambda before, after: after.status == "finished" and name not in [each.id for each in after.findings]


def shrinks(figure, to):
    return lambda before, after: after.status == "finished" and figure(after) < to * figure(before)


SMALLER_PEAK = shrinks(lambda summary: summary.peak.tensor_bytes, 0.7)
WORKERS = "dataloader_num_workers"
OTHER_FINDINGS = [
    case("near_limit", "near_limit", DEVICE, faults.fill_device, {}, [ACCUMULATE], None),
    case(
        "fragmentation",
        "fragmentation",
        DEVICE,
        lengthen,
        {},
        ["pad_to_multiple", LOGITS],
        shrinks(lambda summary: summary.peak.reserved_bytes, 0.9),
        marks=slow,
    ),
    case(
        "eval_accumulation",
        "eval_accumulation",
        DEVICE,
        faults.evaluate_logits,
        {},
        ["reduce_logits", "eval_accumulation_steps"],
        SMALLER_PEAK,
    ),
    case("tensors grow", "memory_growth", CPU, faults.keep_losses, {}, ["drop_graph"], None),
    case(
        "the process grows", "memory_growth", CPU, faults.cache_rows, {"workers": 0}, ["bound_cache"], None, marks=slow
    ),
    case("workers grow", "memory_growth", CPU, faults.cache_rows, {"workers": 2}, ["bound_cache"], None, marks=slow),
    case("slow_callback", "slow_callback", CPU, work_in_a_callback, {}, ["call_less"], None),
    case("slowdown", "slowdown", CPU, stalls.train_ever_slower, {"piles_up": True}, ["find_growth"], None),
    case("stall", "stall", CPU, pause_once, {}, ["stuck_line"], None),
    case("input_bound", "input_bound", CPU, faults.load_slowly, {}, [WORKERS, "prepare_rows"], None),
    case("padded to a fixed length", "padding_waste", CPU, pad, {"pad_to": 96}, ["pad_to_longest"], None),
    case("padded to the longest", "padding_waste", CPU, pad, {"long_rows": 1}, ["group_by_length"], None),
    case(
        "gpt ignores recompute",
        "idle_switch",
        CPU,
        train,
        {"family": "gpt", "recompute": True, "config": {"num_hidden_layers": 6}},
        [RECOMPUTE],
        SMALLER_PEAK,
    ),
    case("micro-batches too large", "idle_switch", CPU, train, {SPLIT: 8}, [SPLIT], SMALLER_PEAK, marks=slow),
    case("a dead worker", "killed", CPU, lose_a_worker, {}, [WORKERS], None, marks=slow),
    case(
        "straggler",
        "straggler",
        CPU_RANKS,
        lag_on_rank_1,
        {},
        [WORKERS],
        shrinks(lambda summary: summary.ranks[1].time.data, 0.7),
        marks=slow,
    ),
    case("rank_imbalance", "rank_imbalance", Mode("data"), long_rows_on_rank_1, {}, ["shorten_rows"], None, marks=slow),
]


@pytest.mark.parametrize(("name", "where", "job", "keywords", "expected", "helped"), OTHER_FINDINGS)
def test_each_remedy_of_every_other_finding_helps(run, name, where, job, keywords, expected, helped):
    before = run(where, job, **keywords)
    remedies = [remedy for remedy in finding(before, name).remedies if remedy.id not in LOOKS]
    assert [remedy.id for remedy in remedies] == expected
    for remedy in remedies:
        assert (helped or is_gone(name))(before, run(where, job, **keywords | applying(remedy))), remedy


def test_every_finding_in_the_manual_has_its_advice_followed():
    listed = re.findall(
        r"^\| `(?!id`)(\w+)` \|",
        (REPOSITORY / "docs/findings.md").read_text("utf-8").partition("\n## ")[0],
        re.MULTILINE,
    )
    in_tests_of_their_own = {"dominant_part", "out_of_memory", "unusual_input"}  # the last in test_predictors.py
    in_tests_of_their_own.add("refused")  # in tests/formers_cli/test_advice.py
    assert set(listed) == {*in_tests_of_their_own, *(each.values[0] for each in OTHER_FINDINGS)}


@stack.needs_peak_reset
@pytest.mark.parametrize(
    ("switch", "on", "is_idle"),
    [
        case("gpt", "recompute", {"family": "gpt", "recompute": True}, True, marks=slow),
        case("llama", "recompute", {"recompute": True}, False, marks=[slow, stack.needs_paddlenlp]),
        case("lora", "recompute", {"recompute": True, "lora": True}, False, marks=[slow, stack.needs_paddlenlp]),
        case(
            "only attention",
            "recompute",
            {"recompute": True, "config": {"recompute_granularity": "core_attn"}},
            False,
            marks=[slow, stack.needs_paddlenlp],
        ),
        case(
            "flash attention",
            "use_flash_attention",
            {"config": {"use_flash_attention": True}},
            True,
            marks=[slow, stack.needs_paddlenlp_3],
        ),
    ],
)
def test_a_switch_is_called_idle_only_if_the_peak_is_the_same_without_it(run, switch, on, is_idle):
    with_it = run(CPU, train, **on)
    off = {name: value for name, value in on.items() if name in ("family", "lora")}
    without = once(off, lambda: run(CPU, train, **off))
    assert [each.evidence["switch"] for each in with_it.findings if each.id == "idle_switch"] == [switch] * is_idle
    assert (with_it.peak.tensor_bytes > 0.99 * without.peak.tensor_bytes) == is_idle


def with_either_arguments(folder, ours=False, **arguments):
    args = (stack.arguments if ours else stack.stock_arguments)(folder, skip_memory_metrics=False, **arguments)
    stack.Trainer(models.llama(), None, args, models.collate, models.causal_rows(32, 96)).train()


def test_advice_for_upstreams_own_arguments_says_where_ours_come_from(run):
    before = run(CPU, with_either_arguments, max_steps=2)
    found = finding(before, "dominant_part")
    assert found.advice.count("TrainingArguments from paddle_trainer") == 1
    after = run(CPU, with_either_arguments, ours=True, max_steps=2, **applying(found.remedies[0]))
    assert after.status == "finished" and "from paddle_trainer" not in finding(after, "dominant_part").advice


def die_after_a_checkpoint(folder, resume_from_checkpoint=None):
    def die(state, **_):
        if state.global_step == 5 and not resume_from_checkpoint:
            os.kill(os.getpid(), signal.SIGKILL)

    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 7}
    trainer = make_trainer(
        folder, models.llama(), models.causal_rows(), callbacks=[callback(on_step_end=die)], **saving
    )
    trainer.train(
        resume_from_checkpoint=resume_from_checkpoint and resume_from_checkpoint.replace("<output_dir>", str(folder))
    )


def test_a_killed_run_goes_on_from_the_checkpoint_that_is_named(run, tmp_path):
    resume = finding(run(CPU, die_after_a_checkpoint, tmp_path), "killed").remedies[-1]
    after = run(CPU, die_after_a_checkpoint, tmp_path, **applying(resume))
    assert (after.status, after.steps.first, after.steps.last) == ("finished", 5, 7)
