"""Writes runs whose every figure is known, as long or as odd as a test needs."""

import msgspec
from msgspec.structs import replace

from paddle_trainer.host.processes import this_process
from paddle_trainer.trace import records
from paddle_trainer.trace.records import Breakdown, Phases, Usage
from paddle_trainer.units import GIB, MIB, MILLISECOND

PEAK = 400 * MIB
RSS = GIB
STEP = 100 * MILLISECOND
LAYERS = {  # name: type, own activations, all activations in MiB
    "": ("Net", 0, 100),
    "blocks": ("LayerList", 0, 80),
    **{f"blocks.{n}": ("Block", 10, 40) for n in range(2)},
    **{f"blocks.{n}.attention": ("Attention", 30, 30) for n in range(2)},
    "head": ("Linear", 20, 20),
}


def header(**changes):
    usual = records.Header(
        format=records.FORMAT,
        version=records.VERSION,
        run="generated",
        rank=0,
        world_size=1,
        started=1_700_000_000 * 10**9,
        process=records.Process(host="node", pid=1, started=1, boot="another"),
        software={"paddle": "3.3.1"},
        device="cpu",
        model=records.Model(
            name="Net", parameters=1000, trainable_parameters=1000, parameter_bytes=4000, splits_loss=True
        ),
        arguments={"per_device_train_batch_size": 4},
        limits=[records.Limit(kind="cgroup", bytes=16 * GIB, taken=GIB)],
        sources={"process": "exact", "tensors": "exact", "timing": "exact"},
    )
    return replace(usual, **changes)


def dead_process():
    """One of this host, whose number another process now has."""
    process = this_process()
    return replace(process, started=process.started - 1)


def phases(wall):
    tenth = wall // 10
    return Phases(tenth, 3 * tenth, 4 * tenth, tenth, wall - 9 * tenth)


def peak_record(step, size):
    parts = Breakdown(50 * MIB, 50 * MIB, 100 * MIB, size - 200 * MIB, 0, 0, 0)
    return records.Peak(stage="train", step=step, phase="backward", bytes=size, parts=parts, shape=(4, 128))


def layer_records(step, layers):
    for name, (kind, own, total) in layers.items():
        yield records.Layer(
            step=step,
            name=name,
            type=kind,
            calls=int(kind != "LayerList"),
            own_activations=own * MIB,
            activations=total * MIB,
            parameter_bytes=MIB,  # as if all shared one weight
            forward_time=total * MILLISECOND,
        )


def training(walls=(STEP,) * 20, *, peak=PEAK, rss=RSS, spikes=None, layers=LAYERS, layer_step=2, eval_every=None):
    """The records of a finished run. `spikes` gives some steps a peak of their own. A size of None is unmeasured."""
    yield records.StageStart(at=0, stage="train", step=0)
    at = highest = number = 0
    resident = rss and Usage(rss, rss)
    for number, wall in enumerate(walls, 1):
        size, at = (spikes or {}).get(number, peak), at + wall
        if size and size > highest:
            yield peak_record(number, highest := size)
        if number == layer_step:
            yield from layer_records(number, layers)
        peaks, live = size and Phases(200 * MIB, 200 * MIB, size, 200 * MIB, 200 * MIB), size and 200 * MIB
        yield records.Step(step=number, at=at, times=phases(wall), peaks=peaks, live=live, rss=resident, shape=(4, 128))
        if eval_every and number % eval_every == 0:
            yield records.StageStart(at=at, stage="eval", step=number)
            at += 5 * STEP
            tensors = Usage(200 * MIB, 250 * MIB)
            yield records.StageEnd(at=at, stage="eval", step=number, wall=5 * STEP, tensors=tensors, rss=resident)
    yield records.StageEnd(at=at, stage="train", step=number, wall=at, rss=resident)


def unfinished(run, cause=None):
    """The same run, killed after its last step or failing there."""
    *body, end = run
    if cause is None:
        return [records.Position(at=end.at + STEP, stage="train", step=end.step + 1, phase="backward"), *body]
    failure = records.Failure(at=end.at, stage="train", step=end.step + 1, phase="forward", error="Error", cause=cause)
    return [*body, failure, end]


def timed_late(run, lag=2):
    """The same run on a GPU: a step has only its wall time, and its phases follow `lag` steps later."""
    waiting = []
    for record in run:
        if isinstance(record, records.Step):
            waiting.append(records.Timing(step=record.step, times=record.times))
            yield replace(record, times=None, wall=sum(msgspec.structs.astuple(record.times)))
            if len(waiting) > lag:
                yield waiting.pop(0)
        else:
            yield record
    yield from waiting


def write(folder, run=None, /, **changes):
    """Returns the folder. Keywords change the header."""
    first = header(**changes)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"generated.rank{first.rank}.jsonl").open("wb") as file:
        file.write(msgspec.json.encode(first) + b"\n")
        file.writelines(msgspec.json.encode(record) + b"\n" for record in (training() if run is None else run))
    return folder
