"""Names the call and the input behind a peak, an OOM or a kill, and advises in the terms of a program that predicts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import RankSummary
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.findings.inputs import input_advice, input_evidence, input_sentence
from paddle_trainer.analysis.headroom import ceiling, tightest
from paddle_trainer.analysis.usual_shapes import times_the_usual
from paddle_trainer.analysis.wording import Message
from paddle_trainer.protocols import Shape
from paddle_trainer.trace.frames import users_line
from paddle_trainer.trace.records import Calls, FailedCall, Predictor, UnusualField

_ABOUT_A_LACK = ("out_of_memory", "killed", "near_limit")
_ABOUT_PARTS = ("dominant_part", "fragmentation")
_UNUSUAL = 4  # times the usual
_IMAGE_AXES = 4
_MULTIPLE_OF_SIDE = 32


def out_of_memory_in_a_call(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Explain the latest call that ran out of memory, whether or not the program went on."""
    calls = digest.calls
    if calls is None or calls.out_of_memory is None:
        return
    failed = calls.out_of_memory
    failure = failed.failure
    line = users_line(failure.stack)
    limit = tightest(failure.limits, on_device=failure.on_device)
    facts = [
        Message("call_oom.call", number=failed.call.number, name=failed.predictor),
        Message("oom.layer", layer=failure.layer) if failure.layer else None,
        Message("oom.line", line=line) if line else None,
        Message("call_oom.inputs", shapes=list(map(_shape_phrase, failed.call.shapes))) if failed.call.shapes else None,
        Message("oom.request", size=failure.requested) if failure.requested else None,
    ]
    sentences = [
        Message("oom.device" if failure.on_device else "oom.host", device=digest.header.device, facts=facts),
        input_sentence(failed.unusual),
        Message("call_oom.overlaps") if failed.overlaps else None,
        Message("oom.limit", limit=limit.bytes, kind=limit.kind) if limit else None,
    ]
    has_gone_on = not digest.has_died_in_a_call
    if has_gone_on:
        sentences.append(Message("call_oom.caught", count=failed.count))
    evidence: EvidenceByName = {
        "memory": "device" if failure.on_device else "host",
        "predictor": failed.predictor,
        "call": failed.call.number,
        "failed_calls": failed.count,
        "layer": failure.layer,
        "requested_bytes": failure.requested,
        "limit_bytes": limit.bytes if limit else None,
        "line": f"{line.file}:{line.line}" if line else None,
        **input_evidence(failed.unusual),
    }
    yield Diagnosis("out_of_memory", "error", sentences, _ways_to_fit(calls, failed), evidence)


def _shape_phrase(shape: tuple[int, ...]) -> Message:
    return Message("shape", shape=shape)


def _ways_to_fit(calls: Calls, failed: FailedCall) -> list[Advice]:
    predictor = _predictor(calls, failed.predictor)
    advice = [smaller_input(predictor, failed.call.shapes, failed.unusual)]
    if failed.unusual:
        return advice
    if failed.overlaps:
        return [Advice("fewer_threads"), *advice]
    room = ceiling(failed.failure.limits, on_device=failed.failure.on_device)
    has_never_fitted = predictor is not None and predictor.calls == predictor.failed
    weights = (failed.tensors or 0) - (failed.call.bytes or 0)
    if has_never_fitted and room and 2 * weights > room:
        advice.append(Advice("smaller_model.to_predict", figures={"size": weights}))
    return advice


def _predictor(calls: Calls, name: str | None) -> Predictor | None:
    return next((predictor for predictor in calls.predictors if predictor.name == name), None)


def smaller_input(predictor: Predictor | None, shapes: Sequence[Shape], unusual: UnusualField | None) -> Advice:
    """Advise a size that has run or, if no input was unusual, the surest one. Toolkits have keys for Inference only."""
    has_keys = predictor is not None and not predictor.is_layer
    if unusual:
        return (has_keys and _setting_for(unusual)) or input_advice(unusual)
    shape = max(shapes, key=math.prod, default=())
    if len(shape) > 1 and shape[0] > 1:
        return Advice("least_memory", {"inference_batch_size": 1}) if has_keys else Advice("one_at_a_time")
    if has_keys and len(shape) == _IMAGE_AXES and min(shape[2:]) > 2 * _MULTIPLE_OF_SIDE:
        side = max(shape[2:]) // 2 // _MULTIPLE_OF_SIDE * _MULTIPLE_OF_SIDE
        return Advice("quarter_of_image", {"input_side": side})
    return Advice("smaller_inputs")


def _setting_for(field: UnusualField) -> Advice | None:
    shape, ordinary = field.shape, field.ordinary
    if len(shape) == len(ordinary) and shape[1:] == ordinary[1:]:
        return Advice("limit_call", {"inference_batch_size": ordinary[0]})
    is_image = len(shape) == len(ordinary) == _IMAGE_AXES and shape[:2] == ordinary[:2]
    if is_image and shape[2] > ordinary[2] and shape[3] > ordinary[3]:  # a line of text is only ever wider
        return Advice("limit_call", {"input_side": max(ordinary[2:])})
    return None


def unusual_call(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find the predictors whose peak came with an unusual input. Where a pass was followed, `dominant_part` says so."""
    if digest.service is None or digest.sees_into_calls or rank.status == "out_of_memory":
        return
    for predictor in digest.service.predictors:
        peak, unusual = predictor.peak, predictor.unusual
        if peak and unusual:
            sentences = [
                Message("unusual_call", name=predictor.name, number=peak.number, size=peak.bytes),
                input_sentence(unusual),
            ]
            evidence = {"predictor": predictor.name, "call": peak.number, **input_evidence(unusual)}
            yield Diagnosis(
                "unusual_input", "info", sentences, [smaller_input(predictor, peak.shapes, unusual)], evidence
            )


def in_terms_of_calls(digest: Digest, rank: RankSummary, diagnoses: list[Diagnosis]) -> list[Diagnosis]:
    """Correct what the rules for passes say of a service. They know neither its calls nor its leaks."""
    leak = next((each for each in diagnoses if "bytes_per_call" in each.evidence), None)
    corrected = []
    for diagnosis in diagnoses:
        is_of_a_call = "predictor" in diagnosis.evidence
        if diagnosis.id == "out_of_memory" and digest.has_died_in_a_call and not is_of_a_call:
            continue
        if diagnosis.id in _ABOUT_PARTS and (leak or not digest.sees_into_calls):
            continue
        corrected.append(_of_a_lack(digest, rank, diagnosis, leak) if diagnosis.id in _ABOUT_A_LACK else diagnosis)
    return corrected


def _of_a_lack(digest: Digest, rank: RankSummary, diagnosis: Diagnosis, leak: Diagnosis | None) -> Diagnosis:
    assert digest.service
    sentences, advice = list(diagnosis.sentences), list(diagnosis.advice)
    blames_memory = diagnosis.id != "killed" or any(each.kind == "more_memory" for each in advice)
    running = _running_call(digest) if diagnosis.id == "killed" else None
    if running:
        sentences.insert(1, running[0])
    if not blames_memory or "input" in diagnosis.evidence:
        return replace(diagnosis, sentences=sentences)
    if running and running[1]:
        advice = [smaller_input(_predictor(digest.service, rank.last.predictor), (), running[1])]
    elif leak:
        sentences.append(Message("call_oom.growing"))
        advice = list(leak.advice)
    elif not digest.sees_into_calls and "predictor" not in diagnosis.evidence:
        advice = [*_smaller_peak(digest.service, diagnosis), *(each for each in advice if each.kind == "more_memory")]
    return replace(diagnosis, sentences=sentences, advice=advice or [Advice("more_memory")])


def _smaller_peak(calls: Calls, diagnosis: Diagnosis) -> list[Advice]:
    """Advise on the call that needed most, unless memory ran out between calls."""
    predictor = _predictor(calls, calls.top.predictor if calls.top else None)
    if predictor is None or predictor.peak is None or diagnosis.id == "out_of_memory":
        return []
    return [smaller_input(predictor, predictor.peak.shapes, predictor.unusual)]


def _running_call(digest: Digest) -> tuple[Message, UnusualField | None] | None:
    """Describe the call in which the process died, if its input was large enough to be on record."""
    position = digest.position
    if not (position and position.call and position.shape and digest.service):
        return None
    predictor = _predictor(digest.service, position.predictor)
    usual = max(predictor.usual_shapes, key=math.prod, default=()) if predictor else ()
    field = times = None
    if usual and math.prod(position.shape) >= _UNUSUAL * math.prod(usual):
        field = UnusualField(name="input", shape=position.shape, usual=usual, ordinary=usual)
        times = Message("call_killed.usual", times=round(times_the_usual(field)))
    sentence = Message("call_killed", number=position.call, name=position.predictor, shape=position.shape, usual=times)
    return sentence, field
