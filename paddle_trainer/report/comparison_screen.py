"""A comparison in 80 columns."""

from collections.abc import Callable, Iterator, Mapping

from rich.console import Console
from rich.text import Text

from paddle_trainer.analysis.comparison import Change, Comparison, Side
from paddle_trainer.analysis.thresholds import Check
from paddle_trainer.analysis.wording import count_of
from paddle_trainer.report.terminal_text import Typesetter
from paddle_trainer.units import SECOND, format_bytes, format_duration

_LABEL = 12
_NAME = 32
_MOST_LAYERS = 5
_WORTH_COLOUR = 5  # percent
_PEAKS = {"tensor_bytes": "tensors", "reserved_bytes": "reserved", "rss_bytes": "resident", "workers_bytes": "workers"}
_VERDICTS = {
    "ok": ("OK", "bold green"),
    "noise": ("Noise", "bold yellow"),
    "regression": ("Regression", "bold red"),
    "unknown": ("Unknown", "bold yellow"),
}


def print_comparison(comparison: Comparison, checks: list[Check], console: Console) -> None:
    typesetter = Typesetter(console)
    peaks = {_PEAKS[name]: change for name, change in comparison.peak.items()}
    layers = {name or "(the model)": change for name, change in list(comparison.layers.items())[:_MOST_LAYERS]}
    blocks = (
        [*_side(typesetter, "A", comparison.a), *_side(typesetter, "B", comparison.b)],
        _settings(typesetter, comparison),
        _table(typesetter, "Peak", peaks, format_bytes),
        _table(typesetter, "Tensors at the peak", comparison.breakdown, format_bytes),
        _table(typesetter, "Layers' own activations", layers, format_bytes),
        _table(typesetter, "Typical step after warm-up", comparison.time, lambda time: format_duration(time * SECOND)),
        list(_remarks(typesetter, comparison, checks)),
    )
    lines = [line for block in blocks if block for line in (Text(), *block)]
    for line in lines[1:]:
        line.rstrip()
        console.print(line, soft_wrap=True)


def _side(typesetter: Typesetter, name: str, side: Side) -> list[Text]:
    ranks = f", {side.ranks:,} ranks" if side.ranks > 1 else ""
    facts = f"{side.run}: {side.status.replace('_', ' ')}, {count_of(side.steps, 'step')}{ranks}"
    return typesetter.paragraph(name, facts, 3, most_lines=2)


def _settings(typesetter: Typesetter, comparison: Comparison) -> list[Text]:
    if not comparison.settings:
        return [Text("The recorded settings are the same.")]
    lines = [Text(f"{'Settings':<{_NAME}}{'A':>12}{'B':>12}", "bold")]
    for name, setting in comparison.settings.items():
        a, b = (typesetter.safe("-" if value is None else str(value)) for value in (setting.a, setting.b))
        label = typesetter.cell(name, _NAME)
        if (a + b).isascii() and max(len(a), len(b)) < 12:
            lines.append(Text(f"{label}{a:>12}{b:>12}"))
        else:
            lines += typesetter.paragraph(label, f"{a} -> {b}", _NAME + 1, style="", most_lines=3)
    return lines


def _table(
    typesetter: Typesetter, title: str, changes: Mapping[str, Change], show: Callable[[float], str]
) -> list[Text]:
    rows = [
        _row(typesetter.cell(name, _NAME), change, show) for name, change in changes.items() if change.a or change.b
    ]
    return [Text(f"{title:<{_NAME}}{'A':>12}{'B':>12}{'change':>14}", "bold"), *rows] if rows else []


def _row(label: str, change: Change, show: Callable[[float], str]) -> Text:
    a, b = ("-" if figure is None else show(figure) for figure in (change.a, change.b))
    row = Text(f"{label}{a:>12}{b:>12}")
    if change.a is None or change.b is None or change.a == change.b:
        return row
    rose, percent = change.b > change.a, change.percent
    amount = ("+" if rose else "-") + show(abs(change.b - change.a))
    share = f"{percent:+.1f}%" if percent is not None and abs(percent) < 10_000 else ""  # of next to nothing
    style = "" if percent is not None and abs(percent) < _WORTH_COLOUR else "red" if rose else "green"
    return row.append(f"{amount:>14}{share:>10}", style)


def _remarks(typesetter: Typesetter, comparison: Comparison, checks: list[Check]) -> Iterator[Text]:
    for label, findings in (("Only in B", comparison.new_findings), ("Only in A", comparison.gone_findings)):
        if findings:
            yield from typesetter.paragraph(label, ", ".join(dict.fromkeys(one.id for one in findings)), _LABEL)
    for note in comparison.notes:
        yield from typesetter.paragraph("Note", note, _LABEL)
    for check in checks:
        label, style = _VERDICTS[check.verdict]
        yield from typesetter.paragraph(label, check.message, _LABEL, style)
