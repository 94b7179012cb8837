"""Checks that a budget holds where no forecast can help. From the repository's root:

    python -m benchmarks.cap [quarter] [changes] [--first SEED] [--count N]

`quarter` trains a user's model with a contrastive loss in a quarter of the room that its activations need. `changes`
trains seeded random jobs that need more memory from some step on. Seeds below 2000 served to develop the cap, so those
that it runs by default did not.
"""

import logging
import statistics
import sys
import time

import numpy as np
import paddle

from benchmarks.runners import open_runners, parser_of
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.host.resident import resident_bytes, trim_heap
from paddle_trainer.units import format_bytes
from tests.planning.changing import ChangingJob, Contrastive
from tests.support import device, models
from tests.support.training import callback, make_trainer

STEPS = 6


def train_contrastive(budget=None):
    """Also measures what the process or the device holds between steps, and at its peak."""
    model, ends = Contrastive(words=2000, width=128, layers=24), []
    arguments = {"per_device_train_batch_size": 32, "max_steps": STEPS, "trace_layer_step": 0}
    arguments |= {"memory_budget": f"{budget}B"} if budget else {}
    rows, clock = models.causal_rows(32 * STEPS, 128), callback(on_step_end=lambda *_, **__: ends.append(time.time()))
    if budget and paddle.get_device() != "cpu":
        device.set_device_capacity(budget)
    make_trainer("output", model, rows, callbacks=[clock], **arguments).train()
    summary, recorder = summarize("output/trace"), get_recorder()
    trim_heap()
    return {
        "weights": models.weights(model),
        "seconds": statistics.median(np.diff(ends)),
        "summary": summary,
        "steady": resident_bytes() if recorder.device.is_cpu else recorder.live_bytes(),
        "peak": summary.peak.rss_bytes if recorder.device.is_cpu else device.most_taken(),
    }


def quarter(runners, _options):
    print("\nA user's contrastive model, with a quarter of the room that its activations need.")
    met = True
    for name, run in runners.items():
        roomy = run(train_contrastive)
        activations = roomy["summary"].breakdown.activations
        budget = roomy["steady"] + activations // 4
        tight = run(train_contrastive, budget)
        moved = tight["summary"].offload
        is_identical = all(np.array_equal(tight["weights"][key], each) for key, each in roomy["weights"].items())
        print(f"  {name}: {format_bytes(activations)} of activations, under {format_bytes(budget)} in all")
        print(
            f"    peak {format_bytes(tight['peak'])} for {format_bytes(roomy['peak'])}; bit-identical: {is_identical}"
        )
        print(f"    {tight['seconds'] / roomy['seconds']:.2f} times the step of {roomy['seconds']:.2f} s")
        print(f"    moved {format_bytes(moved.activation_bytes)} in a step, in {moved.seconds:.2f} s", flush=True)
        met &= is_identical and tight["peak"] <= budget
    return met


def train_changing(job, way):
    """The most that was reserved, as a share of the budget, or else the error's text."""
    logging.getLogger("paddle_trainer").setLevel("ERROR")
    model = job.model()
    budget = job.budget(model)
    trainer = job.trainer(model, **{} if way == "no budget" else {"memory_budget": f"{budget}B"})
    if way == "the device":
        device.set_device_capacity(budget)
    try:
        trainer.train()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return str(error)
    return device.most_taken() / budget


def changes(runners, options):
    print("\nJobs that change midway. Target: each stays under its budget, or its error blames one operator.")
    run, held, blamed, needed = runners[device.NAME], 0, 0, 0
    for seed in range(options.first, options.first + options.count):
        # Only on a larger device could a job exceed its budget and go on.
        job, way = ChangingJob.draw(seed), ("the device", "part of the device")[seed // 6 % 2]
        plain, share = run(train_changing, job, "no budget"), run(train_changing, job, way)
        needed += plain > 1
        if isinstance(share, str):
            blamed += "one operator's own tensors" in share
            text = f"STOPPED: {share[-600:]}"
        else:
            held += share <= 1
            text = f"{share:.0%}{'' if share <= 1 else ' EXCEEDED'}"
        print(f"  {seed} {job}, on {way}: {plain:.0%} of the budget without it, {text}", flush=True)
    print(f"Of {options.count}, {needed} exceed it on their own. {held} stayed under it; {blamed} blamed an operator.")
    return held + blamed == options.count


PARTS = {"quarter": quarter, "changes": changes}


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--first", type=int, default=2000, metavar="SEED")
    parser.add_argument("--count", type=int, default=50, metavar="N")
    options = parser.parse_args()
    with open_runners() as runners:
        results = [part(runners, options) for part in options.parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import cap

    sys.exit(cap.main())
