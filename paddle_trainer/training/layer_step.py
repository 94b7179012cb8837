"""Chooses the one pass on which layers are measured."""

from typing import Any

from paddle_trainer.capture.layers import LayerProfile, obstacle_to_hooks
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
        due, self.due = self.due, None  # a fault here must not come again at every pass
        if obstacle := obstacle_to_hooks(self._model):
            self._step_aside(f"Layers are not measured {obstacle}.")
        elif self._recorder.tensors is None:
            self._step_aside("Layers are not measured, because Paddle does not count this device's memory.")
        else:
            self.profile = LayerProfile(self._model, self._recorder, self._recorder.tensors)
            self.due = due

    def _step_aside(self, message: str) -> None:
        self._journal.add(Note(topic="layers", message=message))
        if self._journal.header.rank == 0:
            logger.info(message)

    @harmless
    def finish(self, step: int) -> None:
        if profile := self.profile:
            self.due = None
            self.abandon()
            records = profile.records(step)
            if not any(record.calls for record in records):  # as when a compiled program runs in the model's place
                self._step_aside("Layers are not measured, because the training step called none of the model's.")
                return
            for record in records:
                self._journal.add(record)

    @harmless
    def abandon(self) -> None:
        """The pass failed. If training goes on, the next one is measured."""
        profile, self.profile = self.profile, None
        if profile:
            profile.close()
