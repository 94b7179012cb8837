"""Says which input is to blame for a peak, an OOM or a kill, and advises a limit for it."""

from dataclasses import replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.findings.diagnosis import Advice, EvidenceByName
from paddle_trainer.analysis.findings.lengths import cap_length
from paddle_trainer.analysis.usual_shapes import times_the_usual
from paddle_trainer.analysis.wording import Message
from paddle_trainer.analysis.wording.toolkits import toolkit_in_charge
from paddle_trainer.trace.records import UnusualField

_SAID_BETTER_BY_A_LIMIT = ("shorten_rows", "smaller_inputs", "smaller_model")
_NEARLY = 0.9  # the peak may come just after the pass, as the next batch arrives beside its outputs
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
    if toolkit_in_charge(digest.header.software) and advice and "eval_size" in advice[0].settings:
        return [advice[0], input_advice(field), *advice[1:]]  # it is such a limit, by the toolkit's own key
    if not (digest.header.has_trainer and digest.steps.tokens):
        return [input_advice(field), *(each for each in advice if each.kind not in _SAID_BETTER_BY_A_LIMIT)]
    if any(each.kind == "shorten_rows" for each in advice):
        return advice
    by_setting = cap_length(digest, field.ordinary) if field.name == "input_ids" else None
    return [*advice, replace(input_advice(field), by_setting=by_setting)]


def input_at_peak(digest: Digest) -> UnusualField | None:
    """Return the unusual field of the pass that had the run's tensor peak."""
    peak = digest.highest_peak()
    if peak is None or peak.stage not in digest.inputs:
        return None
    inputs = digest.inputs[peak.stage]
    if inputs.peak < _NEARLY * peak.bytes:
        return None
    return inputs.at_peak


def input_when_killed(digest: Digest, stage: str) -> UnusualField | None:
    inputs = digest.inputs.get(stage)
    return inputs.running if inputs else None
