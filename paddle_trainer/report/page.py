"""Renders the report as one HTML file that needs nothing else."""

import math
from collections import defaultdict
from datetime import datetime, timezone
from importlib import resources
from typing import NamedTuple

import jinja2
from msgspec import Struct
from msgspec.structs import asdict
from plotly.offline import get_plotlyjs

from paddle_trainer.analysis.figures import LineFigures, PredictorFigures, Summary, shown_parts
from paddle_trainer.analysis.wording import in_words, printable
from paddle_trainer.analysis.wording.phrases import limit_name
from paddle_trainer.report import predictors, sentences
from paddle_trainer.report.charts import chart_data
from paddle_trainer.trace.frames import file_name, is_plumbing
from paddle_trainer.trace.reader import Trace
from paddle_trainer.units import SECOND, format_bytes, format_seconds

_MOST_RANKS_CHARTED = 8
_MOST_LINES = 20


class _Share(NamedTuple):
    name: str
    amount: float
    percent: float


class _TimeAxis(NamedTuple):
    """A logarithmic scale for the times of all predictors' calls."""

    fastest: float
    slowest: float

    def percent(self, seconds: float) -> float:
        if not 0 < self.fastest < seconds <= self.slowest:
            return 0
        return round(100 * math.log(seconds / self.fastest) / math.log(self.slowest / self.fastest), 1)


def charted(summary: Summary, traces: list[Trace]) -> list[Trace]:
    """Pick the ranks that get charts over time, the notable ones first."""
    by_rank = {trace.header.rank: trace for trace in traces if trace.header}
    ranks = dict.fromkeys(rank for rank in (*summary.notable_ranks(), *by_rank) if rank in by_rank)
    return [by_rank[rank] for rank in ranks][:_MOST_RANKS_CHARTED]


def render_page(summary: Summary, traces: list[Trace]) -> str:
    """Render the page, with charts over time for the ranks of `traces`."""
    return (
        _environment()
        .get_template("page.html")
        .render(
            summary=summary,
            charts=chart_data(summary, traces),
            style=_read_template("page.css"),
            scripts=[_read_template(name) for name in ("cursor.js", "page.js")],
            plotly=get_plotlyjs(),
        )
    )


def _read_template(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "advice_after": lambda finding, earlier: sentences.advice_after(earlier, finding),
        "bytes": lambda size: "n/a" if size is None else format_bytes(size),
        "seconds": lambda seconds: "n/a" if seconds is None else format_seconds(seconds),
        "by_layer": _by_layer,
        "call_time": predictors.format_call_time,
        "file_name": file_name,
        "count": "{:,}".format,
        "date": _date,
        "inputs": predictors.describe_inputs,
        "is_plumbing": is_plumbing,
        "library_path": _library_path,
        "limit_name": limit_name,
        "measured_pass": sentences.describe_measured_pass,
        "model_name": sentences.describe_model,
        "moment": sentences.describe_moment,
        "odd_calls": predictors.describe_odd_calls,
        "offload": sentences.describe_offload,
        "peak_inputs": predictors.describe_peak_inputs,
        "peak_moment": sentences.describe_peak_moment,
        "printable": printable,
        "shapes": predictors.count_shapes,
        "shares": _shares,
        "shown_parts": shown_parts,
        "time_axis": _time_axis,
        "words": in_words,
    }
    return environment


def _by_layer(lines: list[LineFigures]) -> list[tuple[str, list[tuple[LineFigures, int]]]]:
    parts = sorted(((size, layer, line) for line in lines for layer, size in line.layers.items()), key=lambda p: -p[0])
    groups: defaultdict[str, list[tuple[LineFigures, int]]] = defaultdict(list)
    for size, layer, line in parts[:_MOST_LINES]:
        groups[layer].append((line, size))
    return list(groups.items())


def _time_axis(figures: list[PredictorFigures]) -> _TimeAxis | None:
    spreads = [predictor.call_seconds for predictor in figures if predictor.call_seconds]
    if not spreads:
        return None
    return _TimeAxis(min(spread.fastest for spread in spreads), max(spread.slowest for spread in spreads))


def _library_path(file: str) -> str:
    """Shorten a path so that it names none of the user's folders, since a page is passed around."""
    _, packages, inside = file.replace("\\", "/").rpartition("-packages/")
    if packages:
        return inside
    return file_name(file)


def _shares(parts: Struct | dict[str, float]) -> list[_Share]:
    amounts: dict[str, float] = parts if isinstance(parts, dict) else asdict(parts)
    total = sum(amounts.values())
    if not total:
        return [_Share(name, amount, 0) for name, amount in amounts.items()]
    return [_Share(name, amount, 100 * amount / total) for name, amount in amounts.items()]


def _date(nanoseconds: int) -> str:
    try:
        return f"{datetime.fromtimestamp(nanoseconds // SECOND, timezone.utc):%Y-%m-%d %H:%M} UTC"
    except (OverflowError, OSError, ValueError):  # outside the calendar
        return ""
