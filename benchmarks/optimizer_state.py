"""A model of 1.5 times the device, beside upstream's Trainer. Exits 1 if a target is missed. From the root:

    python -m benchmarks.optimizer_state [trainer] [loop]

The model has SmolLM2-135M's shape, and its weights, gradients and Adam's state are 1.5 times the test device. Every run
has a fresh process and one thread. Times are the processor's. That device computes on the host, so they say little of
a GPU's.

The target is the roomy device's losses: to the bit where only bytes move, and to 1e-5 where a Trainer may also chunk
the loss. The tied embedding makes it a tight fit, as backward holds three more of its gradient. So
`offload_optimizer_state` by itself gets upstream's `release_grads`, which saves one.
"""

import contextlib
import hashlib
import itertools
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import paddle

from benchmarks.long_rows import SMOLLM2
from benchmarks.runners import open_runners, parser_of
from paddle_trainer import MemoryBudget
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.units import GIB, format_bytes
from tests.fitting.cases import messages
from tests.support import device, models, stack
from tests.support.training import callback, keep_logs, step_logs

STEPS, SAVED_STEP, LENGTH = 4, 2, 32
TIMES_THE_DEVICE = 1.5
COPIES_OF_THE_WEIGHTS = 4  # with the gradients and Adam's two moments
ROOMY = 8 * GIB
BUDGET = {"memory_budget": "100%"}
# The settings of each way, and by what share a loss may differ.
TRAINERS_WAYS = [
    ({"offload_optimizer_state": True, "release_grads": True}, 0),
    ({"auto_micro_batch": True}, 1e-5),
    (BUDGET, 1e-5),
]


class Run(NamedTuple):
    losses: list[float]
    weights: str  # a digest
    weight_bytes: int
    most_taken: int  # by the device's own count
    step_seconds: float
    retries: int


def digest(chunks):
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.hexdigest()


def measured(train, folder, layers, capacity, checkpoint=None, **settings):
    """Give the `Run`, or None if memory runs out."""
    device.set_device_capacity(capacity)
    said, ends = messages(), []
    model = models.llama(num_hidden_layers=layers, **SMOLLM2)
    rows = models.causal_rows(STEPS, LENGTH, vocabulary=SMOLLM2["vocab_size"])
    try:
        losses = train(model, rows, folder, checkpoint, lambda: ends.append(time.process_time()), **settings)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
    return Run(
        losses=losses,
        weights=digest(parameter.numpy().tobytes() for parameter in model.parameters()),
        weight_bytes=sum(4 * int(parameter.size) for parameter in model.parameters()),
        most_taken=device.most_taken(),
        step_seconds=min(end - start for start, end in itertools.pairwise(ends)),
        retries=sum("Trying again" in line for line in said),
    )


def with_a_trainer(model, rows, folder, checkpoint, end_step, **settings):
    """It takes our Trainer only for an argument of ours."""
    kind, make = (stack.Trainer, stack.arguments) if settings else (stack.StockTrainer, stack.stock_arguments)
    args = make(folder, max_steps=STEPS, per_device_train_batch_size=1, learning_rate=1e-4, **settings)
    logs = []

    def save_once(state, **_):
        end_step()
        trainer.control.should_save = state.global_step == SAVED_STEP

    trainer = kind(
        model, None, args, models.collate, rows, callbacks=[keep_logs(logs), callback(on_step_end=save_once)]
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return [log["loss"] for log in step_logs(logs)]


def with_a_loop(model, rows, folder, checkpoint, end_step, memory_budget=None):
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    adam = paddle.optimizer.AdamW(1e-4, parameters=model.parameters(), grad_clip=clip)
    losses = []
    with MemoryBudget(memory_budget) if memory_budget else contextlib.nullcontext():
        if checkpoint:
            model.set_state_dict(paddle.load(str(checkpoint / "model_state.pdparams")))
            adam.set_state_dict(paddle.load(str(checkpoint / "optimizer.pdopt")))
        for step in range(SAVED_STEP if checkpoint else 0, STEPS):
            batch = {name: paddle.to_tensor(array) for name, array in models.collate([rows[step]]).items()}
            loss = model(**batch)[0]
            loss.backward()
            adam.step()
            adam.clear_grad()
            losses.append(float(loss))
            end_step()
            if step + 1 == SAVED_STEP:
                paddle.save(model.state_dict(), str(checkpoint_in(folder) / "model_state.pdparams"))
                paddle.save(adam.state_dict(), str(checkpoint_in(folder) / "optimizer.pdopt"))
    return losses


def checkpoint_in(folder):
    return folder / f"checkpoint-{SAVED_STEP}"


def saved_state(folder):
    return digest([(checkpoint_in(folder) / "optimizer.pdopt").read_bytes()])


def compare(run, train, ways, layers, root):
    """Run the stock program on a roomy device and on a small one, and then each of our ways on the small one."""
    roomy = run(measured, train, root / "roomy", layers, ROOMY)
    capacity = int(COPIES_OF_THE_WEIGHTS * roomy.weight_bytes / TIMES_THE_DEVICE)
    print(f"  {format_bytes(roomy.weight_bytes)} of weights, on a device of {format_bytes(capacity)}")
    print(f"  stock, roomy: takes {format_bytes(roomy.most_taken)}, a step {roomy.step_seconds:.1f} s, {roomy.losses}")
    is_met = run(measured, train, root / "small", layers, capacity) is None
    print(f"  stock, small: {'runs out of memory' if is_met else 'trains'}", flush=True)
    for settings, tolerance in ways:
        folder = root / "ours"
        first = run(measured, train, folder, layers, capacity, **settings)
        resumed = first and run(measured, train, root / "again", layers, capacity, checkpoint_in(folder), **settings)
        if not resumed:
            print(f"  {settings}: runs out of memory as it {'resumes' if first else 'trains'}")
            is_met = False
            continue
        pairs = zip(first.losses + resumed.losses, roomy.losses + roomy.losses[SAVED_STEP:], strict=True)
        difference = max(abs(found / expected - 1) for found, expected in pairs)
        is_same = first.weights == resumed.weights == roomy.weights
        is_same &= saved_state(folder) == saved_state(root / "roomy")
        print(
            f"  {settings}: takes {format_bytes(first.most_taken)}, or {format_bytes(resumed.most_taken)} resumed, "
            f"with {first.retries} retries, and a step {first.step_seconds / roomy.step_seconds:.2f} times as long. "
            f"Losses differ by {difference:.0e}. Weights and saved state are {'' if is_same else 'not '}bit-identical.",
            flush=True,
        )
        is_met &= difference <= tolerance and (is_same or tolerance > 0)
        shutil.rmtree(folder)
    return is_met


def trainer(run, layers, root):
    print("\nUnder a Trainer")
    return compare(run, with_a_trainer, TRAINERS_WAYS, layers, root)


def loop(run, layers, root):
    print("\nIn a plain loop, inside MemoryBudget")
    return compare(run, with_a_loop, [(BUDGET, 0)], layers, root)


def main():
    parser = parser_of(__doc__, {"trainer": trainer, "loop": loop})
    parser.add_argument("--layers", type=int, default=30)
    options = parser.parse_args()
    are_met = []
    with open_runners() as runners:
        for part in options.parts:
            with tempfile.TemporaryDirectory() as root:
                are_met.append(part(runners[device.NAME], options.layers, Path(root)))
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import optimizer_state

    sys.exit(optimizer_state.main())
