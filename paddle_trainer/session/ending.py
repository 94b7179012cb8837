"""Records how the process ends in the traces that it has written."""

import sys

from paddle_trainer.compat import errors
from paddle_trainer.host.dumps import close_side_files
from paddle_trainer.log import harmless
from paddle_trainer.runtime.exits import before_os_exit, status_of
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.trace.records import Exit
from paddle_trainer.trace.writer import TraceWriter, open_writers


def error_behind(error: BaseException | None) -> BaseException | None:
    """What went wrong, if anything did. A program that exits from an `except` block has failed by what it caught."""
    if not isinstance(error, SystemExit):
        return error
    if status_of(error) == 0:
        return None
    return error.__context__ or error


class _ExitRecorder:
    """Records the exit. It only writes, so it is safe in any thread, and in a process that exits to end a hang."""

    def __init__(self) -> None:
        self.is_the_job = False  # as under `run`. Then its end counts even after a Trainer's stages have ended.
        self.exit: Exit | None = None
        self._traces: list[TraceWriter] = []
        self._setting_up: TraceWriter | None = None

    def follow(self, writer: TraceWriter, *, is_setting_up: bool) -> None:
        self._traces.append(writer)
        if is_setting_up:
            self._setting_up = writer
        before_os_exit(self._exit_at_once)

    def forget(self) -> None:
        self.exit, self._traces, self._setting_up = None, [], None

    @harmless
    def record(self, status: int, error: BaseException | None) -> None:
        """Write the exit to the traces that are open."""
        self.exit = Exit(status=status)
        if status and error is not None and not isinstance(error, SystemExit):
            cause = errors.root_cause(error)
            self.exit = Exit(status=status, error=type(cause).__name__, is_out_of_memory=errors.is_out_of_memory(cause))
        for writer in list(open_writers):
            writer.append(self.exit)

    @harmless
    def record_failure_in_latest_trace(self) -> None:
        if not (self.is_the_job and self.exit and self.exit.status):
            return
        for writer in reversed(self._traces):
            if writer in open_writers:
                return
            if writer.reopen():  # or else it was discarded
                writer.append(self.exit)
                writer.close()
                self._traces = []
                return

    @harmless
    def _exit_at_once(self, status: int) -> None:
        if self.exit is None or self.exit.status != status:
            self.record(status, sys.exc_info()[1])
        close_side_files()
        self._discard_setting_up()
        self.record_failure_in_latest_trace()

    def _discard_setting_up(self) -> None:
        """A program that only set things up leaves no trace, unless memory ran out there."""
        writer = self._setting_up
        if writer and writer in open_writers and not (self.exit and self.exit.is_out_of_memory):
            writer.close()
            writer.remove(keeps_folder=False)


ending = _ExitRecorder()
when_forked(ending.forget)
