"""The whole model, and its configuration."""

from dataclasses import dataclass

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from paddlefleet.experts import MoELayer
from paddlefleet.layers import MLP, Norm, Product, TransformerLayer, new_weight

IGNORED = -100


@dataclass
class GPTConfig:
    """PaddleFormers' providers derive from it. A model's own configuration overrides their fields."""

    separate_mtp_headloss: bool = False
    transform_rules = {}  # noqa: RUF012

    @classmethod
    def from_config(cls, config):
        made = object.__new__(cls)
        vars(made).update({cls.transform_rules.get(name, name): value for name, value in vars(config).items()})
        return made


class GPTEmbedding(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.weight = new_weight(config.vocab_size, config.hidden_size)

    def forward(self, fields):
        length = fields["input_ids"].shape[1]
        hidden = nn.functional.embedding(fields["input_ids"], self.weight).astype("float32")
        return {"hidden_states": hidden, "mask": paddle.triu(paddle.full([length, length], -1e4), 1)}


class FinalNorm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.norm = Norm(config.hidden_size)

    def forward(self, fields):
        return {**fields, "hidden_states": self.norm(fields["hidden_states"])}


class GPTLMHead(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.weight = new_weight(config.vocab_size, config.hidden_size)

    def forward(self, fields):
        return Product.apply(fields["hidden_states"], self.weight.T)


class LanguageLoss(nn.Layer):
    def forward(self, logits, labels):
        losses = nn.functional.cross_entropy(logits.astype("float32"), labels, reduction="none")
        counts = (labels != IGNORED).astype("float32").flatten()
        return (losses.flatten() * counts).sum() / counts.sum()


class GPTModel(PipelineLayer):
    def __init__(self, config, **options):
        blocks = [TransformerLayer(config, _mlp(config)) for _ in range(config.num_hidden_layers)]
        layers = [GPTEmbedding(config), *blocks, FinalNorm(config), GPTLMHead(config)]
        if config.tie_word_embeddings:
            layers[-1].weight = layers[0].weight
        self.config = config
        super().__init__(layers, **options)


def _mlp(config):
    if config.n_routed_experts:
        return MoELayer(config)
    return MLP(config.hidden_size, config.intermediate_size)


def build(config, num_stages, seg_method, loss_fn):
    return GPTModel(config, num_stages=num_stages, loss_fn=loss_fn or LanguageLoss())
