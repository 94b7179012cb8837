"""A slow rank among real ones, in every mode. All ranks sleep a little, so that a busy machine's noise counts less."""

import time

import paddle
import pytest

from paddle_trainer.analysis.step_totals import WARM_UP_STEPS
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace.records import Busy
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding
from tests.fitting import cases
from tests.support import models, stack
from tests.support.modes import Mode
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer, records

USUAL, SLOW = 0.04, 0.6  # seconds in a step
SLOW_STAGE = 2  # alone in its stage, a rank must work twice as long as the others, however slow the machine
STEPS = 8


def slow_down(trainer, layer, slow_phase, slow_rank, slow=SLOW):
    def delay(phase, calls):
        seconds = USUAL + (slow if (phase, paddle.distributed.get_rank()) == (slow_phase, slow_rank) else 0)
        # The rule leaves the warm-up out, so it need not be slow.
        return lambda *_: time.sleep(seconds / calls * (trainer.state.global_step >= WARM_UP_STEPS))

    args = trainer.args
    batches = args.gradient_accumulation_steps
    passes = batches * (2 if args.micro_batch_size else 1)
    in_forward, in_backward = (delay(phase, passes) for phase in ("forward", "backward"))
    in_data, batches_of = delay("data", batches), trainer.get_train_dataloader

    run_backward = paddle.base.core.eager.run_backward

    def slow_backward(*arguments):
        in_backward()
        run_backward(*arguments)

    class Slowed(paddle.io.DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                in_data()
                yield batch

    def loader():
        made = batches_of()
        made.__class__ = Slowed
        return made

    layer.register_forward_post_hook(in_forward)
    paddle.base.core.eager.run_backward = slow_backward
    trainer.get_train_dataloader = loader


def train(output_dir, mode, slow_phase, slow_rank, **arguments):
    trainer = mode.trainer(output_dir, max_steps=STEPS, **arguments)
    if trainer.args.micro_batch_size:
        cases.as_if_upstreams()  # the hook that slows it would keep batches whole
    layer = next(layer for name, layer in trainer.model.named_sublayers() if name.endswith(".mlp"))
    slow_down(trainer, layer, slow_phase, slow_rank, SLOW_STAGE if mode.layout == "pipeline" else SLOW)
    trainer.train()


def verdict(folder):
    found = [(each.rank, each.evidence["phase"]) for each in summarize(folder).findings if each.id == "straggler"]
    assert len(records(next(folder.glob("trace/*rank0.jsonl")), Busy)) == STEPS - WARM_UP_STEPS
    return found


def case(layout, phase, rank, precision="fp32", quick=False, **arguments):
    name = "-".join([layout, str(phase), *arguments])
    marks = () if quick else pytest.mark.slow
    return pytest.param(Mode(layout, precision), phase, rank, arguments, id=name, marks=marks)


@pytest.mark.parametrize(
    ("mode", "phase", "rank", "arguments"),
    [
        case("data", "backward", 1, quick=True),
        case("data", "forward", 0, micro_batch_size=2, quick=True),
        case("data", "backward", 1, memory_budget="1GiB"),
        case("data", "data", 0, "bf16-O2-master-grad"),
        case("data", None, None, micro_batch_size=2),
        case("stage1", "backward", 0),
        case("stage1", None, None),
        case("stage2", "backward", 1, "fp16-O2"),
        case("stage2", "forward", 0, micro_batch_size=2),
        case("stage2", None, None),
        case("stage3", "forward", 1),
        case("stage3", "backward", 0, quick=True),
        case("stage3", None, None),
        case("tensor", "forward", 0),
        case("tensor", "backward", 1, micro_batch_size=2),
        case("tensor", "data", 1),
        case("tensor", None, None),
        case("pipeline", "forward", 1),
        case("pipeline", "backward", 0),
        case("pipeline", "data", 1),
        case("pipeline", None, None, quick=True),
        case("mixed", "backward", 2),
        case("mixed", None, None),
        case("tensor-stage1", "forward", 3),
    ],
)
def test_the_slow_rank_is_named_and_no_other(start_on_device, tmp_path, mode, phase, rank, arguments):
    mode.run(start_on_device, train, tmp_path, phase, rank, **arguments)
    assert verdict(tmp_path) == ([(rank, phase)] if phase else [])


def train_in_buckets(output_dir, traced):
    """Over gloo a rank waits as each bucket of gradients fills, long before its backward is through."""
    model = models.Mlp(hidden=MIB // 32, classes=16)
    trainer = make_trainer(output_dir, model, max_steps=STEPS, skip_memory_metrics=not traced)
    trainer.model_wrapped = paddle.DataParallel(model, comm_buffer_size=1, last_comm_buffer_size=1)
    before = dict(vars(paddle.base.core.ProcessGroup))
    slow_down(trainer, model.head, "backward" if traced else None, 1)
    trainer.train()
    assert dict(vars(paddle.base.core.ProcessGroup)) == before
    return [value.tobytes() for value in models.weights(model).values()]


@stack.needs_paddlenlp
def test_waits_in_the_middle_of_backward_are_seen_and_change_nothing(start_child, tmp_path):
    traced, plain = (run_ranks(start_child, train_in_buckets, tmp_path, traced) for traced in (True, False))
    assert verdict(tmp_path) == [(1, "backward")] and traced == plain
    assert finding(summarize(tmp_path), "straggler").evidence["share"] < 1
