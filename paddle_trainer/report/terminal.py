"""A summary on one screen of 80 columns."""

from collections.abc import Iterator
from itertools import zip_longest

from msgspec.structs import asdict
from rich.console import Console
from rich.text import Text

from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.layers import group_layers
from paddle_trainer.analysis.summary import Summary
from paddle_trainer.analysis.wording import advice_after, count_of, describe_place, describe_room, describe_shape
from paddle_trainer.report.terminal_text import WIDTH, Typesetter
from paddle_trainer.units import SECOND, format_bytes, format_duration

HEIGHT = 48
_LABEL = 10
_HALF = WIDTH // 2 + 1
_MOST_LAYERS = 4
_MOST_RANKS = 4
_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}


def print_summary(summary: Summary, console: Console) -> None:
    for line in _Screen(summary, Typesetter(console)).lines():
        line.rstrip()
        console.print(line, soft_wrap=True)


def _seconds(seconds: float) -> str:
    return format_duration(seconds * SECOND)


def _size(size: int | None, *, exact: bool = True) -> str:
    return "-" if size is None else f"{'' if exact else 'at least '}{format_bytes(size)}"


def _status(run: Summary | RankSummary) -> str:
    return "unknown" if run.status_doubt else run.status.replace("_", " ")


class _Screen:
    def __init__(self, summary: Summary, typesetter: Typesetter) -> None:
        self._summary = summary
        self._set = typesetter

    def lines(self) -> list[Text]:
        lines = list(self._overview())
        for block in (self._memory_beside_time(), self._layers(), self._ranks()):
            if block:
                lines += [Text(), *block]
        findings = self._findings(room=HEIGHT - len(lines) - 1)
        return [*lines, Text(), *findings] if findings else lines

    def _overview(self) -> Iterator[Text]:
        summary, settings = self._summary, self._summary.settings
        model = self._set.cell(settings.model.name, 36).rstrip()
        rooms = summary.headroom[: 1 if settings.device == "cpu" else 2]  # the device's, and the host's tightest
        rows = [
            ("Run", f"{summary.run}: {model} on {settings.device}"),
            ("Status", self._status()),
            ("", summary.status_doubt),
            ("Steps", self._steps()),
            ("Peak", self._tensor_peak()),
            ("" if summary.peak.tensor_bytes is not None else "Peak", self._other_peaks()),
            *zip(("Headroom", ""), map(describe_room, rooms), strict=False),
            ("Note", " ".join(note for topic, note in summary.notes.items() if topic != "trace")),
        ]
        for label, text in rows:
            if text:
                yield from self._set.paragraph(label, text, _LABEL, most_lines=3 if text == summary.status_doubt else 2)

    def _status(self) -> str:
        summary, last = self._summary, self._summary.last
        if summary.status == "finished":
            return "finished"
        error = f" ({summary.error})" if summary.error else ""
        seen = "; last seen" if summary.status_doubt else ""
        first = summary.first_failed_rank if summary.world_size > 1 else None
        rank = "" if first is None else f"; rank {first} failed first"
        return f"{_status(summary)}{error}{seen} {describe_place(last.stage, last.step, last.phase)}{rank}"

    def _steps(self) -> str | None:
        steps = self._summary.steps
        if not steps.count or steps.seconds_per_step is None:
            return None
        unfinished = steps.planned_last and steps.planned_last != steps.last
        facts = [
            f"{steps.first:,} to {steps.last:,}{f' of {steps.planned_last:,}' if unfinished else ''}",
            f"{_seconds(steps.seconds_per_step)} each",
            steps.tokens_per_second and f"{steps.tokens_per_second:,.0f} tokens/s",
            steps.micro_batch_size and f"micro-batches of {steps.micro_batch_size}",
        ]
        return ", ".join(str(fact) for fact in facts if fact)

    def _tensor_peak(self) -> str | None:
        peak = self._summary.peak
        if peak.tensor_bytes is None:
            return None
        place = describe_place(peak.stage or "", peak.step or 0, peak.phase or "")
        batch = f", batch {describe_shape(peak.batch_shape)}" if peak.batch_shape else ""
        rank = f", on rank {self._summary.peak_rank}" if self._summary.world_size > 1 else ""
        return f"{_size(peak.tensor_bytes, exact=peak.tensors_exact)} of tensors {place}{batch}{rank}"

    def _other_peaks(self) -> str:
        peak = self._summary.peak
        facts = [
            peak.reserved_bytes and f"{_size(peak.reserved_bytes, exact=peak.tensors_exact)} reserved",
            peak.rss_bytes and f"{_size(peak.rss_bytes, exact=peak.rss_exact)} resident",
            peak.workers_bytes and f"{_size(peak.workers_bytes)} more in workers",
        ]
        return ", ".join(str(fact) for fact in facts if fact)

    def _memory_beside_time(self) -> list[Text]:
        memory, time = self._memory(), self._time()
        if not memory or not time:
            return memory or time
        rows = zip_longest(memory, time, fillvalue=Text())
        return [Text.assemble(left, " " * (_HALF - left.cell_len), right) for left, right in rows]

    def _share_row(self, label: str, amount: str, share: float, style: str) -> Text:
        percent = round(100 * min(max(share, -0.99), 9.99))
        return Text.assemble(f"{label}{amount:>{22 - len(label)}}{percent:>4}% ", (self._set.bar(share, 11), style))

    def _memory(self) -> list[Text]:
        parts, total = self._summary.breakdown, self._summary.peak.tensor_bytes
        if not parts or not total:
            return []
        rows = (self._share_row(part, format_bytes(size), size / total, "cyan") for part, size in asdict(parts).items())
        return [Text("Tensors at the peak", "bold"), *rows]

    def _time(self) -> list[Text]:
        summary, steps = self._summary, self._summary.steps
        spent: dict[str, float] = asdict(summary.time) if summary.time else {}
        if not sum(spent.values()):
            return []
        if steps.merged:
            spent["forward"] += spent.pop("backward")
        labels = {"forward": "fwd+backward"} if steps.merged else {}
        apart = asdict(summary.time_apart)
        spent |= {"evaluation": apart["evaluation"], "save, log": apart["saving"] + apart["logging"]}
        total = sum(spent.values())
        rows = (
            self._share_row(labels.get(phase, phase), _seconds(seconds), seconds / total, "magenta")
            for phase, seconds in spent.items()
            if seconds or phase not in ("evaluation", "save, log")
        )
        estimated = f", from {steps.timed:,} steps" if steps.timed < steps.count else ""
        return [Text(f"Time, {_seconds(total)}{estimated}", "bold"), *rows]

    def _layers(self) -> list[Text]:
        groups = group_layers(self._summary.layers)
        largest = sorted(groups, key=lambda group: (-group.own_activation_bytes, -group.parameter_bytes))[:_MOST_LAYERS]
        if not largest:
            return []
        title = f"Largest layers, at step {self._summary.layer_step:,}"
        rows = [Text(f"{title:<39}{'own activations':>17}{'parameters':>13}{'forward':>11}", "bold")]
        for group in largest:
            name = (group.name or group.type) + (f" (x{group.count})" if group.count > 1 else "")
            sizes = f"{format_bytes(group.own_activation_bytes):>12}{format_bytes(group.parameter_bytes):>13}"
            rows.append(Text(f"{self._set.cell(name, 44)}{sizes}{_seconds(group.forward_seconds):>11}"))
        return rows

    def _ranks(self) -> list[Text]:
        summary = self._summary
        if summary.world_size == 1:
            return []
        shown = self._telling_ranks()
        header = f"{'Rank':<7}{'status':<14}{'step':>9}{'tensors':>12}{'data':>12}{'forward':>13}{'backward':>13}"
        rows = [Text(header, "bold"), *map(self._rank_row, shown)] if len(summary.ranks) > 1 else []
        remarks = []
        if hidden := [rank.peak.tensor_bytes or 0 for rank in summary.ranks if rank not in shown]:
            remarks.append(f"{len(hidden):,} more, with peaks of {_size(min(hidden))} to {_size(max(hidden))}.")
        if len(summary.ranks) == 1:
            remarks.append(f"This is rank {summary.peak_rank} alone, of {summary.world_size:,}.")
        elif missing := summary.missing_ranks:
            listed = ", ".join(map(str, missing[:3])) + (", ..." if len(missing) > 3 else "")
            remarks.append(f"No trace of {count_of(len(missing), 'rank')}: {listed}")
        return rows + (self._set.paragraph("", " ".join(remarks), 0) if remarks else [])

    def _telling_ranks(self) -> list[RankSummary]:
        summary = self._summary
        blamed = [finding.rank for finding in summary.findings if finding.id == "straggler"]
        named = {summary.first_failed_rank, summary.peak_rank, *blamed}
        ordered = sorted(summary.ranks, key=lambda rank: (rank.rank not in named, -(rank.peak.tensor_bytes or 0)))
        return sorted(ordered[:_MOST_RANKS], key=lambda rank: rank.rank)

    def _rank_row(self, rank: RankSummary) -> Text:
        time = rank.time
        data, forward, backward = map(_seconds, (time.data, time.forward, time.backward)) if time else "---"
        return Text(
            f"{rank.rank:<7}{_status(rank):<14}{rank.last.step:>9,}{_size(rank.peak.tensor_bytes):>12}"
            f"{data:>12}{forward:>13}{backward:>13}"
        )

    def _findings(self, room: int) -> list[Text]:
        """As many as fit, the gravest first, and the rest by name."""
        lines: list[Text] = []
        findings = self._summary.findings
        for shown, finding in enumerate(findings):
            block = self._finding(finding, advice_after(findings[:shown], finding))
            if lines and len(lines) + len(block) > room - (2 if shown + 1 < len(findings) else 0):
                rest = ", ".join(dict.fromkeys(finding.id for finding in findings[shown:]))
                return lines + self._set.paragraph("More", f"See --json for {rest}.", _LABEL, most_lines=2)
            lines += block
        return lines

    def _finding(self, finding: Finding, advice: str) -> list[Text]:
        rank = "" if finding.rank is None else f", rank {finding.rank}"
        label, style = finding.severity.capitalize(), _STYLES[finding.severity]
        return [
            *self._set.paragraph(label, f"{finding.id}{rank}: {finding.message}", _LABEL, style),
            *self._set.paragraph("  advice", advice, _LABEL, "dim", most_lines=4),
        ]
