"""Puts a finding into the log, and takes it back."""

import logging

from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.wording import printable
from paddle_trainer.log import logger


def log_finding(finding: Finding) -> None:
    level = logging.ERROR if finding.severity == "error" else logging.WARNING
    logger.log(level, "%s: %s\n  Advice: %s", finding.id, printable(finding.message), printable(finding.advice))


def log_withdrawal(finding_id: str, reason: str) -> None:
    """Withdraw a warning at its own level, so that whoever saw the one sees the other."""
    logger.warning("The warning of %s is withdrawn: %s.", finding_id, reason)
