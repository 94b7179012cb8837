"""Builds the model that a job asks about, with no memory for its parameters: its own class, or a decoder by parts."""

from collections.abc import Mapping
from typing import Any

import paddle

from paddle_trainer.planning.estimate.built import BuiltModel
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.decoder import Decoder
from paddle_trainer.planning.estimate.parts.description import parts_of


def build(job: Job, values: Mapping[str, Any]) -> BuiltModel:
    """Build the job's model from `values`, in place of its own config."""
    if not job.by_parts:
        from paddle_trainer.planning.estimate import upstream  # a decoder by parts does without it

        return upstream.build(job, values)
    parts = parts_of(job, values)
    with paddle.LazyGuard():
        return BuiltModel(Decoder(job, parts), parts.sizes)
