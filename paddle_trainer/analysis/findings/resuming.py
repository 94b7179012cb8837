"""Advises how to go on from the last checkpoint of a job that died."""

import os
from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import RankSummary
from paddle_trainer.analysis.findings.diagnosis import Advice
from paddle_trainer.spelling import FORMERS_COMMAND

_FLEX = "flex_checkpoint"  # PaddleFormers' default format


def ways_to_resume(digest: Digest, rank: RankSummary) -> Iterator[Advice]:
    """PaddleFormers' command takes the highest checkpoint by itself, whole or not. Its DPO ignores a path."""
    is_command = FORMERS_COMMAND in digest.header.software
    if is_command and rank.last.phase == "save" and rank.last.step != digest.saved_step:
        yield Advice("delete_checkpoint", figures={"checkpoint": f"checkpoint-{rank.last.step}"})
    if not digest.saved_step:
        return
    name = f"checkpoint-{digest.saved_step}"
    path = _path_of(digest, name)
    if path and not is_command:  # PaddleNLP 3.0 raises a TypeError for True
        yield Advice("resume", {"resume_from_checkpoint": path})
    else:
        yield Advice("resume_from_checkpoint", figures={"checkpoint": name})
    if _would_lose_moments(digest):
        yield Advice("resume_in_stage_1", {"sharding": "stage1"})


def _path_of(digest: Digest, checkpoint: str) -> str | None:
    """Look beside the trace, which by default lies in the output folder."""
    if digest.folder is None:
        return None
    path = str(digest.folder.parent / checkpoint)
    if os.path.isdir(path):  # noqa: PTH112  Path raises for a folder that may not be entered
        return path
    return None


def _would_lose_moments(digest: Digest) -> bool:
    """Under sharding stage 2, PaddleFormers 1.2 makes no state to load the moments into, and skips them."""
    header = digest.header
    is_flex = "paddleformers" in header.software and header.arguments.get("load_checkpoint_format", _FLEX) == _FLEX
    return is_flex and digest.layout.sharding_stage == 2
