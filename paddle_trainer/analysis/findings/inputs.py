"""Says which input is to blame for a peak, an OOM or a kill, and advises a limit for it."""

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.findings.diagnosis import Advice, EvidenceByName
from paddle_trainer.analysis.usual_shapes import times_the_usual
from paddle_trainer.analysis.wording import Message
from paddle_trainer.trace.records import UnusualField

_ROUNDED_FROM = 30  # times the usual, which is itself only a typical size


def input_sentence(field: UnusualField | None) -> Message | None:
    if field is None:
        return None
    times = times_the_usual(field)
    if times >= _ROUNDED_FROM:
        times = 5 * round(times / 5)
    return Message("unusual_input", name=field.name, shape=field.shape, times=round(times), usual=field.usual)


def input_advice(field: UnusualField) -> Advice:
    return Advice("limit_input", figures={"name": field.name, "shape": field.ordinary})


def input_evidence(field: UnusualField | None) -> EvidenceByName:
    if field is None:
        return {}
    return {
        "input": field.name,
        "input_shape": field.shape,
        "usual_shape": field.usual,
        "times_usual": round(times_the_usual(field), 1),
        "ordinary_shape": field.ordinary,
    }


def with_input_advice(digest: Digest, field: UnusualField | None, advice: list[Advice]) -> list[Advice]:
    """Put the limit first, as no other remedy is sure to make up for so much. A Trainer's levers do for long texts."""
    if field is None:
        return advice
    advice = [each for each in advice if each.kind not in ("shorten_rows", "smaller_inputs", "smaller_model")]
    if digest.header.has_trainer and digest.steps.tokens:
        return [*advice, input_advice(field)]
    return [input_advice(field), *advice]


def input_at_peak(digest: Digest) -> UnusualField | None:
    """Return the unusual field of the pass that had the run's tensor peak."""
    peak = digest.highest_peak()
    if peak is None or peak.stage not in digest.inputs:
        return None
    inputs = digest.inputs[peak.stage]
    if inputs.peak < peak.bytes:  # it has been outdone since
        return None
    return inputs.at_peak
