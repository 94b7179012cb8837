"""Recognises a language model's head by its weight, which has an entry for each word."""

import paddle
from paddle import nn
from paddle.distributed import fleet

from paddle_trainer.compat.layer_state import own_parameters, tree
from paddle_trainer.levers.chunked_loss.token_losses import Product
from paddle_trainer.nesting import is_tensor


def is_embedding(layer: nn.Layer) -> bool:
    return isinstance(layer, nn.Embedding | fleet.meta_parallel.VocabParallelEmbedding)


class HeadFinder:
    """Knows the size of a model's vocabulary, and the layers outside its blocks that have a weight of that size."""

    def __init__(self, model: nn.Layer) -> None:
        layers = tree(model)
        self.embeddings: list[nn.Layer] = list(filter(is_embedding, layers))
        config = getattr(model, "config", None)
        sizes = {getattr(config, name, None) or 0 for name in ("vocab_size", "padded_vocab_size")} - {0}
        if not sizes:
            sizes = {max((layer.weight.shape[0] for layer in self.embeddings), default=0)}
        ranks = max(getattr(config, "tensor_parallel_degree", 1), 1)
        self._sizes = sizes | {size // ranks for size in sizes}
        in_blocks = {inner for layer in layers if isinstance(layer, nn.LayerList) for inner in tree(layer)}
        self.owners = [layer for layer in layers if layer not in in_blocks and self.weights_of(layer)]
        self._is_ambiguous = any(map(self.weights_of, in_blocks))  # a block is as wide as the vocabulary

    def weights_of(self, layer: nn.Layer) -> list[paddle.Tensor]:
        """List the layer's parameters that have an entry for each word."""
        return [parameter for parameter in own_parameters(layer) if self._sizes & set(parameter.shape)]

    def words_in(self, weight: paddle.Tensor) -> int:
        return int(max(self._sizes & set(weight.shape)))

    def is_head(self, product: Product) -> bool:
        """Tell whether a product gives a value for each word."""
        if not (is_tensor(product.hidden) and is_tensor(product.weight)) or product.weight.ndim != 2:
            return False
        if product.words not in self._sizes or product.hidden.ndim < 2 or 0 in product.hidden.shape:
            return False
        if not self._is_ambiguous:
            return True
        return product.weight.name in (weight.name for layer in self.owners for weight in self.weights_of(layer))
