"""Shows the answer of `estimate` on a terminal."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.job_file.written import as_lines
from paddle_trainer.report.screen import Lines, Screen
from paddle_trainer.units import format_bytes

_Answer = dict[str, Any]  # as `--json` prints it

_OFFLOADED = {"optimizer": "optimizer state", "activations": "activations, roughly"}


def show(screen: Screen, job: Job, answer: _Answer, *, is_of_a_file: bool) -> None:
    """For the file of PaddleFormers' command, speak in its keys."""

    def paragraphs(*texts: str) -> Lines:
        return [line for text in texts for line in screen.paragraph("", text, 0, most_lines=12)]

    verdict: list[Sequence[str | Text]]
    heading = _heading(job, answer)
    if is_of_a_file:
        verdict = [paragraphs(*_verdict_on_a_file(answer)), _changed_lines(answer), paragraphs(*_on_changes(answer))]
    else:
        heading.append(json.dumps(answer["arguments"]))
        verdict = [
            _offers("Layouts that fit, simplest first:", *answer.get("layouts", ())),
            paragraphs(*_verdict(answer)),
            _offers("It fits with these arguments of paddle_trainer's:", answer.get("fit")),
        ]
    table = screen.table("<16 >12 <2 <1", _rows(answer))
    screen.print(heading, table, paragraphs(*_method(answer), *answer["notes"]), *verdict)


def _heading(job: Job, answer: _Answer) -> list[str]:
    precision = job.precision
    if job.is_half:
        precision += f" {job.amp_level}"
    settings = [f"batch size {job.batch_size}", f"length {job.seq_len}", precision, job.optimizer]
    if job.lora:
        settings.append(f"LoRA of rank {job.lora}")
    if job.quantization:
        settings.append(f"weights in {job.quantization}")
    if job.dpo:
        settings.append("DPO")
    if job.recompute:
        settings.append("recompute")
    if job.expert_parallel > 1:
        settings.append(f"experts shared out among {job.expert_parallel}")
    device = answer["device"].upper()
    place = f"one {device}"
    if job.cards > 1:
        place = f"the fullest of {job.cards} {device}s"
    return [
        f"{answer['architecture']}: {answer['parameters']:,} parameters in {answer['layers']} layers",
        *_other_counts(answer),
        f"On {place}, with {', '.join(settings)}",
    ]


def _other_counts(answer: _Answer) -> Iterator[str]:
    if answer["vision_parameters"]:
        yield f"{answer['vision_parameters']:,} of them are for images"
    if answer["active_parameters"] + answer["vision_parameters"] != answer["parameters"]:
        yield f"A token uses {answer['active_parameters']:,} of them"
    if answer["multi_token_parameters"]:
        yield f"Multi-token layers have {answer['multi_token_parameters']:,} more"


def _rows(answer: _Answer) -> list[tuple[str, str, str, str]]:
    sources = dict.fromkeys(answer["breakdown"], "measured on small models")
    sources |= dict.fromkeys(answer["calculated"], "calculated")
    sources |= dict.fromkeys(answer["upper_bounds"], "an upper bound")
    rows = [(f"  {part}", size, sources[part]) for part, size in answer["breakdown"].items()]
    if answer["missing"]:
        rows.append(("At least", sum(answer["breakdown"].values()), f"without {', '.join(answer['missing'])}"))
    else:
        peak, margin = answer["peak_bytes"], answer["margin_bytes"]
        rows.append(("Peak of tensors", peak, "an upper bound" if answer["upper_bounds"] else ""))
        rows.append(("Margin", margin, ""))
        rows.append(("In all", peak + margin, ""))
    for part, size in answer["offloaded"].items():
        rows.append(("Offloaded", size, f"of {_OFFLOADED[part]}"))
    return [(name, format_bytes(size), "", source) for name, size, source in rows]


def _method(answer: _Answer) -> Iterator[str]:
    measured = answer["measured"]
    if measured:
        if answer["why_by_parts"]:
            yield answer["why_by_parts"]
        models = f"models of {answer['architecture']}"
        if answer["method"] == "parts":
            models = f"decoders put together from its parts: {', '.join(answer['parts'])}"
        yield (
            f"Measured on small {models}. They had {' and '.join(map(str, measured['layers']))} layers, and their "
            f"formulas missed one that they had not seen by {measured['error']:.2%}. The margin is {answer['margin']}."
        )
        if answer["cards"] > 1:
            yield "What the layout adds to activations, temporaries and other is calculated."
    if "worst_routing_peak_bytes" in answer:
        worst = format_bytes(answer["worst_routing_peak_bytes"])
        yield f"Tokens are spread evenly over the experts. If all take the same, the peak is {worst}."


def _offers(title: str, *offers: _Answer | None) -> list[str]:
    lines = []
    for offer in filter(None, offers):
        needed = format_bytes(offer["peak_bytes"] + offer["margin_bytes"])
        lines.append(f"{needed:>12}  {json.dumps(offer['arguments'])}")
        if offer["offloaded"]:
            lines.append(f"{format_bytes(sum(offer['offloaded'].values())):>12}  more is offloaded")
    if not lines:
        return []
    return [title, *lines]


def _verdict(answer: _Answer) -> Iterator[str]:
    if "fits" not in answer:
        return
    budget = format_bytes(answer["budget_bytes"])
    if answer["fits"] is None:
        yield f"It may or may not fit in {budget}: the weights and their state do, and the rest is not known exactly."
    elif answer["fits"]:
        yield f"It fits in {budget}. {_largest_batch(answer)}"
    else:
        yield from _hints(answer)
        as_it_is = " as it is" if answer.get("fit") else ""
        yield f"It does not fit in {budget}{as_it_is}. {_largest_batch(answer)}"


def _hints(answer: _Answer) -> Iterator[str]:
    """Say more about a job that does not fit."""
    if not answer["missing"]:
        if answer.get("layouts") == []:
            yield "No layout fits, with or without recompute. The one above has the least weights and state on a GPU."
        if answer["peak_bytes"] <= answer["budget_bytes"]:
            yield "The tensors alone would fit, so the margin decides."
    can_flash = answer["device"] == "gpu" and answer["precision"] != "float32"
    if can_flash and "use_flash_attention" not in answer["arguments"]:
        yield "Attention keeps its matrix of scores here. If you train with use_flash_attention, add --flash-attention."
    if answer["cards"] > 1 and not answer.get("fit") and "layouts" not in answer:
        yield "Leave the layout out to list those that fit."


def _largest_batch(answer: _Answer) -> str:
    largest = answer["largest_batch_size"]
    if largest and answer["upper_bounds"]:
        return f"The largest batch size that does is at least {largest}."
    if largest:
        return f"The largest batch size that does is {largest}."
    if answer.get("fit"):
        return ""
    return "Not even one sample does."


def _verdict_on_a_file(answer: _Answer) -> Iterator[str]:
    if answer.get("fits", True):
        yield from _verdict(answer)
        return
    verdict = "It does not fit" if answer["fits"] is False else "It may or may not fit"
    verdict += f" in {format_bytes(answer['budget_bytes'])}"
    if answer["missing"]:
        yield f"{verdict}."
        return
    changes = answer["fit"]
    if changes is None:
        yield f"{verdict}, and no change that was tried makes it. Ask about more GPUs with --cards."
        return
    needed = format_bytes(changes["peak_bytes"] + changes["margin_bytes"])
    if changes["offloaded"]:
        needed += f", and {format_bytes(sum(changes['offloaded'].values()))} on the host"
    yield f"{verdict} as it is. With these lines in the file it does, and needs {needed}:"


def _changed_lines(answer: _Answer) -> list[str]:
    """They are not indented, so that they can be pasted."""
    if not answer.get("fit"):
        return []
    return as_lines(answer["fit"]["arguments"])


def _on_changes(answer: _Answer) -> Iterator[str]:
    changes = answer.get("fit")
    if not changes:
        return
    if changes["changes_the_result"]:
        yield f"These change what you train, and not only its memory: {', '.join(changes['changes_the_result'])}."
    if changes["needs_paddle_trainer_run"]:
        yield "Some of these keys are paddle_trainer's, so start it with: paddle-trainer run paddleformers-cli train"
