"""Chooses the one pass on which layers are measured."""

from typing import Any

from paddle_trainer.capture.layers import LayerProfile, is_static
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.log import harmless, logger
from paddle_trainer.trace.records import Note
from paddle_trainer.training.journal import Journal


class LayerStep:
    def __init__(self, model: Any, recorder: Recorder, journal: Journal) -> None:
        self._model = model
        self._recorder = recorder
        self._journal = journal
        self.due: int | None = None
        self.profile: LayerProfile | None = None

    @harmless
    def begin(self) -> None:
        if is_static(self._model):
            self._step_aside("Layers are not measured under to_static, which would compile the hooks into the program.")
        elif self._recorder.tensors is None:
            self._step_aside("Layers are not measured, because Paddle does not count this device's memory.")
        else:
            self.profile = LayerProfile(self._model, self._recorder, self._recorder.tensors)

    def _step_aside(self, message: str) -> None:
        self.due = None
        self._journal.add(Note(topic="layers", message=message))
        if self._journal.header.rank == 0:
            logger.info(message)

    @harmless
    def finish(self, step: int) -> None:
        if profile := self.profile:
            self.due = None
            self.abandon()
            for record in profile.records(step):
                self._journal.add(record)

    @harmless
    def abandon(self) -> None:
        """The pass failed. If training goes on, the next one is measured."""
        profile, self.profile = self.profile, None
        if profile:
            profile.close()
