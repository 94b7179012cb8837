"""Shows a run as it goes: on one screen of 80 by 24, or as plain lines for a pipe."""

from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from paddle_trainer.analysis.figures import Finding, RankSummary, Summary
from paddle_trainer.analysis.findings import kind_of
from paddle_trainer.analysis.following import FollowedRun
from paddle_trainer.analysis.following_calls import RECENT_SECONDS
from paddle_trainer.language import joined, tr
from paddle_trainer.report.gauges import MemoryGauge, call_gauges, equal_parts, step_gauges
from paddle_trainer.report.predictors import SHORTEST_TABLE, describe_predictor, predictor_table
from paddle_trainer.report.screen import WIDTH, Lines, Screen
from paddle_trainer.report.sentences import (
    SEVERITIES,
    STYLES,
    count_calls,
    count_ranks,
    describe_ending,
    describe_finding,
    describe_model,
    describe_run,
    describe_tensor_peak,
    label_of,
    listed,
    seconds_by_phase,
    shown_status,
)

HEIGHT = 23  # the cursor takes the last line
_LABEL = 10
_ROOM = WIDTH - _LABEL
_MOST_ROWS = 4
_ROOM_FOR_A_FINDING = 3
_MAP_LINES, _MAP_WIDTH = 2, 64
# The gravest first, since one mark may stand for several ranks.
_MARKS = {"out_of_memory": "M", "killed": "K", "failed": "F", "stuck": "S", "no_trace": "?", "unknown": "u"}
_MARKS |= {"running": ".", "finished": "="}
_STATES = list(_MARKS)


def screen_lines(run: FollowedRun, summary: Summary, screen: Screen) -> Lines:
    name = describe_run(summary, screen.name(describe_model(summary), 30))
    lines = screen.paragraph(tr("Run"), name, _LABEL, most_lines=1)
    lines += screen.paragraph(tr("Status"), describe_ending(summary), _LABEL, most_lines=2)
    for label, text in (
        (tr("Progress"), _progress(run, summary)),
        ("", _progress_bar(summary, screen)),
        *_memory(run, summary, screen),
        (tr("Card"), _utilisation(run, summary)),
        (tr("Time"), _time(summary)),
    ):
        if text:
            lines += screen.paragraph(label, text, _LABEL, most_lines=1)
    peak = _peak(summary)
    if peak:
        lines += screen.paragraph(tr("Peak"), peak, _LABEL, most_lines=2)
    lines += _ranks(run, summary, screen)
    return lines + _predictors_and_findings(summary, screen, HEIGHT - len(lines))


def _predictors_and_findings(summary: Summary, screen: Screen, room: int) -> Lines:
    """The table has its shortest form at least, unless that would leave the gravest finding no room."""
    shortest = len(predictor_table(summary, screen, SHORTEST_TABLE))
    if room - shortest < _ROOM_FOR_A_FINDING:
        return _findings(_worth_showing(summary), screen, room)
    findings = _findings(_worth_showing(summary), screen, room - shortest)
    return predictor_table(summary, screen, room - len(findings)) + findings


def _peak(summary: Summary) -> str | None:
    if not (summary.is_of_calls and summary.peak.tensor_bytes):
        return None
    return describe_tensor_peak(summary)


def _progress_of_calls(run: FollowedRun, summary: Summary) -> str:
    """A rate holds only until the next call is overdue."""
    calls, rate = count_calls(summary.calls), run.ranks[summary.peak_rank].call_rate.per_second()
    idle = summary.last.seconds_ago
    if rate is None or idle is None or idle > RECENT_SECONDS + 1 / rate:
        return calls
    if rate < 1:
        return tr("{calls}, one every {interval:seconds}", calls=calls, interval=1 / rate)
    rounded = f"{rate:,.{0 if rate > 10 else 1}f}"
    return tr("{calls}, {rate} a second", calls=calls, rate=rounded)


def _progress(run: FollowedRun, summary: Summary) -> str:
    if summary.is_of_calls:
        return _progress_of_calls(run, summary)
    if summary.last.stage == "test" and not summary.steps.count:  # a service, before its first call is on record
        return ""
    steps, pace = summary.steps, run.ranks[summary.peak_rank].seconds_per_step()
    done, planned = steps.last or 0, steps.planned_last
    facts = [tr("step {step:,}", step=done)]
    if planned:
        facts = [tr("step {step:,} of {planned:,}", step=done, planned=planned)]
    if pace:
        facts.append(tr("{pace:seconds} each", pace=pace))
    if pace and planned and planned > done and summary.status == "running" and not summary.stall:
        facts.append(tr("{time:seconds} left", time=pace * (planned - done)))
    if steps.tokens_per_second:
        facts.append(tr("{rate:,.0f} tokens/s", rate=steps.tokens_per_second))
    return listed(*facts)


def _progress_bar(summary: Summary, screen: Screen) -> str | None:
    if not summary.steps.planned_last:
        return None
    share = (summary.steps.last or 0) / summary.steps.planned_last
    return f"{screen.bar(share, _ROOM - 6)} {share:.0%}".strip()


def _gauges(run: FollowedRun, summary: Summary) -> list[MemoryGauge]:
    rank = run.ranks[summary.peak_rank]
    if summary.is_of_calls:
        return call_gauges(rank, summary)
    return step_gauges(rank, summary)


def _memory(run: FollowedRun, summary: Summary, screen: Screen) -> Iterator[tuple[str, str]]:
    for index, gauge in enumerate(_gauges(run, summary)):
        yield "" if index else tr("Memory"), gauge.words
        yield "", gauge.sparkline(screen)


def _utilisation(run: FollowedRun, summary: Summary) -> str | None:
    percent = run.utilisation()
    if percent is None or summary.status != "running":
        return None
    if len(run.ranks) > 1:
        return tr("{percent:.0f}% busy on average", percent=percent)
    return tr("{percent:.0f}% busy", percent=percent)


def _time(summary: Summary) -> str:
    spent = seconds_by_phase(summary)
    total = sum(spent.values())
    return listed(*(f"{label_of(phase)} {seconds / total:.0%}" for phase, seconds in spent.items()))


def _ranks(run: FollowedRun, summary: Summary, screen: Screen) -> Lines:
    """Show a row for each of a few ranks. Of many, show a map of all and rows for the ones that matter."""
    if summary.world_size == 1:
        return []
    states = dict.fromkeys(summary.missing_ranks, "no_trace")
    states |= {rank.rank: shown_status(rank) for rank in summary.ranks}
    stall = summary.stall
    for rank in summary.ranks:
        if stall and stall.rank == rank.rank and rank.status == "running":
            states[rank.rank] = "stuck"
    counts = Counter(states.values())
    present = sorted(counts, key=_STATES.index)
    tallies = {state: tr("{count:,} {status}", count=counts[state], status=label_of(state)) for state in present}

    if summary.world_size > _MOST_ROWS:
        legend = listed(*(f"{tally} ({_MARKS[state]})" for state, tally in tallies.items()))
        lines = screen.paragraph(tr("Ranks"), legend, _LABEL, most_lines=1) + _map_of_ranks(states)
    else:
        legend = listed(*tallies.values())
        lines = screen.paragraph(tr("Ranks"), legend, _LABEL, most_lines=1)

    notable = summary.notable_ranks()
    gravest_first = sorted(
        summary.ranks, key=lambda rank: (_STATES.index(states[rank.rank]), rank.rank not in notable, rank.last.step)
    )
    for rank in sorted(gravest_first[:_MOST_ROWS], key=lambda rank: rank.rank):
        lines += screen.paragraph(f"{rank.rank:>7}", _rank_row(run, rank, states[rank.rank]), _LABEL, "", most_lines=1)
    return lines


def _map_of_ranks(states: dict[int, str]) -> Lines:
    gravities = [_STATES.index(states[rank]) for rank in sorted(states)]
    marks = "".join(_MARKS[_STATES[min(part)]] for part in equal_parts(gravities, _MAP_WIDTH * _MAP_LINES))
    return [Text(" " * _LABEL + marks[start : start + _MAP_WIDTH]) for start in range(0, len(marks), _MAP_WIDTH)]


def _rank_row(run: FollowedRun, rank: RankSummary, state: str) -> str:
    doing = rank.last.phase if rank.last.stage == "train" else rank.last.stage
    facts = [label_of(state), tr("step {step:,}", step=rank.last.step), doing and label_of(doing)]
    if run.ranks[rank.rank].digest.service:
        facts = [label_of(state), count_calls(run.ranks[rank.rank].digest.call_count)]
    if rank.peak.tensor_bytes:
        facts.append(tr("peak {size:bytes}", size=rank.peak.tensor_bytes))
    pulse = run.ranks[rank.rank].digest.pulse
    if rank.status == "running" and pulse and pulse.utilisation is not None:
        facts.append(tr("{percent:.0f}% busy", percent=pulse.utilisation))
    return listed(*facts)


def _worth_showing(summary: Summary) -> list[Finding]:
    return [finding for finding in summary.findings if finding.id != "dominant_part"]


def _findings(findings: list[Finding], screen: Screen, room: int) -> Lines:
    lines: Lines = []
    for shown, finding in enumerate(findings):
        left = room - len(lines)
        if shown + 1 < len(findings):  # a line for the names of the rest
            left -= 1
        if shown and left < 2:
            rest = joined((hidden.id for hidden in findings[shown:]), "names")
            return lines + screen.paragraph(tr("More"), rest, _LABEL, most_lines=1)
        label = SEVERITIES[finding.severity].say()
        lines += screen.paragraph(label, describe_finding(finding), _LABEL, STYLES[finding.severity], min(left, 4))
    return lines


class PlainLines:
    """Gives a line when the run has moved on, and one for each new finding or predictor."""

    def __init__(self) -> None:
        self._shown: set[object] = set()
        self._state: object = None

    def news(self, run: FollowedRun, summary: Summary, *, with_progress: bool) -> Iterator[str]:
        state = summary.run, summary.status, summary.steps.last, summary.last.stage, summary.calls
        if with_progress and state != self._state:
            self._state = state
            facts = [describe_ending(summary), _progress(run, summary)]
            facts += [gauge.words for gauge in _gauges(run, summary)]
            if summary.world_size > 1:
                facts.append(count_ranks(len(summary.ranks)))
            yield joined(filter(None, facts), "semicolons")
            yield from self._predictors(summary)
        for finding in _worth_showing(summary):
            kind = summary.run, kind_of(finding), finding.severity, finding.rank
            if kind not in self._shown:
                self._shown.add(kind)
                yield tr("{name}: {text}", name=SEVERITIES[finding.severity], text=describe_finding(finding))

    def _predictors(self, summary: Summary) -> Iterator[str]:
        """Tell of each again when its peak has moved, when its calls have doubled, and at the end."""
        lines: dict[object, str] = {}
        peak = _peak(summary)
        if peak:
            lines[summary.peak.predictor, summary.peak.call] = tr("peak {tensors}", tensors=peak)
        for predictor in summary.predictors:
            key = predictor.name, predictor.peak_call, predictor.calls.bit_length(), summary.status
            lines[key] = describe_predictor(predictor)
        for state, line in lines.items():
            if line and (summary.run, state) not in self._shown:
                self._shown.add((summary.run, state))
                yield f"  {line}"
