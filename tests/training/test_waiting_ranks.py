"""Real ranks whose collectives return at once, as NCCL's do, and real ranks that wait for a busy one."""

import time

import paddle
import pytest

from paddle_trainer import Tracer
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace.reader import find_run
from paddle_trainer.trace.records import Stall
from tests.analysis import test_stragglers as stragglers
from tests.analysis.helpers import alarms, finding, logged
from tests.session import loops
from tests.support import device, stack
from tests.support.modes import Mode
from tests.support.ranks import start_ranks
from tests.training.test_stalls import WAIT, hang, line_of, on_call, stall_in

slow = pytest.mark.slow


class Rows(loops.Images):
    def __init__(self, trouble):
        super().__init__(10 * loops.ROWS)
        self.trouble = trouble

    def __getitem__(self, index):
        if index == 4 * loops.ROWS and self.trouble:
            self.trouble()
        return super().__getitem__(index)


def evaluate(model, image, folder):
    model.eval()
    with paddle.no_grad():
        while not (folder / "go on").exists():
            model(image)
            time.sleep(0.1)
    model.train()


def save_and_upload(model, image, folder):
    paddle.save(model.state_dict(), str(folder / "weights"))
    while not (folder / "go on").exists():
        time.sleep(0.1)


def train(folder, read, place=None, aside=None, is_shared=True):
    """Rank 1 hangs at `place` in step 5, or does `aside` after step 4. The ranks sum up their loss as they go."""
    if paddle.get_device() != "cpu":
        device.make_asynchronous()
    paddle.distributed.init_parallel_env()
    rank, model = paddle.distributed.get_rank(), loops.Net()
    place, aside = (place, aside) if rank == 1 else (None, None)
    if place == "forward":
        model.register_forward_post_hook(on_call(5, hang))
    elif place == "backward":
        model.parameters()[0].register_hook(on_call(5, hang))
    loader = paddle.io.DataLoader(Rows(hang if place == "data" else None), batch_size=loops.ROWS)
    with Tracer(folder if is_shared else folder / f"host{rank}", trace_stall_seconds=WAIT):
        optimizer = loops.adam(model)
        for step, (image, _) in enumerate(loader, 1):
            if (place, step) == ("loop", 5):
                hang()
            loss = model(image).mean()
            loops.update(optimizer, loss)
            total = loss.detach().clone()
            paddle.distributed.all_reduce(total)
            read(total)
            if aside and step == 4:
                aside(model, image, folder)


def item(tensor):
    return tensor.item()  # it keeps the GIL while it waits


def numpy(tensor):
    return tensor.numpy()


def add(tensor):
    return tensor + tensor  # nothing on the stack says that it waits


@pytest.mark.parametrize(
    ("place", "read"),
    [
        ("forward", numpy),
        ("loop", item),
        pytest.param("backward", add, marks=slow),
        pytest.param("data", item, marks=slow),
    ],
)
def test_the_stuck_rank_is_blamed_and_not_those_that_wait(start_on_device, tmp_path, place, read):
    children = start_ranks(start_on_device, train, tmp_path, read, place, world_size=3)
    stall = finding(stall_in(tmp_path, children[0], "; the other 2 wait for it"), "stall")
    assert stall.rank == 1 and stall.message.startswith(f"Rank 1 is stuck in {line_of(hang)} at step 5")
    children[1].wait_for_output("stall: ")
    assert not [line for child in children for line in logged(child.stderr, "stall") if line_of(hang) not in line]


def has_recorded_its_wait(folder):
    time.sleep(0.2)
    if not list(folder.glob("**/*.rank0.jsonl")):
        return False
    in_side_file = any("in item" in file.read_text() for file in folder.glob("**/*.rank0.stacks"))
    return in_side_file or any(isinstance(record, Stall) for record in find_run(folder)[0])


@pytest.mark.parametrize(
    ("start", "read", "aside", "is_shared"),
    [
        ("start_child", numpy, evaluate, True),
        ("start_on_device", item, save_and_upload, True),
        pytest.param("start_on_device", numpy, evaluate, False, marks=slow),
        pytest.param("start_child", numpy, save_and_upload, False, marks=slow),
    ],
)
def test_to_wait_for_a_rank_that_evaluates_or_saves_is_no_stall(request, tmp_path, start, read, aside, is_shared):
    children = start_ranks(request.getfixturevalue(start), train, tmp_path, read, None, aside, is_shared)
    children[0].wait_until(lambda: has_recorded_its_wait(tmp_path))
    time.sleep(WAIT)
    assert "stall" not in alarms(summarize(tmp_path))
    if not is_shared:
        stall = finding(summarize(tmp_path / "host0"), "stall")
        assert stall.severity == "info" and "Cannot tell why without the trace of 1 more rank" in stall.message
    (tmp_path / "go on").touch()
    for child in children:
        child.result()
        assert "stall" not in child.stderr.replace(str(tmp_path), "").replace("install", "")
    assert "stall" not in alarms(summarize(tmp_path))


def hang_in_a_trainer(output_dir, mode):
    device.make_asynchronous()
    trainer = mode.trainer(output_dir, max_steps=8, trace_stall_seconds=WAIT, gradient_accumulation_steps=2)
    if paddle.distributed.get_rank() == 1:
        layer = next(layer for name, layer in trainer.model.named_sublayers() if name.endswith(".mlp"))
        layer.register_forward_post_hook(on_call(8, hang))
    trainer.train()


@slow
@stack.needs_paddlenlp
@pytest.mark.parametrize("layout", ["data", "pipeline"])
def test_a_trainers_waiting_rank_is_never_blamed(start_on_device, tmp_path, layout):
    children = Mode(layout).start(start_on_device, hang_in_a_trainer, tmp_path)
    stall = finding(stall_in(tmp_path, children[0], line_of(hang)), "stall")
    assert stall.rank == 1 and "at step 4, in forward; rank 0 waits for it" in stall.message


def straggle(*arguments):
    device.make_asynchronous()
    stragglers.train(*arguments)


@slow
@stack.needs_paddlenlp
def test_a_straggler_is_named_and_not_the_rank_that_waits(start_on_device, tmp_path):
    Mode("data").run(start_on_device, straggle, tmp_path, "backward", 1)
    straggler = finding(summarize(tmp_path), "straggler")
    assert (straggler.rank, straggler.evidence["phase"]) == (1, "backward")
