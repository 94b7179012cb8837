"""The report as one HTML file that needs nothing else."""

from datetime import datetime, timezone
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from msgspec import Struct
from msgspec.structs import asdict
from plotly.offline import get_plotlyjs

from paddle_trainer.analysis.headroom import limit_name
from paddle_trainer.analysis.series import Series
from paddle_trainer.analysis.summary import Summary
from paddle_trainer.analysis.wording import advice_after, describe_place
from paddle_trainer.report.charts import layer_chart, memory_chart, time_chart
from paddle_trainer.trace.lines import Advance
from paddle_trainer.trace.reader import Trace, read_records
from paddle_trainer.units import SECOND, format_bytes, format_duration

_MOST_RANKS_CHARTED = 8
_STRETCHES = 8000  # for all charted ranks together, which bounds the file's size
_MOST_STRETCHES_A_RANK = 2000  # more than a screen has pixels


class Share(NamedTuple):
    name: str
    amount: float
    percent: float


def charted(summary: Summary, traces: list[Trace]) -> list[Trace]:
    """The ranks that get charts over time, most telling first: those that peaked, failed or have findings."""
    by_rank = {trace.header.rank: trace for trace in traces if trace.header}
    telling = [summary.peak_rank, summary.first_failed_rank, *(finding.rank for finding in summary.findings)]
    ranks = dict.fromkeys(rank for rank in (*telling, *by_rank) if rank is not None and rank in by_rank)
    return [by_rank[rank] for rank in ranks][:_MOST_RANKS_CHARTED]


def render_page(summary: Summary, traces: list[Trace], advance: Advance = lambda size: None) -> str:
    """`traces` are the ranks to chart over time."""
    stretches = min(_STRETCHES // len(traces), _MOST_STRETCHES_A_RANK)
    ranks = []
    for trace in traces:
        series = Series(read_records(trace, advance), stretches)
        rank = trace.header.rank if trace.header else 0
        ranks.append({"rank": rank, "memory": memory_chart(series), "time": time_chart(series)})
    templates = resources.files(__package__) / "templates"
    return (
        _environment()
        .from_string((templates / "page.html").read_text(encoding="utf-8"))
        .render(
            summary=summary,
            charts={"ranks": ranks, "layers": layer_chart(summary.layers)},
            style=(templates / "page.css").read_text(encoding="utf-8"),
            script=(templates / "page.js").read_text(encoding="utf-8"),
            plotly=get_plotlyjs(),
        )
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "advice_after": lambda finding, earlier: advice_after(earlier, finding),
        "bytes": lambda size: "n/a" if size is None else format_bytes(size),
        "seconds": lambda seconds: "n/a" if seconds is None else format_duration(seconds * SECOND),
        "count": "{:,}".format,
        "date": _date,
        "limit_name": lambda kind: limit_name(kind).partition(" (")[0],
        "place": lambda at: describe_place(at.stage, at.step, at.phase),
        "shares": _shares,
        "words": lambda name: name.replace("_", " "),
    }
    return environment


def _shares(parts: Struct) -> list[Share]:
    amounts: dict[str, Any] = asdict(parts)
    total = sum(amounts.values())
    return [Share(name, amount, 100 * amount / total if total else 0) for name, amount in amounts.items()]


def _date(nanoseconds: int) -> str:
    try:
        return f"{datetime.fromtimestamp(nanoseconds // SECOND, timezone.utc):%Y-%m-%d %H:%M} UTC"
    except (OverflowError, OSError, ValueError):  # outside the calendar
        return ""
