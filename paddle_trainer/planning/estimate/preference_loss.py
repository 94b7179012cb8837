"""DPO's loss, as far as it takes memory.

The reference's pass is not recorded. It comes first and keeps no activations, so it needs less than the policy's. Its
logits stay until the policy's are made, and the loss then takes more than they give back.
"""

from collections.abc import Collection

import paddle
from paddle.distributed.fleet.meta_parallel import ParallelCrossEntropy

from paddle_trainer.language import tr
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.protocols import PaddleLayer, Tensor


def preference_loss(model: PaddleLayer, tokens: Tensor, vocabularies: Collection[int], tensor_ranks: int) -> Tensor:
    """Take every token's log-probability in float32, as upstream does. What follows has one number for each answer."""
    outputs = model(input_ids=tokens)
    logits = outputs if isinstance(outputs, paddle.Tensor) else outputs[0]
    words = logits.shape[-1]
    if logits.ndim != 3 or not (words in vocabularies or words * tensor_ranks in vocabularies):
        raise ConfigError(tr("DPO needs a model with a logit for each word"))
    criterion = paddle.nn.CrossEntropyLoss(reduction="none") if words in vocabularies else ParallelCrossEntropy()
    log_probabilities = -criterion(logits.cast("float32"), tokens.unsqueeze(-1))
    loss: Tensor = log_probabilities.sum()
    return loss
