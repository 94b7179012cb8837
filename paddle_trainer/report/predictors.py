"""Shows a run's predictors: as a table for a terminal, and one by one in words."""

from collections.abc import Sequence

from rich.cells import cell_len

from paddle_trainer.analysis.figures import PredictorFigures, Summary
from paddle_trainer.analysis.wording import count_of, describe_shape
from paddle_trainer.report.screen import WIDTH, Lines, Screen
from paddle_trainer.report.sentences import listed
from paddle_trainer.units import format_bytes, format_seconds

SHORTEST_TABLE = 5  # the header, two predictors and both remarks
_MOST_INPUTS = 3
_GAP = 2
_ROOM_FOR_A_NAME = 20  # which the slowest call gives way to
_OVERLAP_MARK = " *"


def format_call_time(seconds: float) -> str:
    """A small model answers in far less than a tenth of a millisecond."""
    if seconds < 0.001:
        return f"{1000 * seconds:.3f} ms"
    return format_seconds(seconds)


def count_shapes(predictor: PredictorFigures) -> str:
    if predictor.distinct_shapes_exact:
        return f"{predictor.distinct_shapes:,}"
    return f"{predictor.distinct_shapes:,}+"


def describe_inputs(shapes: Sequence[Sequence[int]]) -> str:
    words = " and ".join(describe_shape(shape) or "a scalar" for shape in shapes[:_MOST_INPUTS])
    if len(shapes) > _MOST_INPUTS:
        words += f" and {len(shapes) - _MOST_INPUTS} more"
    return words


def describe_peak_inputs(predictor: PredictorFigures) -> str:
    return listed(describe_inputs(predictor.peak_shapes or []), predictor.peak_times_usual and "unusually large")


def describe_odd_calls(predictor: PredictorFigures) -> str:
    failed, overlapped = predictor.failed_calls, predictor.overlapped_calls
    return listed(failed and f"{failed:,} failed", overlapped and f"{overlapped:,} overlapped")


def describe_predictor(predictor: PredictorFigures) -> str:
    """Give a row of the table as one line of words."""
    spread = predictor.call_seconds
    peak = predictor.peak_bytes and f"peak {format_bytes(predictor.peak_bytes)} in call {predictor.peak_call:,}"
    facts = listed(
        count_of(predictor.calls, "call"),
        describe_odd_calls(predictor),
        f"{count_shapes(predictor)} shape{'' if predictor.distinct_shapes == 1 else 's'}",
        spread and f"median {format_call_time(spread.median)}, p99 {format_call_time(spread.p99)}",
        peak,
        describe_peak_inputs(predictor),
    )
    return f"{predictor.name}: {facts}"


def predictor_table(summary: Summary, screen: Screen, room: int) -> Lines:
    """Fit the predictors into `room` lines. Their details give way first, and then those that matter least."""
    predictors = summary.predictors
    if not predictors:
        return []
    footnote: Lines = []
    if any(predictor.overlapped_calls for predictor in predictors):
        footnote = screen.paragraph(
            "*", "Some of its calls overlapped others in threads, and do not count for its peak.", 2, ""
        )
    room = max(room, SHORTEST_TABLE) - len(footnote) - 1

    if len(predictors) > room:
        weightiest = sorted(predictors, key=lambda predictor: _weight(predictor, summary), reverse=True)
        shown, hidden = weightiest[: room - 1], weightiest[room - 1 :]
        calls = count_of(sum(predictor.calls for predictor in hidden), "call")
        rest = screen.paragraph("", f"{len(hidden)} more, with {calls}. See summary --json.", 0)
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
    facts = "; ".join(filter(None, [describe_odd_calls(predictor), inputs and f"peak with {inputs}"]))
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
    cells["in call"] = f"{predictor.peak_call:,}" if predictor.peak_call else "-"
    return cells


def _rows(predictors: list[PredictorFigures], screen: Screen) -> Lines:
    """Return the header and a row for each. No figure is cut, so the names get what the figures leave."""
    cells = list(map(_cells, predictors))
    widths = {title: _GAP + max(len(title), *(len(row[title]) for row in cells)) for title in cells[0]}
    longest_name = max(cell_len(screen.safe(predictor.name)) for predictor in predictors) + len(_OVERLAP_MARK)
    if WIDTH - sum(widths.values()) < min(longest_name, _ROOM_FOR_A_NAME):
        del widths["slowest"]
    name_width = WIDTH - sum(widths.values())

    rows = []
    for predictor, row in zip(predictors, cells, strict=True):
        mark = _OVERLAP_MARK if predictor.overlapped_calls else ""
        rows.append([screen.name(predictor.name, name_width - len(mark)) + mark, *(row[title] for title in widths)])
    columns = " ".join([f"<{name_width}", *(f">{width}" for width in widths.values())])
    return screen.table(columns, rows, ["Predictor", *widths])
