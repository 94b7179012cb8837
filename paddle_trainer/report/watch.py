"""Shows a run as it goes: on one screen of 80 by 24, or as plain lines for a pipe."""

from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from paddle_trainer.analysis.figures import DEVICE, Finding, Headroom, RankSummary, Summary
from paddle_trainer.analysis.findings import kind_of
from paddle_trainer.analysis.following import FollowedRun
from paddle_trainer.analysis.wording import count_of
from paddle_trainer.analysis.wording.phrases import limit_name
from paddle_trainer.report.screen import WIDTH, Lines, Screen
from paddle_trainer.report.sentences import (
    STYLES,
    describe_ending,
    describe_finding,
    describe_status,
    listed,
    seconds_by_phase,
)
from paddle_trainer.units import format_bytes, format_seconds

HEIGHT = 23  # the cursor takes the last line
_LABEL = 10
_ROOM = WIDTH - _LABEL
_MOST_ROWS = 4
_MAP_LINES, _MAP_WIDTH = 2, 64
_LEVELS, _PLAIN_LEVELS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
# The gravest first, since one mark may stand for several ranks.
_MARKS = {"out of memory": "M", "killed": "K", "failed": "F", "stuck": "S", "no trace": "?", "unknown": "u"}
_MARKS |= {"running": ".", "finished": "="}
_STATES = list(_MARKS)


def screen_lines(run: FollowedRun, summary: Summary, screen: Screen) -> Lines:
    name = f"{summary.run}: {screen.name(summary.settings.model.name, 30)} on {summary.settings.device}"
    lines = screen.paragraph("Run", name, _LABEL, most_lines=1)
    lines += screen.paragraph("Status", describe_ending(summary), _LABEL, most_lines=2)
    for label, text in (
        ("Progress", _progress(run, summary)),
        ("", _progress_bar(summary, screen)),
        ("Memory", _memory(run, summary)),
        ("", _memory_over_time(run, summary, screen)),
        ("Card", _utilisation(run, summary)),
        ("Time", _time(summary)),
    ):
        if text:
            lines += screen.paragraph(label, text, _LABEL, most_lines=1)
    lines += _ranks(run, summary, screen)
    return lines + _findings(_worth_showing(summary), screen, HEIGHT - len(lines))


def _progress(run: FollowedRun, summary: Summary) -> str:
    steps, pace = summary.steps, run.ranks[summary.peak_rank].seconds_per_step()
    done, planned = steps.last or 0, steps.planned_last
    facts = [f"step {done:,}"]
    if planned:
        facts = [f"step {done:,} of {planned:,}"]
    if pace:
        facts.append(f"{format_seconds(pace)} each")
    if pace and planned and planned > done and summary.status == "running" and not summary.stall:
        facts.append(f"{format_seconds(pace * (planned - done))} left")
    if steps.tokens_per_second:
        facts.append(f"{steps.tokens_per_second:,.0f} tokens/s")
    return ", ".join(facts)


def _progress_bar(summary: Summary, screen: Screen) -> str | None:
    if not summary.steps.planned_last:
        return None
    share = (summary.steps.last or 0) / summary.steps.planned_last
    return f"{screen.bar(share, _ROOM - 6)} {share:.0%}".strip()


def _tightest_room(run: FollowedRun, summary: Summary) -> Headroom | None:
    """Return the tightest limit of the memory that the fullest rank trains in."""
    on_device = run.ranks[summary.peak_rank].is_on_device
    return next((room for room in summary.headroom if (room.kind == DEVICE) == on_device), None)


def _ceiling(room: Headroom) -> int:
    return max(room.limit_bytes - room.taken_bytes, 1)


def _memory(run: FollowedRun, summary: Summary) -> str | None:
    rank, room = run.ranks[summary.peak_rank], _tightest_room(run, summary)
    size = rank.memory_now()
    if not size:
        return None
    words = f"{format_bytes(size)} {'reserved' if rank.is_on_device else 'resident'}"
    if room:
        words += f" of {format_bytes(_ceiling(room))} ({limit_name(room.kind)})"
    if summary.world_size > 1:
        words += f", rank {summary.peak_rank}"
    return words


def _memory_over_time(run: FollowedRun, summary: Summary, screen: Screen) -> str | None:
    """Draw a sparkline in which a full cell is the limit."""
    sizes, room = run.ranks[summary.peak_rank].memory_over_time(), _tightest_room(run, summary)
    if not sizes:
        return None
    levels = _LEVELS
    if screen.safe(_LEVELS) != _LEVELS:
        levels = _PLAIN_LEVELS
    top = _ceiling(room) if room else max(*sizes, 1)
    peaks = map(max, _equal_parts(sizes, _ROOM - 20))
    cells = "".join(levels[min(max(size * len(levels) // top, 0), len(levels) - 1)] for size in peaks)
    return f"{cells} peak {format_bytes(max(sizes))}"


def _equal_parts(items: list[int], most: int) -> Iterator[list[int]]:
    count = min(len(items), most)
    return (items[part * len(items) // count : (part + 1) * len(items) // count] for part in range(count))


def _utilisation(run: FollowedRun, summary: Summary) -> str | None:
    percent = run.utilisation()
    if percent is None or summary.status != "running":
        return None
    if len(run.ranks) > 1:
        return f"{percent:.0f}% busy on average"
    return f"{percent:.0f}% busy"


def _time(summary: Summary) -> str:
    spent = seconds_by_phase(summary)
    total = sum(spent.values())
    return ", ".join(f"{phase} {seconds / total:.0%}" for phase, seconds in spent.items())


def _ranks(run: FollowedRun, summary: Summary, screen: Screen) -> Lines:
    """Show a row for each of a few ranks. Of many, show a map of all and rows for the ones that matter."""
    if summary.world_size == 1:
        return []
    states = dict.fromkeys(summary.missing_ranks, "no trace")
    states |= {rank.rank: describe_status(rank) for rank in summary.ranks}
    stall = summary.stall
    for rank in summary.ranks:
        if stall and stall.rank == rank.rank and rank.status == "running":
            states[rank.rank] = "stuck"
    counts = Counter(states.values())
    present = sorted(counts, key=_STATES.index)

    if summary.world_size > _MOST_ROWS:
        legend = ", ".join(f"{counts[state]:,} {state} ({_MARKS[state]})" for state in present)
        lines = screen.paragraph("Ranks", legend, _LABEL, most_lines=1) + _map_of_ranks(states)
    else:
        legend = ", ".join(f"{counts[state]:,} {state}" for state in present)
        lines = screen.paragraph("Ranks", legend, _LABEL, most_lines=1)

    notable = summary.notable_ranks()
    gravest_first = sorted(
        summary.ranks, key=lambda rank: (_STATES.index(states[rank.rank]), rank.rank not in notable, rank.last.step)
    )
    for rank in sorted(gravest_first[:_MOST_ROWS], key=lambda rank: rank.rank):
        lines += screen.paragraph(f"{rank.rank:>7}", _rank_row(run, rank, states[rank.rank]), _LABEL, "", most_lines=1)
    return lines


def _map_of_ranks(states: dict[int, str]) -> Lines:
    gravities = [_STATES.index(states[rank]) for rank in sorted(states)]
    marks = "".join(_MARKS[_STATES[min(part)]] for part in _equal_parts(gravities, _MAP_WIDTH * _MAP_LINES))
    return [Text(" " * _LABEL + marks[start : start + _MAP_WIDTH]) for start in range(0, len(marks), _MAP_WIDTH)]


def _rank_row(run: FollowedRun, rank: RankSummary, state: str) -> str:
    doing = rank.last.phase if rank.last.stage == "train" else rank.last.stage
    facts = [state, f"step {rank.last.step:,}", doing]
    if rank.peak.tensor_bytes:
        facts.append(f"peak {format_bytes(rank.peak.tensor_bytes)}")
    pulse = run.ranks[rank.rank].digest.pulse
    if rank.status == "running" and pulse and pulse.utilisation is not None:
        facts.append(f"{pulse.utilisation}% busy")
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
            rest = ", ".join(hidden.id for hidden in findings[shown:])
            return lines + screen.paragraph("More", rest, _LABEL, most_lines=1)
        label = finding.severity.capitalize()
        lines += screen.paragraph(label, describe_finding(finding), _LABEL, STYLES[finding.severity], min(left, 4))
    return lines


class PlainLines:
    """Gives a line when the run has moved on, and one for each new finding."""

    def __init__(self) -> None:
        self._shown: set[object] = set()
        self._state: object = None

    def news(self, run: FollowedRun, summary: Summary, *, with_progress: bool) -> Iterator[str]:
        state = summary.run, summary.status, summary.steps.last, summary.last.stage
        if with_progress and state != self._state:
            self._state = state
            facts = [describe_ending(summary), _progress(run, summary), _memory(run, summary)]
            if summary.world_size > 1:
                facts.append(count_of(len(summary.ranks), "rank"))
            yield "; ".join(filter(None, facts))
        for finding in _worth_showing(summary):
            kind = summary.run, kind_of(finding), finding.severity, finding.rank
            if kind not in self._shown:
                self._shown.add(kind)
                yield f"{finding.severity.capitalize()}: {describe_finding(finding)}"
