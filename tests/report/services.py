"""Writes runs of predictors whose every figure is known."""

import re

from msgspec.structs import replace

from paddle_trainer.trace import records
from paddle_trainer.trace.records import Calls, Level, ModelCall, Predictor, SizedCall, Spread, TopCall, Usage
from paddle_trainer.units import GIB, MIB, MILLISECOND, SECOND
from tests.report import runs

CALL = 10 * MILLISECOND
PEAK = 90 * MIB
PHOTO = (1, 3, 300, 400)
OF_TRAINING = re.compile(r"step|forward|backward|batch|loss|optimizer|gradient", re.IGNORECASE)
NO_MODEL = records.Model(name="", parameters=0, trainable_parameters=0, parameter_bytes=0)


def predictor(name="det", time=CALL, need=80 * MIB, **changes):
    usual = Predictor(
        name=name,
        is_layer=False,
        calls=1000,
        distinct_shapes=3,
        wall=1000 * time,
        usual_shapes=((1, 3, 40, 60),),
        spread=Spread(time // 2, time, 2 * time, 3 * time, 20 * time),
        stretches=[5 * time, *[time] * 14],
        peak=ModelCall(number=71, shapes=(PHOTO,), bytes=need),
        by_size=[SizedCall(7200, (1, 3, 40, 60), 1, need // 50), SizedCall(360_000, PHOTO, 71, need)],
    )
    return replace(usual, **changes)


def level(calls, at, rss=GIB, tensor_peak=20 * MIB, reserved=None):
    unused = dict.fromkeys(Level.__struct_fields__, 0) | {"heap_used": None, "heap_free": None}
    sizes = {"rss": rss, "rss_peak": rss + MIB, "tensors": 10 * MIB, "tensor_peak": tensor_peak, "reserved": reserved}
    return Level(**unused | sizes | {"calls": calls, "at": at})


def calls(*predictors, peak=PEAK, overlaps=False, reserved=None, **changes):
    """A hundred calls a second, of which the first predictor's 71st has the peak."""
    predictors = predictors or [predictor()]
    count = sum(each.calls for each in predictors)
    numbers = sorted({min(number, count) for number in (1, 2, 70, 71, 200, count - 10, count)})
    levels = [level(n, n * CALL, tensor_peak=peak if n == 71 else 20 * MIB, reserved=reserved) for n in numbers]
    top = TopCall(predictor=predictors[0].name, call=predictors[0].peak, bytes=peak, overlaps=overlaps)
    return replace(Calls(at=count * CALL, predictors=list(predictors), levels=levels, top=top), **changes)


def failed_call(name="det"):
    failure = records.Failure(at=SECOND, stage="test", step=0, phase="forward", error="E", cause="out_of_memory")
    return records.FailedCall(predictor=name, call=ModelCall(number=99, shapes=(PHOTO,)), failure=failure, count=1)


def serving(record):
    """The records of a finished run."""
    rss, tensors = Usage(GIB, GIB + MIB), Usage(10 * MIB, record.top.bytes)
    end = records.StageEnd(at=record.at, stage="test", step=0, wall=record.at, rss=rss, tensors=tensors)
    return [records.StageStart(at=0, stage="test", step=0), record, end]


def write(folder, run, **header):
    return runs.write(folder, run, **{"model": NO_MODEL, "arguments": {}, "has_trainer": False} | header)
