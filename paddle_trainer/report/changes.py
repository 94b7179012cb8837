"""Shows a comparison of two runs in 80 columns."""

from collections.abc import Callable, Iterator, Mapping

from rich.text import Text

from paddle_trainer.analysis.comparison import Comparison, FigureChange, Side
from paddle_trainer.analysis.regression import RegressionCheck
from paddle_trainer.language import Phrase, joined, tr, tr_plural
from paddle_trainer.report.predictors import format_call_time
from paddle_trainer.report.screen import Lines, Row, Screen
from paddle_trainer.report.sentences import count_calls, count_ranks, label_of, listed
from paddle_trainer.units import format_bytes, format_seconds

_REMARK = 12
_NAME = 32
_A_AND_B = f"<{_NAME} >12 >12"
_MOST_CHANGED_LAYERS = 5
_WORTH_COLOUR = 5  # percent
_LARGEST_PERCENT = 10_000  # more is a share of next to nothing
_PREDICTOR_FIGURES: dict[str, tuple[Phrase, Callable[[float], str]]] = {
    "calls": (Phrase("calls"), "{:,}".format),
    "distinct_shapes": (Phrase("shapes"), "{:,}".format),
    "typical_seconds": (Phrase("typical call after warm-up"), format_call_time),
    "median_seconds": (Phrase("median"), format_call_time),
    "p99_seconds": (Phrase("p99"), format_call_time),
    "peak_bytes": (Phrase("peak"), format_bytes),
}
_VERDICTS = {  # no message: each label is followed by its style
    "ok": (Phrase("OK"), "bold green"),
    "noise": (Phrase("Noise"), "bold yellow"),
    "regression": (Phrase("Regression"), "bold red"),
    "unknown": (Phrase("Unknown"), "bold yellow"),
}


def print_comparison(comparison: Comparison, checks: list[RegressionCheck], screen: Screen) -> None:
    most_changed = list(comparison.layers.items())[:_MOST_CHANGED_LAYERS]
    layers = {name or tr("(the model)"): change for name, change in most_changed}
    screen.print(
        _side(screen, "A", comparison.a) + _side(screen, "B", comparison.b),
        _settings(screen, comparison),
        _changes(screen, tr("Peak"), _labelled(comparison.peak), format_bytes),
        _changes(screen, tr("Tensors at the peak"), _labelled(comparison.breakdown), format_bytes),
        _changes(screen, tr("Layers' own activations"), layers, format_bytes),
        _changes(screen, tr("Typical step after warm-up"), _labelled(comparison.time), format_seconds),
        *(_predictor(screen, name, changes) for name, changes in comparison.predictors.items()),
        list(_remarks(screen, comparison, checks)),
    )


def _labelled(changes: Mapping[str, FigureChange]) -> dict[str, FigureChange]:
    return {label_of(identifier): change for identifier, change in changes.items()}


def _side(screen: Screen, name: str, side: Side) -> Lines:
    count = tr_plural("1 step", "{count:,} steps", count=side.steps)
    if side.unit == "call":
        count = count_calls(side.calls)
    facts = listed(label_of(side.status), count, side.ranks > 1 and count_ranks(side.ranks))
    return screen.paragraph(name, tr("{name}: {text}", name=side.run, text=facts), 3, most_lines=2)


def _settings(screen: Screen, comparison: Comparison) -> Lines:
    if not comparison.settings and comparison.unknown_settings:
        return [Text(screen.safe(tr("The settings that can be compared are the same.")))]
    if not comparison.settings:
        return [Text(screen.safe(tr("The recorded settings are the same.")))]
    lines = screen.table(_A_AND_B, [], (tr("Settings"), "A", "B"))
    for name, setting in comparison.settings.items():
        a, b = (screen.safe("-" if value is None else str(value)) for value in (setting.a, setting.b))
        if (a + b).isascii() and max(len(a), len(b)) < 12:
            lines += screen.table(_A_AND_B, [(screen.name(name, _NAME), a, b)])
        else:
            lines += screen.paragraph(screen.name(name, _NAME), f"{a} -> {b}", _NAME + 1, style="", most_lines=3)
    return lines


def _changes(screen: Screen, title: str, changes: Mapping[str, FigureChange], show: Callable[[float], str]) -> Lines:
    rows = [(screen.name(name, _NAME), *_cells(one, show)) for name, one in changes.items() if one.a or one.b]
    if not rows:
        return []
    return screen.table(f"{_A_AND_B} >14 >10", rows, (title, "A", "B", tr("change")))


def _predictor(screen: Screen, name: str, changes: Mapping[str, FigureChange]) -> Lines:
    figures = _PREDICTOR_FIGURES.items()
    rows = [(label.say(), *_cells(changes[figure], show)) for figure, (label, show) in figures if figure in changes]
    return screen.table(f"{_A_AND_B} >14 >10", rows, (screen.name(name, _NAME), "A", "B", tr("change")))


def _cells(change: FigureChange, show: Callable[[float], str]) -> Row:
    a, b = ("-" if figure is None else show(figure) for figure in (change.a, change.b))
    if change.a is None or change.b is None or change.a == change.b:
        return a, b
    sign, style = "+", "red"
    if change.b < change.a:
        sign, style = "-", "green"
    share = ""
    if change.percent is not None and abs(change.percent) < _LARGEST_PERCENT:
        share = f"{change.percent:+.1f}%"
        if abs(change.percent) < _WORTH_COLOUR:
            style = ""
    return a, b, Text(sign + show(abs(change.b - change.a)), style), Text(share, style)


def _remarks(screen: Screen, comparison: Comparison, checks: list[RegressionCheck]) -> Iterator[Text]:
    for label, findings in ((tr("Only in B"), comparison.new_findings), (tr("Only in A"), comparison.gone_findings)):
        if findings:
            yield from screen.paragraph(label, joined(dict.fromkeys(one.id for one in findings), "names"), _REMARK)
    for note in comparison.notes:
        yield from screen.paragraph(tr("Note"), note, _REMARK)
    for check in checks:
        verdict, style = _VERDICTS[check.verdict]
        yield from screen.paragraph(verdict.say(), check.message, _REMARK, style)
