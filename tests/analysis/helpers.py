"""Short ways to make runs whose steps are given by a function, and to read findings."""

from msgspec.structs import replace

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace import records
from tests.report import runs


def stepping(count, change, **keywords):
    """`runs.training`, with each step's fields replaced by `change(step_number)`."""
    for record in runs.training((runs.STEP,) * count, **keywords):
        yield replace(record, **change(record.step)) if isinstance(record, records.Step) else record


def summary_of(folder, run=None, **header):
    return summarize(runs.write(folder, run, **header))


def alarms(summary):
    return [finding.id for finding in summary.findings if finding.id != "dominant_part"]


def finding(summary, wanted):
    (found,) = (finding for finding in summary.findings if finding.id == wanted)
    return found


def logged(output, wanted):
    """The lines of a child's standard error that announce a finding."""
    return [line for line in output.splitlines() if f"- {wanted}: " in line]
