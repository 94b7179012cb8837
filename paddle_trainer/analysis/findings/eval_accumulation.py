"""Predictions pile up in evaluation."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest, expected_bytes
from paddle_trainer.analysis.figures import Finding, Headroom, RankSummary
from paddle_trainer.analysis.findings.remedies import REDUCE_LOGITS
from paddle_trainer.analysis.headroom import headroom_under, tightest
from paddle_trainer.analysis.wording import count_of, describe_room, stage_name
from paddle_trainer.trace.records import Predictions
from paddle_trainer.units import MIB, format_bytes

_COPIES = 2  # each batch is added by copying the whole pile
_LEAST_PEAK = 64 * MIB


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    for pile in digest.predictions.values():
        on_device = not pile.on_host and digest.header.device != "cpu"
        peak, room = _COPIES * expected_bytes(pile), _room_for(digest, pile, on_device=on_device)
        too_small = room if room and peak > room.free_bytes else None
        if peak >= max(_LEAST_PEAK, digest.header.model.parameter_bytes / 2) or (too_small and peak >= MIB):
            yield _finding(pile, too_small, on_device=on_device)


def _room_for(digest: Digest, pile: Predictions, *, on_device: bool) -> Headroom | None:
    limit, own = tightest(digest.room.limits, on_device=on_device), pile.tensors if on_device else pile.rss
    return headroom_under(limit, max(own - pile.rows * pile.row_bytes, 0)) if limit and own else None


def _finding(pile: Predictions, too_small: Headroom | None, *, on_device: bool) -> Finding:
    size, memory = expected_bytes(pile), "device" if on_device else "host"
    rows = count_of(max(pile.total_rows or 0, pile.rows), "row") + ("" if pile.total_rows else " so far")
    message = (
        f"Predictions pile up in {memory} memory during {stage_name(pile.stage)}: {format_bytes(size)} for {rows}, "
        f"and {format_bytes(_COPIES * size)} at the peak, or more if later rows are longer."
    )
    if too_small:
        message += f" That does not fit: there is {describe_room(too_small)}."
    other_way = ""
    if on_device:
        other_way = " eval_accumulation_steps=1 moves them to host memory instead."
    elif pile.on_host:
        other_way = " eval_accumulation_steps only moves them to the host."
    return Finding(
        id="eval_accumulation",
        severity="error" if too_small else "warning",
        message=message,
        advice=REDUCE_LOGITS + other_way,
        evidence={"memory": memory, "stage": pile.stage, "bytes": size, "peak_bytes": _COPIES * size},
    )
