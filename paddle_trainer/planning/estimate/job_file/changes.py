"""Answers for a job's file under its own budget, and finds the lines to change if it does not fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from paddle_trainer.language import tr
from paddle_trainer.levers import LEVERS
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.estimate.answer import Answer, estimate
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.job_file import keys
from paddle_trainer.planning.estimate.job_file.meaning import JobFile, is_of_paddlefleet
from paddle_trainer.planning.estimate.job_file.written import Values, as_lines
from paddle_trainer.planning.margin import measure_room
from paddle_trainer.quantities import parse_budget
from paddle_trainer.units import GIB

_LEVERS = [lever.setting for lever in LEVERS]
_CHANGING_THE_RESULT = ("compute_type", "fp16_opt_level", "fine_tuning", "max_seq_len")
_HALVINGS = 3  # of the length


def estimate_file(file: JobFile, given_budget: str | None, progress: Callable[[str], object]) -> Answer:
    """Answer as `estimate` does. If the job may not fit, the `arguments` of its `fit` are the lines to change."""
    budget, picks_levers = _budget(file, given_budget)
    job = file.job
    if picks_levers:  # a budget never turns upstream's recompute on
        job = replace(job, forbidden=(*job.forbidden, "recompute"))
    elif not job.recompute:  # the search for levers is slow, and recompute comes before them
        job = replace(job, forbidden=tuple(_LEVERS))
    answer = estimate(job, budget, progress)
    if picks_levers and answer.get("fit"):
        levers = _levers_of(answer, file)
        answer = estimate(file.with_lines(levers).job, budget, progress)
        answer["notes"].append(
            tr("This is with what memory_budget is likely to pick: {lines:names}.", lines=as_lines(levers))
        )
    answer["notes"] += _notes_on_budgets(file, budget, picks_levers=picks_levers)
    if budget is None:
        return answer
    if file["pre_alloc_memory"] * GIB > answer["budget_bytes"]:
        raise ConfigError(
            tr(
                "pre_alloc_memory takes {size:g} GiB at the start, which is over the budget",
                size=file["pre_alloc_memory"],
            )
        )
    if not answer["fits"] and not answer["missing"]:
        progress(tr("Looking for lines to change"))
        answer["fit"] = _find_changes(_Draft(file, {}, answer, lambda job: estimate(job, budget, progress)))
    return answer


def _budget(file: JobFile, given: str | None) -> tuple[str | None, bool]:
    """Return the budget, and whether it is the file's own, to which the job will hold itself."""
    own = file["memory_budget"]
    if own is None:
        return given, False
    if given is None:
        is_of_an_unknown_gpu = (
            parse_budget(own).is_share and file.job.device != "cpu" and measure_room().device == "cpu"
        )
        return (None, False) if is_of_an_unknown_gpu else (own, True)
    if parse_budget(given).is_share:
        return given, False
    capacity = parse_budget(given).of(0)
    if parse_budget(own).of(capacity) > capacity:
        return given, False
    return f"{parse_budget(own).of(capacity)}B", True


def _notes_on_budgets(file: JobFile, budget: str | None, *, picks_levers: bool) -> Iterator[str]:
    if file["memory_budget"] and budget is None:
        yield tr("memory_budget is a share of a GPU that this machine does not have. --budget gives that GPU's size.")
    elif file["memory_budget"] and not picks_levers:
        yield tr("--budget takes the place of memory_budget, whose levers are not counted.")
    if file["auto_micro_batch"]:
        yield tr("What auto_micro_batch would do is not counted.")


@dataclass(frozen=True)
class _Draft:
    """The file with some lines changed, and the answer for it."""

    file: JobFile
    lines: Values
    answer: Answer
    ask: Callable[[Job], Answer]

    def with_lines(self, lines: Values) -> "_Draft":
        """Try them. Lines that change nothing, or that this job cannot take, leave the draft as it is."""
        lines = {key: value for key, value in lines.items() if self.file[key] != value}
        file = self.file.with_lines(lines)
        try:
            if replace(file.job, config=self.file.job.config) == self.file.job:
                return self
            answer = self.ask(file.job)
        except (ConfigError, PlanningError):
            return self
        if answer["missing"]:
            return self
        return _Draft(file, self.lines | lines, answer, self.ask)


def _find_changes(draft: _Draft) -> Answer | None:
    """Add ever larger changes until it fits. The command's own keys come first, as they need nothing of ours."""
    smaller = _with_a_smaller_batch(draft)
    if smaller.answer["fits"]:
        return _offer(smaller.lines, smaller.answer)
    for step in (_recompute, _half_precision, _lora, _quantization, *[_half_the_length] * _HALVINGS):
        changed = draft.with_lines(step(draft))
        if changed is not draft:
            draft, smaller = changed, _with_a_smaller_batch(changed)
        if smaller.answer["fits"]:
            return _offer(smaller.lines, smaller.answer)
        if draft.answer["fit"]:
            return _offer(draft.lines | _levers_of(draft.answer, draft.file), draft.answer["fit"])
    return None


def _with_a_smaller_batch(draft: _Draft) -> _Draft:
    """Split the batch into equal ones that fit, and accumulate those, so that a step has the same samples."""
    file, largest = draft.file, draft.answer["largest_batch_size"]
    if draft.answer["fits"] or not largest:
        return draft
    batch = file.job.batch_size
    size = max(size for size in range(1, min(largest, batch) + 1) if batch % size == 0)
    lines = {"per_device_train_batch_size": size}
    if replace(file.job.layout, fleet_model=is_of_paddlefleet(file.job)).can_accumulate:
        lines["gradient_accumulation_steps"] = file.job.accumulation * batch // size
    if file.evaluates and file["per_device_eval_batch_size"] > size:
        lines["per_device_eval_batch_size"] = size
    return draft.with_lines(lines)


def _recompute(draft: _Draft) -> Values:
    return dict(keys.FULL_RECOMPUTE)


def _half_precision(draft: _Draft) -> Values:
    if draft.file.job.device == "cpu":
        return {}
    lines = {"fp16_opt_level": "O2", "_attn_implementation": "flashmask", "use_attn_mask_startend_row_indices": True}
    if not draft.file.job.is_half:
        lines["compute_type"] = "bf16"
    return lines


def _lora(draft: _Draft) -> Values:
    return {"fine_tuning": "lora"}


def _quantization(draft: _Draft) -> Values:
    return {"compute_type": "nf4"}


def _half_the_length(draft: _Draft) -> Values:
    if draft.answer["breakdown"]["parameters"] > draft.answer["budget_bytes"]:
        return {}
    return {"max_seq_len": (draft.file["max_seq_len"] + 1) // 2}


def _levers_of(answer: Answer, file: JobFile) -> Values:
    arguments = answer["fit"]["arguments"]
    return {key: arguments[key] for key in _LEVERS if key in arguments and arguments[key] != file[key]}


def _offer(lines: Values, figures: Answer) -> Answer:
    changing = [key for key in _CHANGING_THE_RESULT if key in lines]
    if "per_device_train_batch_size" in lines and "gradient_accumulation_steps" not in lines:
        changing.append("per_device_train_batch_size")
    return {
        "arguments": lines,
        **{key: figures[key] for key in ("peak_bytes", "margin_bytes", "offloaded")},
        "needs_paddle_trainer_run": any(key in lines for key in _LEVERS),
        "changes_the_result": changing,
    }
