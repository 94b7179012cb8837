"""What the summary, `watch` and the page say alike about a run."""

from collections.abc import Sequence

from msgspec.structs import asdict

from paddle_trainer.analysis.figures import Finding, HighestPeak, Outcome, Place, Summary
from paddle_trainer.analysis.wording import Message, describe_shape, printable, say, say_all
from paddle_trainer.analysis.wording.phrases import describe_place
from paddle_trainer.language import Phrase, joined, tr, tr_plural
from paddle_trainer.units import format_bytes

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}  # no message: rich's styles
SEVERITIES = {"error": Phrase("Error"), "warning": Phrase("Warning"), "info": Phrase("Info")}
_MOST_NAMES = 3
# Short enough for a column. The keys are statuses, phases, stages, parts of the peak and keys of a comparison.
_LABELS = {
    "running": Phrase("running"),
    "finished": Phrase("finished"),
    "failed": Phrase("failed"),
    "out_of_memory": Phrase("out of memory"),
    "killed": Phrase("killed"),
    "unknown": Phrase("unknown"),
    "stuck": Phrase("stuck"),
    "no_trace": Phrase("no trace"),
    "step": Phrase("step"),
    "data": Phrase("data"),
    "forward": Phrase("forward"),
    "backward": Phrase("backward"),
    "forward_backward": Phrase("fwd+backward"),
    "optimizer": Phrase("optimizer"),
    "other": Phrase("other"),
    "callback": Phrase("callback"),
    "callbacks": Phrase("callbacks"),
    "evaluation": Phrase("evaluation"),
    "log": Phrase("log"),
    "save": Phrase("save"),
    "save_and_log": Phrase("save, log"),
    "load": Phrase("load"),
    "init": Phrase("init"),
    "train": Phrase("train"),
    "eval": Phrase("eval"),
    "test": Phrase("test"),
    "parameters": Phrase("parameters"),
    "gradients": Phrase("gradients"),
    "activations": Phrase("activations"),
    "temporaries": Phrase("temporaries"),
    "inputs": Phrase("inputs"),
    "tensor_bytes": Phrase("tensors"),
    "reserved_bytes": Phrase("reserved"),
    "rss_bytes": Phrase("resident"),
    "workers_bytes": Phrase("workers"),
}


def label_of(identifier: str) -> str:
    """Name something in a table. What has no words of its own, such as `ema`, goes by its identifier."""
    if identifier in _LABELS:
        return _LABELS[identifier].say()
    return identifier


def listed(*facts: object) -> str:
    """Join facts with commas, leaving out those that are empty, None, 0 or False."""
    return joined(filter(None, facts), "commas")


def count_calls(count: int) -> str:
    return tr_plural("1 call", "{count:,} calls", count=count)


def count_ranks(count: int) -> str:
    return tr_plural("1 rank", "{count:,} ranks", count=count)


def describe_size(size: int, *, is_exact: bool) -> str:
    if is_exact:
        return format_bytes(size)
    return tr("at least {size:bytes}", size=size)


def describe_run(summary: Summary, model: str) -> str:
    return tr("{run}: {model} on {device}", run=summary.run, model=model, device=summary.settings.device)


def describe_model(summary: Summary) -> str:
    if summary.is_of_calls and len(summary.predictors) > _MOST_NAMES:
        return tr("{count} predictors", count=len(summary.predictors))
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
    if summary.is_of_calls:
        return tr("input {shape}", shape=describe_shape(shape))
    return tr("batch {shape}", shape=describe_shape(shape))


def describe_peak_moment(summary: Summary) -> str:
    """Say where the tensors peaked. If calls overlapped then, no one call is to blame."""
    moment = describe_moment(summary, summary.peak)
    if summary.peak.overlaps:
        return tr("{moment}, overlapping other calls", moment=moment)
    return moment


def describe_tensor_peak(summary: Summary) -> str | None:
    peak = summary.peak
    if peak.tensor_bytes is None:
        return None
    size = describe_size(peak.tensor_bytes, is_exact=peak.tensors_exact)
    return tr("{size} of tensors {moment}", size=size, moment=describe_peak_moment(summary))


def describe_measured_pass(summary: Summary) -> str:
    """Say which pass the layers and lines are of, as in "at step 7, batch 8 x 512"."""
    batch = describe_batch(summary, summary.layer_batch_shape)
    return listed(_place_of_pass(summary), batch, summary.layers_cut_short and tr("up to the OOM"))


def _place_of_pass(summary: Summary) -> str:
    stage, step = summary.layer_stage, summary.layer_step
    if stage == "train":
        return tr("at step {step:,}", step=step)
    if stage == "eval" and step:
        return tr("in evaluation after step {step:,}", step=step)
    if stage == "eval":
        return tr("in evaluation")
    if step:
        return tr("in prediction after step {step:,}", step=step)
    return tr("in prediction")


def shown_status(outcome: Outcome) -> str:
    """Return the identifier of a status, or "unknown" where it is in doubt."""
    if outcome.status_doubt:
        return "unknown"
    return outcome.status


def describe_status(outcome: Outcome) -> str:
    return label_of(shown_status(outcome))


def describe_ending(summary: Summary) -> str:
    """Say how the run ended, or that it has not, and where."""
    if summary.status == "finished":
        return label_of("finished")
    status, moment = describe_status(summary), describe_moment(summary, summary.last)
    if summary.cause:
        status = tr("{status} ({cause})", status=status, cause=summary.cause)
    if summary.status_doubt:
        facts = [status, tr("last seen {moment}", moment=moment)]
    else:
        facts = [tr("{status} {moment}", status=status, moment=moment)]
    if summary.world_size > 1 and summary.first_failed_rank is not None:
        facts.append(tr("rank {rank} failed first", rank=summary.first_failed_rank))
    if summary.last.seconds_ago is not None and not summary.status_doubt:
        facts.append(tr("last moved {idle:seconds} ago", idle=summary.last.seconds_ago))
    return joined(facts, "semicolons")


def describe_offload(summary: Summary) -> str | None:
    moved, parts = summary.offload, []
    if moved.activation_bytes:
        parts.append(tr("{size:bytes} of activations", size=moved.activation_bytes))
    if moved.optimizer_bytes:
        parts.append(tr("{size:bytes} of optimizer state", size=moved.optimizer_bytes))
    if not parts:
        return None
    return tr("up to {parts:and} in a step, in {time:seconds}", parts=parts, time=moved.seconds)


def describe_finding(finding: Finding) -> str:
    if finding.rank is None:
        return tr("{name}: {text}", name=finding.id, text=finding.message)
    return tr("{name}, rank {rank}: {text}", name=finding.id, rank=finding.rank, text=finding.message)


def advice_after(earlier: Sequence[Finding], finding: Finding) -> str:
    """Give a finding's advice, and refer to what an earlier one gave. One cause can raise several findings."""
    sentences = []
    for remedy in finding.remedies:
        source = next((other for other in earlier if remedy in other.remedies), None)
        if source:
            sentences.append(say(Message("same_advice", finding=source.id)))
        else:
            sentences.append(remedy.text)
    return say_all(list(dict.fromkeys(sentences)))


def seconds_by_phase(summary: Summary) -> dict[str, float]:
    """Return the time in steps by phase. It is empty if none was timed."""
    if summary.time is None:
        return {}
    spent: dict[str, float] = asdict(summary.time)
    if not sum(spent.values()):
        return {}
    if summary.steps.merged:
        passes = spent.pop("forward") + spent.pop("backward")
        return {"data": spent["data"], "forward_backward": passes} | spent
    return spent
