from paddle_trainer.levers.micro_batch.lever import MicroBatchLever
from paddle_trainer.protocols import Trainer


def refuse_unsupported_modes(trainer: Trainer) -> None:
    MicroBatchLever().check(1, trainer)
