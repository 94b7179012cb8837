"""Renders the report as one HTML file that needs nothing else."""

import math
from datetime import datetime, timezone
from importlib import resources
from typing import NamedTuple

import jinja2
from msgspec import Struct
from msgspec.structs import asdict, replace
from plotly.offline import get_plotlyjs

from paddle_trainer.analysis.figures import Finding, PredictorFigures, Summary, shown_parts
from paddle_trainer.analysis.wording import printable
from paddle_trainer.analysis.wording.phrases import limit_name
from paddle_trainer.language import current_language, joined, speaking, tr, tr_plural
from paddle_trainer.report import page_words, predictors, sentences
from paddle_trainer.report.charts import chart_data, read_ranks
from paddle_trainer.report.layer_tree import LayerTree
from paddle_trainer.trace.frames import file_name, is_plumbing
from paddle_trainer.trace.reader import Trace
from paddle_trainer.units import SECOND, format_bytes, format_seconds

_MOST_RANKS_CHARTED = 8
_SCRIPTS = ("common.js", "timeline.js", "memory.js", "bars.js", "layers.js", "page.js")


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
    """Pick the ranks that get charts: the notable ones, then one of each other pipeline stage, then the rest."""
    by_rank = {trace.header.rank: trace for trace in traces if trace.header}
    notable = summary.notable_ranks()
    by_stage: dict[int | None, int] = {}
    for rank in sorted(summary.ranks, key=lambda rank: rank.rank not in notable):
        by_stage.setdefault(rank.pipeline_stage, rank.rank)
    ranks = dict.fromkeys(rank for rank in (*notable, *by_stage.values(), *by_rank) if rank in by_rank)
    return [by_rank[rank] for rank in ranks][:_MOST_RANKS_CHARTED]


def render_page(summaries: dict[str, Summary], traces: list[Trace]) -> str:
    """Render a run's summary in each of its languages, with charts of `traces`. It opens in the current language."""
    environment, opening = _environment(), current_language()
    scripts = [_read_template(name) for name in _SCRIPTS]
    ranks = read_ranks(summaries[opening], traces)
    charts = chart_data(summaries[opening], ranks)
    bodies, words = {}, {}
    for language, summary in summaries.items():
        with speaking(language):
            views = [rank.view(summary) for rank in ranks]
            bodies[language] = environment.get_template("body.html").render(
                summary=summary, views=views, charts=charts, language=language
            )
            words[language] = page_words.translations_for(scripts)
    return environment.get_template("page.html").render(
        summary=summaries[opening],
        language=opening,
        bodies=bodies,
        words=words,
        charts=charts,
        style=_read_template("page.css"),
        scripts=scripts,
        plotly=get_plotlyjs(),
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
    environment.globals |= {"tr": tr, "tr_plural": tr_plural, "joined": joined}
    environment.globals["LANGUAGE_NAMES"] = page_words.LANGUAGE_NAMES
    environment.filters |= {
        "advice_after": _advice_after,
        "batch": sentences.describe_batch,
        "bytes": lambda size: tr("n/a") if size is None else format_bytes(size),
        "seconds": lambda seconds: tr("n/a") if seconds is None else format_seconds(seconds),
        "call_time": predictors.format_call_time,
        "file_name": file_name,
        "finding_title": page_words.finding_title,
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
        "severity": sentences.SEVERITIES.get,
        "shapes": predictors.count_shapes,
        "share_name": page_words.share_name,
        "shares": _shares,
        "shown_parts": shown_parts,
        "shown_status": sentences.shown_status,
        "split_code": page_words.split_code,
        "status": sentences.describe_status,
        "time_axis": _time_axis,
        "tree": LayerTree,
    }
    return environment


def _advice_after(finding: Finding, earlier: list[Finding]) -> str:
    """The page shows no ids, so it refers to an earlier finding by its title."""
    titled = [replace(other, id=page_words.finding_title(other.id)) for other in earlier]
    return sentences.advice_after(titled, finding)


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
