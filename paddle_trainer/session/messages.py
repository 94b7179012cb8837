"""Puts a finding into the log, and takes it back."""

import logging

from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.wording import printable
from paddle_trainer.language import tr
from paddle_trainer.log import logger


def log_finding(finding: Finding) -> None:
    level = logging.ERROR if finding.severity == "error" else logging.WARNING
    message, advice = printable(finding.message), printable(finding.advice)
    logger.log(level, tr("{id}: {message}\n  Advice: {advice}", id=finding.id, message=message, advice=advice))


def log_withdrawal(finding_id: str, reason: str) -> None:
    """Withdraw a warning at its own level, so that whoever saw the one sees the other."""
    logger.warning(tr("The warning of {id} is withdrawn: {reason}.", id=finding_id, reason=reason))
