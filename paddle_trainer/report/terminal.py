"""A summary, and a comparison, each on one screen of 80 columns."""

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest

from msgspec.structs import asdict
from rich.text import Text

from paddle_trainer.analysis.comparison import Change, Comparison, Side
from paddle_trainer.analysis.figures import DEVICE, Finding, Headroom, RankSummary, Summary, group_layers, telling_ranks
from paddle_trainer.analysis.regression import Check
from paddle_trainer.analysis.wording import (
    advice_after,
    count_of,
    describe_place,
    describe_room,
    describe_shape,
    in_words,
)
from paddle_trainer.report.screen import WIDTH, Lines, Row, Screen
from paddle_trainer.trace.frames import file_name, is_plumbing
from paddle_trainer.units import format_bytes, format_seconds

HEIGHT = 48
_LABEL = 10
_MOST_LAYERS = 4
_MOST_LINES = 3
_MOST_RANKS = 4
_MOST_FRAMES = 4
_MESSAGE_LINES = 6  # the gravest finding may have more, if the screen has room
STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}


def print_summary(summary: Summary, screen: Screen) -> None:
    screen.print(*summary_blocks(summary, screen))


def summary_blocks(summary: Summary, screen: Screen) -> list[Lines]:
    memory, time = _memory(summary, screen), _time(summary, screen)
    shares = screen.table("<41 <0", zip_longest(memory, time, fillvalue=Text())) if memory and time else memory or time
    blocks = [
        _overview(summary, screen),
        _stack(summary, screen),
        shares,
        _layers(summary, screen),
        _lines(summary, screen),
        _ranks(summary, screen),
    ]
    room = HEIGHT - sum(len(block) + 1 for block in blocks if block)
    return [*blocks, _findings(summary.findings, screen, room)]


def _size(size: int | None, *, exact: bool = True) -> str:
    return "-" if size is None else f"{'' if exact else 'at least '}{format_bytes(size)}"


def _listed(*facts: object) -> str:
    return ", ".join(str(fact) for fact in facts if fact)


def describe_status(run: Summary | RankSummary) -> str:
    return "unknown" if run.status_doubt else in_words(run.status)


def _overview(summary: Summary, screen: Screen) -> Lines:
    peak, device = summary.peak, summary.settings.device
    other_peaks = _listed(
        peak.reserved_bytes and f"{_size(peak.reserved_bytes, exact=peak.tensors_exact)} reserved",
        peak.rss_bytes and f"{_size(peak.rss_bytes, exact=peak.rss_exact)} resident",
        peak.workers_bytes and f"{_size(peak.workers_bytes)} more in workers",
    )
    rows = [
        ("Run", f"{summary.run}: {screen.name(summary.settings.model.name, 36)} on {device}"),
        ("Status", describe_ending(summary)),
        ("", summary.status_doubt),
        ("Steps", _steps(summary)),
        ("Peak", _tensor_peak(summary)),
        ("" if peak.tensor_bytes is not None else "Peak", other_peaks),
        ("Offload", _offload(summary)),
        *zip(("Headroom", ""), (_room(room, device) for room in summary.pressing_headroom()), strict=False),
        ("Note", " ".join(note for topic, note in summary.notes.items() if topic != "trace")),
    ]
    return [
        line
        for label, text in rows
        if text
        for line in screen.paragraph(label, text, _LABEL, most_lines=3 if text == summary.status_doubt else 2)
    ]


def _stack(summary: Summary, screen: Screen) -> Lines:
    """The innermost frame, and the nearest that are not Paddle's or Python's."""
    stack = summary.last.stack
    frames = [*stack[:1], *(frame for frame in stack[1:] if not is_plumbing(frame.file))][:_MOST_FRAMES]
    places = (screen.name(f"{frame.file}:{frame.line} in {frame.function}", WIDTH - _LABEL) for frame in frames)
    rows = zip_longest([Text("Stack", "bold")], places, fillvalue="")
    return screen.table(f"<{_LABEL} <0", rows) if frames else []


def _room(room: Headroom | None, device: str) -> str:
    if room is None:
        return f"unknown on {device}, whose capacity or use could not be read"
    return describe_room(room) + ("" if device == "cpu" or room.kind == DEVICE else ", on the host")


def describe_ending(summary: Summary) -> str:
    if summary.status == "finished":
        return "finished"
    error = f" ({summary.cause})" if summary.cause else ""
    seen = "; last seen" if summary.status_doubt else ""
    last, first = summary.last, summary.first_failed_rank if summary.world_size > 1 else None
    rank = "" if first is None else f"; rank {first} failed first"
    moved = "" if last.seconds_ago is None or seen else f"; last moved {format_seconds(last.seconds_ago)} ago"
    return f"{describe_status(summary)}{error}{seen} {describe_place(last.stage, last.step, last.phase)}{rank}{moved}"


def _steps(summary: Summary) -> str | None:
    steps = summary.steps
    if not steps.count or steps.seconds_per_step is None:
        return None
    unfinished = steps.planned_last and steps.planned_last != steps.last
    return _listed(
        f"{steps.first:,} to {steps.last:,}{f' of {steps.planned_last:,}' if unfinished else ''}",
        f"{format_seconds(steps.seconds_per_step)} each",
        steps.tokens_per_second and f"{steps.tokens_per_second:,.0f} tokens/s",
        steps.samples_per_second
        and f"{steps.samples_per_second:,.{0 if steps.samples_per_second > 10 else 1}f} samples/s",
        steps.micro_batch_size and f"micro-batches of {steps.micro_batch_size}",
    )


def _offload(summary: Summary) -> str | None:
    moved = summary.offload
    if not moved.activation_bytes:
        return None
    return f"up to {format_bytes(moved.activation_bytes)} of activations in a step, in {format_seconds(moved.seconds)}"


def _tensor_peak(summary: Summary) -> str | None:
    peak = summary.peak
    if peak.tensor_bytes is None:
        return None
    place = describe_place(peak.stage or "", peak.step or 0, peak.phase or "")
    return _listed(
        f"{_size(peak.tensor_bytes, exact=peak.tensors_exact)} of tensors {place}",
        peak.batch_shape and f"batch {describe_shape(peak.batch_shape)}",
        summary.world_size > 1 and f"on rank {summary.peak_rank}",
    )


def _share(screen: Screen, label: str, amount: str, share: float, colour: str) -> Row:
    return label, amount, f"{round(100 * min(max(share, -0.99), 9.99))}%", Text(f" {screen.bar(share, 11)}", colour)


def _memory(summary: Summary, screen: Screen) -> Lines:
    parts, total = summary.breakdown, summary.peak.tensor_bytes
    if not parts or not total:
        return []
    rows = (_share(screen, part, format_bytes(size), size / total, "cyan") for part, size in asdict(parts).items())
    return [Text("Tensors at the peak", "bold"), *screen.table("<11 >11 >5 <0", rows)]


def _time(summary: Summary, screen: Screen) -> Lines:
    steps, apart = summary.steps, summary.time_apart
    spent: dict[str, float] = asdict(summary.time) if summary.time else {}
    if not sum(spent.values()):
        return []
    if steps.merged:
        spent["forward"] += spent.pop("backward")
    labels = {"forward": "fwd+backward"} if steps.merged else {}
    callbacks = min(apart.callbacks, spent["other"])
    spent["other"] -= callbacks
    between = {"callbacks": callbacks, "evaluation": apart.evaluation, "save, log": apart.saving + apart.logging}
    between["load"] = apart.loading
    spent |= {name: seconds for name, seconds in between.items() if seconds}
    total = sum(spent.values())
    rows = (
        _share(screen, labels.get(phase, phase), format_seconds(seconds), seconds / total, "magenta")
        for phase, seconds in spent.items()
    )
    estimated = f", from {steps.timed:,} steps" if steps.timed < steps.count else ""
    return [Text(f"Time, {format_seconds(total)}{estimated}", "bold"), *screen.table("<12 >10 >5 <0", rows)]


def _layers(summary: Summary, screen: Screen) -> Lines:
    groups = group_layers(summary.layers)
    if not groups:
        return []
    largest = sorted(groups, key=lambda group: (-group.own_activation_bytes, -group.parameter_bytes))[:_MOST_LAYERS]
    rows = [
        (
            screen.name((group.name or group.type) + (f" (x{group.count})" if group.count > 1 else ""), 44),
            format_bytes(group.own_activation_bytes),
            format_bytes(group.parameter_bytes),
            format_seconds(group.forward_seconds),
        )
        for group in largest
    ]
    header = (f"Largest layers, at step {summary.layer_step:,}", "own activations", "parameters", "forward")
    return screen.table("<39 >17 >13 >11", [], header) + screen.table("<44 >12 >13 >11", rows)


def _lines(summary: Summary, screen: Screen) -> Lines:
    rows = (
        (
            screen.name(f"{file_name(line.file)}:{line.line}", 22),
            format_bytes(line.bytes),
            f"  {screen.start_of(line.text or line.function, 45)}",
        )
        for line in summary.lines[: _MOST_LINES - (summary.world_size > 1)]
    )
    return [Text("Largest lines", "bold"), *screen.table("<22 >11 <0", rows)] if summary.lines else []


def _ranks(summary: Summary, screen: Screen) -> Lines:
    if summary.world_size == 1:
        return []
    if len(summary.ranks) == 1:
        return screen.paragraph("", f"This is rank {summary.peak_rank} alone, of {summary.world_size:,}.", 0)
    shown, remarks = _shown_ranks(summary), []
    header = ("Rank", "status", "step", "tensors", "data", "forward", "backward")
    table = screen.table("<7 <14 >9 >12 >12 >13 >13", map(_rank_row, shown), header)
    if hidden := [rank.peak.tensor_bytes or 0 for rank in summary.ranks if rank not in shown]:
        remarks.append(f"{len(hidden):,} more, with peaks of {_size(min(hidden))} to {_size(max(hidden))}.")
    if missing := summary.missing_ranks:
        listed = ", ".join(map(str, missing[:3])) + (", ..." if len(missing) > 3 else "")
        remarks.append(f"No trace of {count_of(len(missing), 'rank')}: {listed}")
    return table + (screen.paragraph("", " ".join(remarks), 0) if remarks else [])


def _shown_ranks(summary: Summary) -> list[RankSummary]:
    named = telling_ranks(summary)[:_MOST_RANKS]
    ordered = sorted(summary.ranks, key=lambda rank: (rank.rank not in named, -(rank.peak.tensor_bytes or 0)))
    return sorted(ordered[:_MOST_RANKS], key=lambda rank: rank.rank)


def _rank_row(rank: RankSummary) -> Row:
    time = rank.time
    phases = map(format_seconds, (time.data, time.forward, time.backward)) if time else "---"
    return str(rank.rank), describe_status(rank), f"{rank.last.step:,}", _size(rank.peak.tensor_bytes), *phases


def describe_finding(finding: Finding) -> str:
    return f"{finding.id}{'' if finding.rank is None else f', rank {finding.rank}'}: {finding.message}"


def _findings(findings: list[Finding], screen: Screen, room: int) -> Lines:
    """As many as fit, the gravest first, and the rest by name."""
    lines: Lines = []
    for shown, finding in enumerate(findings):
        text = advice_after(findings[:shown], finding)
        advice = screen.paragraph("  advice", text, _LABEL, "dim", most_lines=4) if text else []
        left = room - len(lines) - len(advice) - (2 if shown + 1 < len(findings) else 0)
        most = _MESSAGE_LINES if lines else max(left, _MESSAGE_LINES)
        label, style = finding.severity.capitalize(), STYLES[finding.severity]
        message = screen.paragraph(label, describe_finding(finding), _LABEL, style, most)
        if lines and len(message) > left:
            rest = ", ".join(dict.fromkeys(finding.id for finding in findings[shown:]))
            return lines + screen.paragraph("More", f"See --json for {rest}.", _LABEL, most_lines=2)
        lines += message + advice
    return lines


_REMARK = 12
_NAME = 32
_A_AND_B = f"<{_NAME} >12 >12"
_MOST_CHANGED_LAYERS = 5
_WORTH_COLOUR = 5  # percent
_PEAKS = {"tensor_bytes": "tensors", "reserved_bytes": "reserved", "rss_bytes": "resident", "workers_bytes": "workers"}
_VERDICTS = {
    "ok": ("OK", "bold green"),
    "noise": ("Noise", "bold yellow"),
    "regression": ("Regression", "bold red"),
    "unknown": ("Unknown", "bold yellow"),
}


def print_comparison(comparison: Comparison, checks: list[Check], screen: Screen) -> None:
    peaks = {_PEAKS[name]: change for name, change in comparison.peak.items()}
    layers = {name or "(the model)": change for name, change in list(comparison.layers.items())[:_MOST_CHANGED_LAYERS]}
    screen.print(
        _side(screen, "A", comparison.a) + _side(screen, "B", comparison.b),
        _settings(screen, comparison),
        _changes(screen, "Peak", peaks, format_bytes),
        _changes(screen, "Tensors at the peak", comparison.breakdown, format_bytes),
        _changes(screen, "Layers' own activations", layers, format_bytes),
        _changes(screen, "Typical step after warm-up", comparison.time, format_seconds),
        list(_remarks(screen, comparison, checks)),
    )


def _side(screen: Screen, name: str, side: Side) -> Lines:
    facts = _listed(in_words(side.status), count_of(side.steps, "step"), side.ranks > 1 and f"{side.ranks:,} ranks")
    return screen.paragraph(name, f"{side.run}: {facts}", 3, most_lines=2)


def _settings(screen: Screen, comparison: Comparison) -> Lines:
    if not comparison.settings:
        which = "settings that can be compared" if comparison.unknown_settings else "recorded settings"
        return [Text(f"The {which} are the same.")]
    lines = screen.table(_A_AND_B, [], ("Settings", "A", "B"))
    for name, setting in comparison.settings.items():
        a, b = (screen.safe("-" if value is None else str(value)) for value in (setting.a, setting.b))
        if (a + b).isascii() and max(len(a), len(b)) < 12:
            lines += screen.table(_A_AND_B, [(screen.name(name, _NAME), a, b)])
        else:
            lines += screen.paragraph(screen.name(name, _NAME), f"{a} -> {b}", _NAME + 1, style="", most_lines=3)
    return lines


def _changes(screen: Screen, title: str, changes: Mapping[str, Change], show: Callable[[float], str]) -> Lines:
    rows = [(screen.name(name, _NAME), *_change(one, show)) for name, one in changes.items() if one.a or one.b]
    return screen.table(f"{_A_AND_B} >14 >10", rows, (title, "A", "B", "change")) if rows else []


def _change(change: Change, show: Callable[[float], str]) -> Row:
    a, b = ("-" if figure is None else show(figure) for figure in (change.a, change.b))
    if change.a is None or change.b is None or change.a == change.b:
        return a, b
    rose, percent = change.b > change.a, change.percent
    amount = ("+" if rose else "-") + show(abs(change.b - change.a))
    share = f"{percent:+.1f}%" if percent is not None and abs(percent) < 10_000 else ""  # of next to nothing
    style = "" if percent is not None and abs(percent) < _WORTH_COLOUR else "red" if rose else "green"
    return a, b, Text(amount, style), Text(share, style)


def _remarks(screen: Screen, comparison: Comparison, checks: list[Check]) -> Iterator[Text]:
    for label, findings in (("Only in B", comparison.new_findings), ("Only in A", comparison.gone_findings)):
        if findings:
            yield from screen.paragraph(label, ", ".join(dict.fromkeys(one.id for one in findings)), _REMARK)
    for note in comparison.notes:
        yield from screen.paragraph("Note", note, _REMARK)
    for check in checks:
        label, style = _VERDICTS[check.verdict]
        yield from screen.paragraph(label, check.message, _REMARK, style)
