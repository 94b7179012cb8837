"""Shows a run's predictors: as a table for a terminal, and one by one in words."""

from collections.abc import Sequence

from rich.cells import cell_len

from paddle_trainer.analysis.figures import PredictorFigures, Summary
from paddle_trainer.analysis.wording import describe_shape
from paddle_trainer.language import Phrase, joined, tr, tr_plural
from paddle_trainer.report.screen import WIDTH, Lines, Screen
from paddle_trainer.report.sentences import count_calls, listed
from paddle_trainer.units import format_bytes, format_seconds

SHORTEST_TABLE = 5  # the header, two predictors and both remarks
_MOST_INPUTS = 3
_GAP = 2
_ROOM_FOR_A_NAME = 20  # which the slowest call gives way to
_OVERLAP_MARK = " *"
_TITLES = {
    "calls": Phrase("calls"),
    "shapes": Phrase("shapes"),
    "median": Phrase("median"),
    "p99": Phrase("p99"),
    "slowest": Phrase("slowest"),
    "peak": Phrase("peak"),
    "peak_call": Phrase("in call"),
}


def format_call_time(seconds: float) -> str:
    """A small model answers in far less than a tenth of a millisecond."""
    if seconds < 0.001:
        return f"{1000 * seconds:.3f} ms"  # no message: units are the same in every language
    return format_seconds(seconds)


def count_shapes(predictor: PredictorFigures) -> str:
    if predictor.distinct_shapes_exact:
        return f"{predictor.distinct_shapes:,}"
    return f"{predictor.distinct_shapes:,}+"


def describe_inputs(shapes: Sequence[Sequence[int]]) -> str:
    named = [describe_shape(shape) or tr("a scalar") for shape in shapes[:_MOST_INPUTS]]
    if len(shapes) > _MOST_INPUTS:
        return tr("{shapes:and} and {count} more", shapes=named, count=len(shapes) - _MOST_INPUTS)
    return joined(named, "and")


def describe_peak_inputs(predictor: PredictorFigures) -> str:
    return listed(describe_inputs(predictor.peak_shapes or []), predictor.peak_times_usual and tr("unusually large"))


def describe_odd_calls(predictor: PredictorFigures) -> str:
    failed, overlapped = predictor.failed_calls, predictor.overlapped_calls
    return listed(
        failed and tr("{count:,} failed", count=failed), overlapped and tr("{count:,} overlapped", count=overlapped)
    )


def describe_predictor(predictor: PredictorFigures) -> str:
    """Give a row of the table as one line of words."""
    spread, size = predictor.call_seconds, predictor.peak_bytes
    peak = size and tr("peak {size:bytes} in call {call:,}", size=size, call=predictor.peak_call)
    facts = listed(
        count_calls(predictor.calls),
        describe_odd_calls(predictor),
        tr_plural("{number} shape", "{number} shapes", count=predictor.distinct_shapes, number=count_shapes(predictor)),
        spread
        and tr("median {median}, p99 {p99}", median=format_call_time(spread.median), p99=format_call_time(spread.p99)),
        peak,
        describe_peak_inputs(predictor),
    )
    return tr("{name}: {text}", name=predictor.name, text=facts)


def predictor_table(summary: Summary, screen: Screen, room: int) -> Lines:
    """Fit the predictors into `room` lines. Their details give way first, and then those that matter least."""
    predictors = summary.predictors
    if not predictors:
        return []
    footnote: Lines = []
    if any(predictor.overlapped_calls for predictor in predictors):
        footnote = screen.paragraph(
            "*", tr("Some of its calls overlapped others in threads, and do not count for its peak."), 2, ""
        )
    room = max(room, SHORTEST_TABLE) - len(footnote) - 1

    if len(predictors) > room:
        weightiest = sorted(predictors, key=lambda predictor: _weight(predictor, summary), reverse=True)
        shown, hidden = weightiest[: room - 1], weightiest[room - 1 :]
        calls = count_calls(sum(predictor.calls for predictor in hidden))
        rest = screen.paragraph(
            "", tr("{count} more, with {calls}. See summary --json.", count=len(hidden), calls=calls), 0
        )
        return _rows(sorted(shown, key=predictors.index), screen) + rest + footnote

    header, *rows = _rows(predictors, screen)
    detailed: Lines = []
    for row, predictor in zip(rows, predictors, strict=True):
        detailed += [row, *_details(predictor, screen)]
    return [header, *(detailed if len(detailed) <= room else rows), *footnote]


def _weight(predictor: PredictorFigures, summary: Summary) -> tuple[bool, bool, float]:
    is_named = predictor.name in (summary.peak.predictor, summary.last.predictor)
    return is_named, predictor.failed_calls > 0, predictor.seconds


def _details(predictor: PredictorFigures, screen: Screen) -> Lines:
    inputs = describe_peak_inputs(predictor)
    facts = joined(
        filter(None, [describe_odd_calls(predictor), inputs and tr("peak with {inputs}", inputs=inputs)]), "semicolons"
    )
    if not facts:
        return []
    lines = screen.paragraph("", facts, 2, most_lines=2)
    for line in lines:
        line.stylize("dim")
    return lines


def _cells(predictor: PredictorFigures) -> dict[str, str]:
    cells = {"calls": f"{predictor.calls:,}", "shapes": count_shapes(predictor)}
    spread = predictor.call_seconds
    for name in ("median", "p99", "slowest"):
        cells[name] = format_call_time(getattr(spread, name)) if spread else "-"
    cells["peak"] = format_bytes(predictor.peak_bytes) if predictor.peak_bytes else "-"
    cells["peak_call"] = f"{predictor.peak_call:,}" if predictor.peak_call else "-"
    return cells


def _rows(predictors: list[PredictorFigures], screen: Screen) -> Lines:
    """Return the header and a row for each. No figure is cut, so the names get what the figures leave."""
    cells = list(map(_cells, predictors))
    titles = {column: screen.safe(title.say()) for column, title in _TITLES.items()}
    widths = {column: _GAP + max(cell_len(row[column]) for row in (titles, *cells)) for column in titles}
    longest_name = max(cell_len(screen.safe(predictor.name)) for predictor in predictors) + len(_OVERLAP_MARK)
    if WIDTH - sum(widths.values()) < min(longest_name, _ROOM_FOR_A_NAME):
        del widths["slowest"]
    name_width = WIDTH - sum(widths.values())

    rows = []
    for predictor, row in zip(predictors, cells, strict=True):
        mark = _OVERLAP_MARK if predictor.overlapped_calls else ""
        rows.append([screen.name(predictor.name, name_width - len(mark)) + mark, *(row[column] for column in widths)])
    columns = " ".join([f"<{name_width}", *(f">{width}" for width in widths.values())])
    return screen.table(columns, rows, [tr("Predictor"), *(titles[column] for column in widths)])
