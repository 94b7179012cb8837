"""Builds the model that a job asks about, with no memory for its parameters."""

from collections.abc import Mapping
from typing import Any

from paddle_trainer.planning.estimate import upstream
from paddle_trainer.planning.estimate.job import Job


def build(job: Job, values: Mapping[str, Any]) -> upstream.BuiltModel:
    """Build the job's model from `values`, in place of its own config."""
    return upstream.build(job, values)
