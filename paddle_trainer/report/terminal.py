"""Shows a summary on one screen of 80 columns."""

from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.text import Text

from paddle_trainer.analysis.figures import DEVICE, Finding, Headroom, LayerFigures, RankSummary, Summary, shown_parts
from paddle_trainer.analysis.layers import group_layers
from paddle_trainer.analysis.wording import say
from paddle_trainer.analysis.wording.phrases import room_phrase
from paddle_trainer.language import joined, tr, tr_plural
from paddle_trainer.report.predictors import SHORTEST_TABLE, predictor_table
from paddle_trainer.report.screen import WIDTH, Lines, Row, Screen
from paddle_trainer.report.sentences import (
    SEVERITIES,
    STYLES,
    advice_after,
    describe_batch,
    describe_ending,
    describe_finding,
    describe_measured_pass,
    describe_model,
    describe_offload,
    describe_run,
    describe_size,
    describe_status,
    describe_tensor_peak,
    label_of,
    listed,
    seconds_by_phase,
)
from paddle_trainer.trace.frames import file_name, is_plumbing
from paddle_trainer.trace.records import Frame
from paddle_trainer.units import format_bytes, format_seconds

HEIGHT = 48
_LABEL = 10
_MOST_LAYERS = 4
_BESIDE_THE_COLUMNS = 40  # the room for the title of the layers
_MOST_LINES = 3
_MOST_RANKS = 4
_MOST_MISSING_RANKS = 3
_MOST_FRAMES = 4
_MESSAGE_LINES = 6  # the gravest finding may have more, if the screen has room
_ADVICE_LINES = 4
_MORE_LINES = 2  # for the names of findings that do not fit


def print_summary(summary: Summary, screen: Screen) -> None:
    screen.print(*summary_blocks(summary, screen))


def summary_blocks(summary: Summary, screen: Screen) -> list[Lines]:
    memory, time = _memory(summary, screen), _time(summary, screen)
    shares = memory or time
    if memory and time:
        shares = screen.table("<41 <0", zip_longest(memory, time, fillvalue=Text()))
    above = [_overview(summary, screen), _stack(summary, screen)]
    layers, lines, ranks = _layers(summary, screen), _lines(summary, screen), _ranks(summary, screen)
    below = [shares, layers, lines, ranks]
    if not summary.predictors:
        return [*above, *below, _findings(summary.findings, screen, _room_after(*above, *below))]

    # The findings come first, and the table of predictors takes the room that they leave.
    shortest = predictor_table(summary, screen, SHORTEST_TABLE)
    findings = _findings(summary.findings, screen, _room_after(*above, shortest, *below))
    for spare in (lines, layers):
        if _room_after(*above, shortest, *below) < len(findings):
            below.remove(spare)
    predictors = predictor_table(summary, screen, _room_after(*above, *below, findings))
    return [*above, predictors, *below, findings]


def _room_after(*blocks: Lines) -> int:
    return HEIGHT - sum(len(block) + 1 for block in blocks if block)


def _size(size: int | None) -> str:
    if size is None:
        return "-"
    return format_bytes(size)


def _overview(summary: Summary, screen: Screen) -> Lines:
    def section(label: str, paragraphs: Sequence[str | None], most_lines: int = 2) -> Lines:
        lines: Lines = []
        for text in filter(None, paragraphs):
            lines += screen.paragraph(label, text, _LABEL, most_lines=most_lines)
            label = ""
        return lines

    settings = summary.settings
    notes = [note for topic, note in summary.notes.items() if topic != "trace"]
    return [
        *section(tr("Run"), [describe_run(summary, screen.name(describe_model(summary), 36))]),
        *section(tr("Status"), [describe_ending(summary)]),
        *section("", [summary.status_doubt], most_lines=3),
        *section(tr("Steps"), [_steps(summary)]),
        *section(tr("Peak"), [_tensor_peak(summary), _other_peaks(summary)]),
        *section(tr("Offload"), [describe_offload(summary)]),
        *section(tr("Headroom"), [_room(room, settings.device) for room in summary.pressing_headroom()]),
        *section(tr("Note"), [joined(notes, "sentences")]),
    ]


def _steps(summary: Summary) -> str | None:
    steps = summary.steps
    if steps.seconds_per_step is None:
        return None
    span = tr("{first:,} to {last:,}", first=steps.first, last=steps.last)
    if steps.planned_last and steps.planned_last != steps.last:
        span = tr(
            "{first:,} to {last:,} of {planned:,}", first=steps.first, last=steps.last, planned=steps.planned_last
        )
    facts = [span, tr("{pace:seconds} each", pace=steps.seconds_per_step)]
    if steps.tokens_per_second:
        facts.append(tr("{rate:,.0f} tokens/s", rate=steps.tokens_per_second))
    if steps.samples_per_second:
        decimals = 0 if steps.samples_per_second > 10 else 1
        rate = f"{steps.samples_per_second:,.{decimals}f}"
        facts.append(tr("{rate} samples/s", rate=rate))
    if _splits_batches(summary):
        facts.append(tr("micro-batches of {size}", size=steps.micro_batch_size))
    return listed(*facts)


def _splits_batches(summary: Summary) -> bool:
    """A budget that leaves batches whole records their own size as that of a micro-batch."""
    size, whole = summary.steps.micro_batch_size, summary.settings.arguments.get("per_device_train_batch_size")
    if not size:
        return False
    return not isinstance(whole, int) or size < whole


def _tensor_peak(summary: Summary) -> str | None:
    peak = summary.peak
    if peak.tensor_bytes is None:
        return None
    return listed(
        describe_tensor_peak(summary),
        not peak.overlaps and describe_batch(summary, peak.batch_shape),
        summary.world_size > 1 and tr("on rank {rank}", rank=summary.peak_rank),
    )


def _other_peaks(summary: Summary) -> str:
    peak, facts = summary.peak, []
    if peak.reserved_bytes:
        facts.append(tr("{size} reserved", size=describe_size(peak.reserved_bytes, is_exact=peak.tensors_exact)))
    if peak.rss_bytes:
        facts.append(tr("{size} resident", size=describe_size(peak.rss_bytes, is_exact=peak.rss_exact)))
    if peak.workers_bytes:
        facts.append(tr("{size:bytes} more in workers", size=peak.workers_bytes))
    return listed(*facts)


def _room(room: Headroom | None, device: str) -> str:
    if room is None:
        return tr("unknown on {device}, whose capacity or use could not be read", device=device)
    if device == "cpu" or room.kind == DEVICE:
        return say(room_phrase(room))
    return tr("{room}, on the host", room=room_phrase(room))


def _stack(summary: Summary, screen: Screen) -> Lines:
    """Show the innermost frame, and the nearest that are not Paddle's or Python's."""
    if not summary.last.stack:
        return []
    innermost, *callers = summary.last.stack
    frames = [innermost, *(frame for frame in callers if not is_plumbing(frame.file))][:_MOST_FRAMES]
    places = [screen.name(_describe_frame(frame), WIDTH - _LABEL) for frame in frames]
    return screen.table(f"<{_LABEL} <0", zip_longest([screen.title(tr("Stack"))], places, fillvalue=""))


def _describe_frame(frame: Frame) -> str:
    return tr("{file}:{line} in {function}", file=frame.file, line=frame.line, function=frame.function)


def _share(screen: Screen, identifier: str, amount: str, share: float, colour: str) -> Row:
    percent = round(100 * min(max(share, -0.99), 9.99))
    return label_of(identifier), amount, f"{percent}%", Text(f" {screen.bar(share, 11)}", colour)


def _memory(summary: Summary, screen: Screen) -> Lines:
    parts, total = summary.breakdown, summary.peak.tensor_bytes
    if not parts or not total:
        return []
    sizes = {part: size for part, size in shown_parts(parts).items() if size or not summary.is_of_calls}
    rows = (_share(screen, part, format_bytes(size), size / total, "cyan") for part, size in sizes.items())
    return [screen.title(tr("Tensors at the peak")), *screen.table("<11 >11 >5 <0", rows)]


def _time(summary: Summary, screen: Screen) -> Lines:
    spent, apart = seconds_by_phase(summary), summary.time_apart
    if not spent:
        return []
    callbacks = min(apart.callbacks, spent["other"])
    spent["other"] -= callbacks
    between = {
        "callbacks": callbacks,
        "evaluation": apart.evaluation,
        "save_and_log": apart.saving + apart.logging,
        "load": apart.loading,
    }
    spent |= {name: seconds for name, seconds in between.items() if seconds}
    total = sum(spent.values())
    title = tr("Time, {total:seconds}", total=total)
    if summary.steps.timed < summary.steps.count:
        title = tr("Time, {total:seconds}, from {count:,} steps", total=total, count=summary.steps.timed)
    rows = (_share(screen, name, format_seconds(time), time / total, "magenta") for name, time in spent.items())
    return [screen.title(title), *screen.table("<12 >10 >5 <0", rows)]


def _layers(summary: Summary, screen: Screen) -> Lines:
    if not summary.layers:
        return []
    groups = group_layers(summary.layers)
    groups.sort(key=lambda group: (-group.own_activation_bytes, -group.parameter_bytes))
    rows = [_layer_row(group, screen) for group in groups[:_MOST_LAYERS]]
    title = tr("Largest layers, {when}", when=describe_measured_pass(summary))
    above: Lines = []
    if cell_len(screen.safe(title)) > _BESIDE_THE_COLUMNS:
        above, title = [Text(line.plain, "bold") for line in screen.paragraph("", title, 0, most_lines=2)], ""
    time = tr("time") if summary.is_of_calls else tr("forward")
    header = screen.table("<40 >16 >13 >11", [], (title, tr("own activations"), tr("parameters"), time))
    return above + header + screen.table("<44 >12 >13 >11", rows)


def _layer_row(group: LayerFigures, screen: Screen) -> Row:
    name = group.name or group.type
    if group.count > 1:
        name += f" (x{group.count})"
    activations, parameters = format_bytes(group.own_activation_bytes), format_bytes(group.parameter_bytes)
    return screen.name(name, 44), activations, parameters, format_seconds(group.forward_seconds)


def _lines(summary: Summary, screen: Screen) -> Lines:
    if not summary.lines:
        return []
    most = _MOST_LINES
    if summary.world_size > 1:  # the table of ranks needs the room
        most -= 1
    rows = []
    for line in summary.lines[:most]:
        place, text = f"{file_name(line.file)}:{line.line}", line.text or line.function
        rows.append((screen.name(place, 22), format_bytes(line.bytes), f"  {screen.start_of(text, 45)}"))
    return [screen.title(tr("Largest lines")), *screen.table("<22 >11 <0", rows)]


def _ranks(summary: Summary, screen: Screen) -> Lines:
    if summary.world_size == 1:
        return []
    if len(summary.ranks) == 1:
        alone = tr("This is rank {rank} alone, of {count:,}.", rank=summary.peak_rank, count=summary.world_size)
        return screen.paragraph("", alone, 0)
    notable = summary.notable_ranks()[:_MOST_RANKS]
    ordered = sorted(summary.ranks, key=lambda rank: (rank.rank not in notable, -(rank.peak.tensor_bytes or 0)))
    shown = sorted(ordered[:_MOST_RANKS], key=lambda rank: rank.rank)
    if summary.is_of_calls:
        titles = (tr("Rank"), tr("status"), tr("calls"), tr("tensors"), tr("resident"))
        lines = screen.table("<7 <14 >14 >12 >12", map(_serving_rank_row, shown), titles)
    else:
        header = (tr("Rank"), tr("status"), tr("step"), tr("tensors"), tr("data"), tr("forward"), tr("backward"))
        lines = screen.table("<7 <14 >9 >12 >12 >13 >13", map(_rank_row, shown), header)

    remarks = []
    hidden = [rank.peak.tensor_bytes or 0 for rank in ordered[_MOST_RANKS:]]
    if hidden:
        remarks.append(
            tr(
                "{count:,} more, with peaks of {least:bytes} to {most:bytes}.",
                count=len(hidden),
                least=min(hidden),
                most=max(hidden),
            )
        )
    missing = summary.missing_ranks
    if missing:
        numbers = list(map(str, missing[:_MOST_MISSING_RANKS]))
        if len(missing) > _MOST_MISSING_RANKS:
            numbers.append("...")
        remarks.append(
            tr_plural(
                "No trace of 1 rank: {numbers:names}",
                "No trace of {count:,} ranks: {numbers:names}",
                count=len(missing),
                numbers=numbers,
            )
        )
    if remarks:
        lines += screen.paragraph("", joined(remarks, "sentences"), 0)
    return lines


def _rank_row(rank: RankSummary) -> Row:
    times = ["-", "-", "-"]
    if rank.time:
        times = [format_seconds(seconds) for seconds in (rank.time.data, rank.time.forward, rank.time.backward)]
    return str(rank.rank), describe_status(rank), f"{rank.last.step:,}", _size(rank.peak.tensor_bytes), *times


def _serving_rank_row(rank: RankSummary) -> Row:
    calls, peak = sum(predictor.calls for predictor in rank.predictors), rank.peak
    return str(rank.rank), describe_status(rank), f"{calls:,}", _size(peak.tensor_bytes), _size(peak.rss_bytes)


def _findings(findings: list[Finding], screen: Screen, room: int) -> Lines:
    """Show as many findings as fit, the gravest first, and the rest by name."""
    lines: Lines = []
    for shown, finding in enumerate(findings):
        advice = []
        if finding.remedies:
            most = _ADVICE_LINES if shown else 2 * _ADVICE_LINES  # the gravest one's last sentence may say how to go on
            advice = screen.paragraph(tr("  advice"), advice_after(findings[:shown], finding), _LABEL, "dim", most)
        left = room - len(lines) - len(advice)
        if shown + 1 < len(findings):
            left -= _MORE_LINES
        most = _MESSAGE_LINES if shown else max(left, _MESSAGE_LINES)
        label, style = SEVERITIES[finding.severity].say(), STYLES[finding.severity]
        message = screen.paragraph(label, describe_finding(finding), _LABEL, style, most)
        if shown and len(message) > left:
            rest = tr(
                "See --json for {ids:names}.", ids=list(dict.fromkeys(finding.id for finding in findings[shown:]))
            )
            return lines + screen.paragraph(tr("More"), rest, _LABEL, most_lines=_MORE_LINES)
        lines += message + advice
    return lines
