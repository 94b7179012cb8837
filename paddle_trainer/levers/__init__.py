"""The ways to make a step fit in memory with the same gradient.

Budgets, recovery from OOM, advice and `estimate` all loop over `LEVERS`. Importing it does not import Paddle.
"""

from paddle_trainer.levers.base import Lever
from paddle_trainer.levers.chunked_blocks.lever import ChunkedBlocksLever
from paddle_trainer.levers.chunked_loss.lever import ChunkedLossLever
from paddle_trainer.levers.micro_batch.lever import MicroBatchLever
from paddle_trainer.levers.offload.lever import OffloadLever
from paddle_trainer.levers.optimizer_state.lever import OptimizerStateLever
from paddle_trainer.levers.recompute.lever import RecomputeLever

# The cheapest comes first. A later one's context is entered around an earlier one's.
LEVERS: list[Lever] = [
    MicroBatchLever(),
    ChunkedLossLever(),
    RecomputeLever(),
    ChunkedBlocksLever(),
    OffloadLever(),
    OptimizerStateLever(),
]
