"""A plan as text."""

from typing import TYPE_CHECKING

from msgspec.structs import asdict

from paddle_trainer.units import format_bytes

if TYPE_CHECKING:
    from paddle_trainer.planning.plan import MemoryPlan

_SCALES = (0.5, 1, 2, 4)
_CELL = 15


def describe_plan(plan: "MemoryPlan") -> str:
    room, margin = plan._room, plan.margin()
    shape = f"batch size {plan.batch_size}" + (f", length {plan.seq_len}" if plan.seq_len else "")
    parts = (f"{name} {format_bytes(size)}" for name, size in asdict(plan.breakdown()).items() if size)
    lines = [
        f"Peak on {room.device} at {shape}: {format_bytes(plan.peak())} of tensors",
        f"  {', '.join(parts)}",
        f"Margin on top: {format_bytes(margin)}",
        f"  {room.describe(margin)}",
    ]
    if plan.evaluation_peak is not None:
        lines.append(f"Evaluation during training: {format_bytes(plan.evaluation_peak)} of tensors")
    for recompute in sorted(plan._passes):
        title = ("With recompute" if recompute else "Without recompute") if len(plan._passes) > 1 else "Peaks"
        lines += ["", *_grid(plan, title, recompute)]
    lines.append("")
    if room.available is not None:
        lines.append(f"+ fits, with its margin, in the {format_bytes(room.available)} available; - does not.")
    lines.append(f"The forecast missed its probes by at most {plan.error:.2%}.")
    return "\n".join([*lines, *plan.notes])


def _scaled(size: int) -> list[int]:
    return sorted({max(int(size * scale), 1) for scale in _SCALES})


def _grid(plan: "MemoryPlan", title: str, recompute: bool) -> list[str]:
    lengths = _scaled(plan.seq_len) if plan.seq_len and plan._can_resize else [plan.seq_len]
    rows = [[title, *(f"length {length}  " if length else "" for length in lengths)]]
    for size in _scaled(plan.batch_size):
        rows.append([f"  batch size {size}", *(_cell(plan, size, length, recompute) for length in lengths)])
    return [(f"{head:<20}" + "".join(cell.rjust(_CELL) for cell in cells)).rstrip() for head, *cells in rows]


def _cell(plan: "MemoryPlan", size: int, length: int | None, recompute: bool) -> str:
    peak, available = plan.peak(size, length, recompute=recompute), plan._room.available
    if available is None:
        return f"{format_bytes(peak)}  "
    fits = peak + plan.margin(size, length, recompute=recompute) <= available
    return f"{format_bytes(peak)} {'+' if fits else '-'}"
