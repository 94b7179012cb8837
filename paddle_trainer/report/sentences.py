"""What the summary, `watch` and the page say alike about a run."""

from collections.abc import Sequence

from msgspec.structs import asdict

from paddle_trainer.analysis.figures import Finding, HighestPeak, Outcome, Place, Summary
from paddle_trainer.analysis.wording import Message, describe_shape, in_words, printable, say, say_all
from paddle_trainer.analysis.wording.phrases import describe_place
from paddle_trainer.units import format_bytes, format_seconds

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}
_MOST_NAMES = 3


def listed(*facts: object) -> str:
    """Join facts with commas, leaving out those that are empty, None, 0 or False."""
    return ", ".join(str(fact) for fact in facts if fact)


def describe_model(summary: Summary) -> str:
    if summary.is_of_calls and len(summary.predictors) > _MOST_NAMES:
        return f"{len(summary.predictors)} predictors"
    return printable(summary.settings.model.name)


def describe_call(predictor: str, number: int) -> str:
    return say(Message("call_oom.call", number=number, name=printable(predictor)))


def describe_moment(summary: Summary, moment: Place | HighestPeak) -> str:
    """Say where in the run something happened, by its step or by its call."""
    stage, phase = moment.stage or "", moment.phase or ""
    if moment.predictor is not None and moment.call:
        return describe_call(moment.predictor, moment.call)
    if summary.is_of_calls:
        return describe_place_among_calls(stage, phase)
    return describe_place(stage, moment.step or 0, phase)


def describe_place_among_calls(stage: str, phase: str) -> str:
    """Calls have no steps, and no phase but the wait for a loader."""
    if stage == "init" or phase == "data":
        return describe_place(stage, 0, phase)
    return say(Message("place.predicting"))


def describe_batch(summary: Summary, shape: tuple[int, ...] | None) -> str | None:
    if not shape:
        return None
    return f"{'input' if summary.is_of_calls else 'batch'} {describe_shape(shape)}"


def describe_peak_moment(summary: Summary) -> str:
    """Say where the tensors peaked. If calls overlapped then, no one call is to blame."""
    moment = describe_moment(summary, summary.peak)
    if summary.peak.overlaps:
        return f"{moment}, overlapping other calls"
    return moment


def describe_measured_pass(summary: Summary) -> str:
    """Say which pass the layers and lines are of, as in "at step 7, batch 8 x 512"."""
    place = f"at step {summary.layer_step:,}"
    if summary.layer_stage != "train":
        place = "in evaluation" if summary.layer_stage == "eval" else "in prediction"
        if summary.layer_step:
            place += f" after step {summary.layer_step:,}"
    batch = describe_batch(summary, summary.layer_batch_shape)
    return listed(place, batch, summary.layers_cut_short and "up to the OOM")


def describe_status(outcome: Outcome) -> str:
    if outcome.status_doubt:
        return "unknown"
    return in_words(outcome.status)


def describe_ending(summary: Summary) -> str:
    """Say how the run ended, or that it has not, and where."""
    if summary.status == "finished":
        return "finished"
    last, words = summary.last, describe_status(summary)
    if summary.cause:
        words += f" ({summary.cause})"
    if summary.status_doubt:
        words += "; last seen"
    words += f" {describe_moment(summary, last)}"
    if summary.world_size > 1 and summary.first_failed_rank is not None:
        words += f"; rank {summary.first_failed_rank} failed first"
    if last.seconds_ago is not None and not summary.status_doubt:
        words += f"; last moved {format_seconds(last.seconds_ago)} ago"
    return words


def describe_offload(summary: Summary) -> str | None:
    moved = summary.offload
    sizes = {"activations": moved.activation_bytes, "optimizer state": moved.optimizer_bytes}
    parts = [f"{format_bytes(size)} of {name}" for name, size in sizes.items() if size]
    if not parts:
        return None
    return f"up to {' and '.join(parts)} in a step, in {format_seconds(moved.seconds)}"


def describe_finding(finding: Finding) -> str:
    if finding.rank is None:
        return f"{finding.id}: {finding.message}"
    return f"{finding.id}, rank {finding.rank}: {finding.message}"


def advice_after(earlier: Sequence[Finding], finding: Finding) -> str:
    """Give a finding's advice, and refer to what an earlier one gave. One cause can raise several findings."""
    sentences = []
    for remedy in finding.remedies:
        source = next((other for other in earlier if remedy in other.remedies), None)
        if source:
            sentences.append(say(Message("same_advice", finding=in_words(source.id))))
        else:
            sentences.append(remedy.text)
    return say_all(list(dict.fromkeys(sentences)))


def seconds_by_phase(summary: Summary) -> dict[str, float]:
    """Return the time in steps by each phase's label. It is empty if none was timed."""
    if summary.time is None:
        return {}
    spent: dict[str, float] = asdict(summary.time)
    if not sum(spent.values()):
        return {}
    if summary.steps.merged:
        passes = spent.pop("forward") + spent.pop("backward")
        return {"data": spent["data"], "fwd+backward": passes} | spent
    return spent
