"""The micro-batch size of training or of evaluation: changes it, and tells the log and the trace."""

from typing import Any

from paddle_trainer.capture.oom import is_out_of_memory
from paddle_trainer.capture.recorder import existing_recorder
from paddle_trainer.log import logger
from paddle_trainer.microbatch.sizing import Sizer
from paddle_trainer.microbatch.splitting import count_rows, row_width, spans
from paddle_trainer.trace.records import MicroBatch
from paddle_trainer.training.tracing import Tracing


class Sizes:
    def __init__(self, trainer: Any, tracing: Tracing | None, largest: int | None, *, automatic: bool) -> None:
        self.largest = largest
        self.automatic = automatic
        self.tracing = tracing
        self._trainer = trainer
        self._sizer = Sizer(largest)

    def parts(self, batch: object) -> list[range] | None:
        """None if the batch runs whole."""
        size = self._sizer.size
        return spans(rows, size) if size and (rows := count_rows(batch)) > size else None

    def shrink(self, error: Exception, batch: object) -> bool:
        """True if `error` is one to recover from, and there is a smaller size to try."""
        if not (self.automatic and is_out_of_memory(error) and self._sizer.shrink(count_rows(batch), row_width(batch))):
            return False
        if recorder := existing_recorder():
            recorder.count_error(error)
        logger.warning("%sOut of memory. Trying again with a micro-batch size of %d.", self._rank, self._sizer.size)
        self.record("out_of_memory")
        return True

    def succeeded(self, batches: list[Any]) -> None:
        if self._sizer.has_shrunk and self._sizer.grow(max(map(row_width, batches))):
            size = self._sizer.size or max(map(count_rows, batches))
            logger.info("%sGoing back to a micro-batch size of %d.", self._rank, size)
            self.record("grown", size)

    def record(self, reason: str, size: int | None = None) -> None:
        size = size or self._sizer.size
        if size and self.tracing and (phases := self.tracing.phases):
            self.tracing.add(MicroBatch(stage=phases.stage, step=phases.step, size=int(size), reason=reason))

    @property
    def _rank(self) -> str:
        args = self._trainer.args
        return f"Rank {args.process_index}: " if args.world_size > 1 else ""
