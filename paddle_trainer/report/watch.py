"""A run as it goes: one screen of 80 by 24, or plain lines for a pipe."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import asdict
from rich.text import Text

from paddle_trainer.analysis.figures import DEVICE, Finding, RankSummary, Summary, telling_ranks
from paddle_trainer.analysis.findings import kind_of
from paddle_trainer.analysis.following import FollowedRun
from paddle_trainer.analysis.wording import count_of, limit_name
from paddle_trainer.report.screen import WIDTH, Lines, Screen
from paddle_trainer.report.terminal import STYLES, describe_ending, describe_finding, describe_status
from paddle_trainer.units import format_bytes, format_seconds

HEIGHT = 23  # the cursor takes the last line
_LABEL = 10
_ROOM = WIDTH - _LABEL
_MOST_ROWS = 4
_MAP_LINES = 2
_LEVELS, _PLAIN_LEVELS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
# The gravest first, since one mark may stand for several ranks.
_MARKS = {"out of memory": "M", "killed": "K", "failed": "F", "stuck": "S", "no trace": "?", "unknown": "u"}
_MARKS |= {"running": ".", "finished": "="}


def screen_lines(run: FollowedRun, summary: Summary, screen: Screen) -> Lines:
    name = f"{summary.run}: {screen.name(summary.settings.model.name, 30)} on {summary.settings.device}"
    use = run.utilisation() if summary.status == "running" else None
    rows = [
        ("Run", name, 1),
        ("Status", describe_ending(summary), 2),
        ("Progress", _progress(run, summary), 1),
        ("", _progress_bar(summary, screen), 1),
        ("Memory", _memory(run, summary), 1),
        ("", _memory_over_time(run, summary, screen), 1),
        ("Card", use is not None and f"{use:.0f}% busy{' on average' if len(run.ranks) > 1 else ''}", 1),
        ("Time", _time(summary), 1),
    ]
    lines = [line for label, text, most in rows if text for line in screen.paragraph(label, text, _LABEL, "bold", most)]
    lines += _ranks(run, summary, screen)
    return lines + _findings(summary.findings, screen, HEIGHT - len(lines))


def _progress(run: FollowedRun, summary: Summary) -> str:
    steps, pace = summary.steps, run.ranks[summary.peak_rank].seconds_per_step()
    done, planned = steps.last or 0, steps.planned_last
    facts = [f"step {done:,}{f' of {planned:,}' if planned else ''}", pace and f"{format_seconds(pace)} each"]
    is_stalled = any(finding.id == "stall" and finding.severity != "info" for finding in summary.findings)
    if pace and planned and planned > done and summary.status == "running" and not is_stalled:
        facts.append(f"{format_seconds(pace * (planned - done))} left")
    facts.append(steps.tokens_per_second and f"{steps.tokens_per_second:,.0f} tokens/s")
    return ", ".join(str(fact) for fact in facts if fact)


def _progress_bar(summary: Summary, screen: Screen) -> str | None:
    share = (summary.steps.last or 0) / summary.steps.planned_last if summary.steps.planned_last else None
    return None if share is None else f"{screen.bar(share, _ROOM - 6)} {share:.0%}".strip()


def _limit(run: FollowedRun, summary: Summary) -> tuple[int, str] | None:
    """What is left of the tightest limit for the fullest rank, and its name."""
    on_device = run.ranks[summary.peak_rank].is_on_device
    room = next((room for room in summary.headroom if (room.kind == DEVICE) == on_device), None)
    return (max(room.limit_bytes - room.taken_bytes, 1), limit_name(room.kind)) if room else None


def _memory(run: FollowedRun, summary: Summary) -> str | None:
    rank, limit = run.ranks[summary.peak_rank], _limit(run, summary)
    pulse, step = rank.digest.pulse, rank.digest.steps.last
    usage = step and (step.reserved if rank.is_on_device else step.rss)
    now = pulse.rss if pulse and not rank.is_on_device else usage and usage.end
    if not now:
        return None
    within = f" of {format_bytes(limit[0])} ({limit[1]})" if limit else ""
    whose = f", rank {summary.peak_rank}" if summary.world_size > 1 else ""
    return f"{format_bytes(now)} {'reserved' if rank.is_on_device else 'resident'}{within}{whose}"


def _memory_over_time(run: FollowedRun, summary: Summary, screen: Screen) -> str | None:
    """A full cell is the limit."""
    sizes, limit = run.ranks[summary.peak_rank].memory(), _limit(run, summary)
    if not sizes:
        return None
    levels = _LEVELS if screen.safe(_LEVELS) == _LEVELS else _PLAIN_LEVELS
    top = limit[0] if limit else max(*sizes, 1)
    peaks = map(max, _shared_out(sizes, _ROOM - 20))
    cells = "".join(levels[min(max(size * len(levels) // top, 0), len(levels) - 1)] for size in peaks)
    return f"{cells} peak {format_bytes(max(sizes))}"


def _shared_out(items: list[int], most: int) -> Iterator[list[int]]:
    count = min(len(items), most)
    return (items[part * len(items) // count : (part + 1) * len(items) // count] for part in range(count))


def _time(summary: Summary) -> str | None:
    spent: dict[str, float] = asdict(summary.time) if summary.time else {}
    if not (total := sum(spent.values())):
        return None
    if summary.steps.merged:
        spent["fwd+backward"] = spent.pop("forward") + spent.pop("backward")
    return ", ".join(f"{phase} {seconds / total:.0%}" for phase, seconds in spent.items())


def _state(rank: RankSummary, stuck: set[int | None]) -> str:
    return "stuck" if rank.status == "running" and rank.rank in stuck else describe_status(rank)


def _ranks(run: FollowedRun, summary: Summary, screen: Screen) -> Lines:
    """A row for each of a few ranks. Of many, a map of all and rows for the ones that matter."""
    if summary.world_size == 1:
        return []
    stuck = {finding.rank for finding in summary.findings if finding.id == "stall" and finding.severity != "info"}
    states = dict.fromkeys(summary.missing_ranks, "no trace") | {r.rank: _state(r, stuck) for r in summary.ranks}
    order = list(_MARKS)
    counts = sorted(Counter(states.values()).items(), key=lambda count: order.index(count[0]))
    has_map = summary.world_size > _MOST_ROWS
    legend = ", ".join(f"{count:,} {state}{f' ({_MARKS[state]})' if has_map else ''}" for state, count in counts)
    lines = screen.paragraph("Ranks", legend, _LABEL, most_lines=1)
    if has_map:
        gravities = [order.index(states[rank]) for rank in sorted(states)]
        marks = "".join(_MARKS[order[min(part)]] for part in _shared_out(gravities, 64 * _MAP_LINES))
        lines += [Text(" " * _LABEL + marks[start : start + 64]) for start in range(0, len(marks), 64)]
    named = telling_ranks(summary)
    telling = sorted(summary.ranks, key=lambda r: (order.index(states[r.rank]), r.rank not in named, r.last.step))
    for rank in sorted(telling[:_MOST_ROWS], key=lambda rank: rank.rank):
        lines += screen.paragraph(f"{rank.rank:>7}", _rank_row(run, rank, states[rank.rank]), _LABEL, "", most_lines=1)
    return lines


def _rank_row(run: FollowedRun, rank: RankSummary, state: str) -> str:
    pulse = run.ranks[rank.rank].digest.pulse if rank.status == "running" else None
    facts = [
        f"{state}, step {rank.last.step:,}, {rank.last.phase if rank.last.stage == 'train' else rank.last.stage}",
        rank.peak.tensor_bytes and f"peak {format_bytes(rank.peak.tensor_bytes)}",
        pulse and pulse.utilisation is not None and f"{pulse.utilisation}% busy",
    ]
    return ", ".join(str(fact) for fact in facts if fact)


def _worth_showing(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.id != "dominant_part"]


def _findings(findings: list[Finding], screen: Screen, room: int) -> Lines:
    lines: Lines = []
    findings = _worth_showing(findings)
    for shown, finding in enumerate(findings):
        left = room - len(lines) - (shown + 1 < len(findings))
        if lines and left < 2:
            rest = ", ".join(each.id for each in findings[shown:])
            return lines + screen.paragraph("More", rest, _LABEL, most_lines=1)
        label = finding.severity.capitalize()
        lines += screen.paragraph(label, describe_finding(finding), _LABEL, STYLES[finding.severity], min(left, 4))
    return lines


class PlainLines:
    """A line when the run has moved on, and one for each new finding."""

    def __init__(self) -> None:
        self._said: set[object] = set()
        self._state: object = None

    def news(self, run: FollowedRun, summary: Summary, *, with_progress: bool) -> Iterator[str]:
        state = summary.run, summary.status, summary.steps.last, summary.last.stage
        if with_progress and state != self._state:
            self._state = state
            ranks = count_of(len(summary.ranks), "rank") if summary.world_size > 1 else None
            yield "; ".join(
                filter(None, (describe_ending(summary), _progress(run, summary), _memory(run, summary), ranks))
            )
        for finding in _worth_showing(summary.findings):
            if (kind := (summary.run, kind_of(finding), finding.severity, finding.rank)) not in self._said:
                self._said.add(kind)
                yield f"{finding.severity.capitalize()}: {describe_finding(finding)}"
