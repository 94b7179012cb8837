"""Shows the answer of `estimate` on a terminal."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from paddle_trainer.language import Phrase, joined, tr
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.job_file.written import as_lines
from paddle_trainer.report.screen import Lines, Screen
from paddle_trainer.units import format_bytes

_Answer = dict[str, Any]  # as `--json` prints it

_PARTS = {
    "parameters": Phrase("parameters"),
    "gradients": Phrase("gradients"),
    "optimizer": Phrase("optimizer"),
    "activations": Phrase("activations"),
    "temporaries": Phrase("temporaries"),
    "inputs": Phrase("inputs"),
    "other": Phrase("other"),
}
_OFFLOADED = {"optimizer": Phrase("of optimizer state"), "activations": Phrase("of activations, roughly")}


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
            _offers(tr("Layouts that fit, simplest first:"), *answer.get("layouts", ())),
            paragraphs(*_verdict(answer)),
            _offers(tr("It fits with these arguments of paddle_trainer's:"), answer.get("fit")),
        ]
    table = screen.table("<16 >12 <2 <1", _rows(answer))
    screen.print(heading, table, paragraphs(*_method(answer), *answer["notes"]), *verdict)


def _heading(job: Job, answer: _Answer) -> list[str]:
    precision = job.precision
    if job.is_half:
        precision += f" {job.amp_level}"
    settings = [
        tr("batch size {batch_size}", batch_size=job.batch_size),
        tr("length {seq_len}", seq_len=job.seq_len),
        precision,
        job.optimizer,
    ]
    if job.lora:
        settings.append(tr("LoRA of rank {rank}", rank=job.lora))
    if job.quantization:
        settings.append(tr("weights in {quantization}", quantization=job.quantization))
    if job.dpo:
        settings.append("DPO")
    if job.recompute:
        settings.append(tr("recompute"))
    if job.expert_parallel > 1:
        settings.append(tr("experts shared out among {ranks}", ranks=job.expert_parallel))
    device = answer["device"].upper()
    place = tr("On one {device}, with {settings:commas}", device=device, settings=settings)
    if job.cards > 1:
        place = tr(
            "On the fullest of {cards} {device}s, with {settings:commas}",
            cards=job.cards,
            device=device,
            settings=settings,
        )
    size = tr(
        "{architecture}: {parameters:,} parameters in {layers} layers",
        architecture=answer["architecture"],
        parameters=answer["parameters"],
        layers=answer["layers"],
    )
    return [size, *_other_counts(answer), place]


def _other_counts(answer: _Answer) -> Iterator[str]:
    if answer["vision_parameters"]:
        yield tr("{vision_parameters:,} of them are for images", vision_parameters=answer["vision_parameters"])
    if answer["active_parameters"] + answer["vision_parameters"] != answer["parameters"]:
        yield tr("A token uses {active_parameters:,} of them", active_parameters=answer["active_parameters"])
    if answer["multi_token_parameters"]:
        yield tr(
            "Multi-token layers have {multi_token_parameters:,} more",
            multi_token_parameters=answer["multi_token_parameters"],
        )


def _rows(answer: _Answer) -> list[tuple[str, str, str, str]]:
    sources = dict.fromkeys(answer["breakdown"], tr("measured on small models"))
    sources |= dict.fromkeys(answer["calculated"], tr("calculated"))
    sources |= dict.fromkeys(answer["upper_bounds"], tr("an upper bound"))
    rows = [(f"  {_PARTS[part]}", size, sources[part]) for part, size in answer["breakdown"].items()]
    if answer["missing"]:
        without = tr("without {parts:names}", parts=[_PARTS[part] for part in answer["missing"]])
        rows.append((tr("At least"), sum(answer["breakdown"].values()), without))
    else:
        peak, margin = answer["peak_bytes"], answer["margin_bytes"]
        rows.append((tr("Peak of tensors"), peak, tr("an upper bound") if answer["upper_bounds"] else ""))
        rows.append((tr("Margin"), margin, ""))
        rows.append((tr("In all"), peak + margin, ""))
    for part, size in answer["offloaded"].items():
        rows.append((tr("Offloaded"), size, _OFFLOADED[part].say()))
    return [(name, format_bytes(size), "", source) for name, size, source in rows]


def _method(answer: _Answer) -> Iterator[str]:
    measured = answer["measured"]
    if measured:
        if answer["why_by_parts"]:
            yield answer["why_by_parts"]
        models = tr("Measured on small models of {architecture}.", architecture=answer["architecture"])
        if answer["method"] == "parts":
            models = tr(
                "Measured on small decoders put together from its parts: {parts:commas}.", parts=answer["parts"]
            )
        check = tr(
            "They had {layers:and} layers, and their formulas missed one that they had not seen by {error:.2%}.",
            layers=measured["layers"],
            error=measured["error"],
        )
        yield joined([models, check, tr("The margin is {margin}.", margin=answer["margin"])], "sentences")
        if answer["cards"] > 1:
            yield tr("What the layout adds to activations, temporaries and other is calculated.")
    if "worst_routing_peak_bytes" in answer:
        worst = format_bytes(answer["worst_routing_peak_bytes"])
        yield tr("Tokens are spread evenly over the experts. If all take the same, the peak is {worst}.", worst=worst)


def _offers(title: str, *offers: _Answer | None) -> list[str]:
    lines = []
    for offer in filter(None, offers):
        needed = format_bytes(offer["peak_bytes"] + offer["margin_bytes"])
        lines.append(f"{needed:>12}  {json.dumps(offer['arguments'])}")
        if offer["offloaded"]:
            offloaded = format_bytes(sum(offer["offloaded"].values()))
            remark = tr("more is offloaded")
            lines.append(f"{offloaded:>12}  {remark}")
    if not lines:
        return []
    return [title, *lines]


def _verdict(answer: _Answer) -> Iterator[str]:
    if "fits" not in answer:
        return
    budget = answer["budget_bytes"]
    if answer["fits"] is None:
        yield tr(
            "It may or may not fit in {budget:bytes}: the weights and their state do, and the rest is not known "
            "exactly.",
            budget=budget,
        )
        return
    if answer["fits"]:
        verdict = tr("It fits in {budget:bytes}.", budget=budget)
    else:
        yield from _hints(answer)
        verdict = _does_not_fit(answer)
    yield joined([verdict, _largest_batch(answer)], "sentences")


def _does_not_fit(answer: _Answer) -> str:
    if answer.get("fit"):
        return tr("It does not fit in {budget:bytes} as it is.", budget=answer["budget_bytes"])
    return tr("It does not fit in {budget:bytes}.", budget=answer["budget_bytes"])


def _may_not_fit(answer: _Answer) -> str:
    if answer.get("fit"):
        return tr("It may or may not fit in {budget:bytes} as it is.", budget=answer["budget_bytes"])
    return tr("It may or may not fit in {budget:bytes}.", budget=answer["budget_bytes"])


def _hints(answer: _Answer) -> Iterator[str]:
    """Say more about a job that does not fit."""
    if not answer["missing"]:
        if answer.get("layouts") == []:
            yield tr(
                "No layout fits, with or without recompute. The one above has the least weights and state on a GPU."
            )
        if answer["peak_bytes"] <= answer["budget_bytes"]:
            yield tr("The tensors alone would fit, so the margin decides.")
    can_flash = answer["device"] == "gpu" and answer["precision"] != "float32"
    if can_flash and "use_flash_attention" not in answer["arguments"]:
        yield tr(
            "Attention keeps its matrix of scores here. If you train with use_flash_attention, add --flash-attention."
        )
    if answer["cards"] > 1 and not answer.get("fit") and "layouts" not in answer:
        yield tr("Leave the layout out to list those that fit.")


def _largest_batch(answer: _Answer) -> str | None:
    largest = answer["largest_batch_size"]
    if largest and answer["upper_bounds"]:
        return tr("The largest batch size that does is at least {largest}.", largest=largest)
    if largest:
        return tr("The largest batch size that does is {largest}.", largest=largest)
    if answer.get("fit"):
        return None
    return tr("Not even one sample does.")


def _verdict_on_a_file(answer: _Answer) -> Iterator[str]:
    if answer.get("fits", True):
        yield from _verdict(answer)
        return
    verdict = _does_not_fit(answer) if answer["fits"] is False else _may_not_fit(answer)
    if answer["missing"]:
        yield verdict
    elif answer["fit"]:
        yield joined([verdict, _with_the_changes(answer["fit"])], "sentences")
    else:
        yield joined([_no_change_helps(answer), tr("Ask about more GPUs with --cards.")], "sentences")


def _no_change_helps(answer: _Answer) -> str:
    budget = answer["budget_bytes"]
    if answer["fits"] is False:
        return tr("It does not fit in {budget:bytes}, and no change that was tried makes it.", budget=budget)
    return tr("It may or may not fit in {budget:bytes}, and no change that was tried makes it.", budget=budget)


def _with_the_changes(changes: _Answer) -> str:
    needed = changes["peak_bytes"] + changes["margin_bytes"]
    if changes["offloaded"]:
        return tr(
            "With these lines in the file it does, and needs {needed:bytes}, and {on_host:bytes} on the host:",
            needed=needed,
            on_host=sum(changes["offloaded"].values()),
        )
    return tr("With these lines in the file it does, and needs {needed:bytes}:", needed=needed)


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
        yield tr(
            "These change what you train, and not only its memory: {keys:names}.", keys=changes["changes_the_result"]
        )
    if changes["needs_paddle_trainer_run"]:
        yield tr(
            "Some of these keys are paddle_trainer's, so start it with: paddle-trainer run paddleformers-cli train"
        )
