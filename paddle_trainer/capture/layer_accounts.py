"""Keeps what each layer of a model is charged with in the measured pass, and turns that into records."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import paddle

from paddle_trainer.capture.census import Tally
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.layer_state import own_parameters
from paddle_trainer.compat.parallel import weights_of
from paddle_trainer.protocols import PaddleLayer, Shape
from paddle_trainer.trace import records


@dataclass(eq=False)
class LayerAccount:
    """What one layer itself, without its sublayers, has been charged."""

    name: str
    type: str
    parameter_bytes: int
    trained_bytes: int
    children: list["LayerAccount"] = field(default_factory=list)
    calls: int = 0
    reruns: int = 0
    output_bytes: int = 0
    activations: int = 0
    time: int = 0
    backward_peak: int | None = None
    uncredited: int = 0  # bytes of its outputs that may have been freed without our seeing it

    def tree(self) -> Iterator["LayerAccount"]:
        """Yield this account and all below it, in the model's order."""
        yield self
        for child in self.children:
            yield from child.tree()

    def credit(self, freed: int) -> int:
        """Take freed outputs off the layer's activations, as far as it has any. Return how many bytes that was."""
        credited = max(min(freed, self.activations), 0)
        self.activations -= credited
        self.uncredited -= credited
        return credited

    def settle(self) -> None:
        """Pass debts down. A layer that freed more than it made held the last view of a sublayer's output."""
        for child in self.children:
            child.settle()
        if self.activations >= 0:
            return
        for maker in sorted(self.tree(), key=lambda maker: -min(maker.uncredited, maker.activations)):
            credited = maker.credit(min(-self.activations, maker.uncredited))
            self.activations += credited

    def record(self, step: int, shape: Shape | None) -> records.Layer:
        """Describe the layer with its sublayers. Only the model's own record has the batch's shape."""
        tree = list(self.tree())
        return records.Layer(
            step=step,
            name=self.name,
            type=self.type,
            calls=self.calls,
            own_activations=self.activations,
            activations=sum(part.activations for part in tree),
            parameter_bytes=sum(part.parameter_bytes for part in tree),
            forward_time=sum(part.time for part in tree),
            backward_peak=max((part.backward_peak for part in tree if part.backward_peak is not None), default=None),
            output_bytes=self.output_bytes,
            own_trained_bytes=self.trained_bytes,
            reruns=self.reruns,
            shape=None if self.name else shape,
        )


def open_accounts(model: PaddleLayer, device: Device) -> dict[int, LayerAccount]:
    """Open an account for each layer, under the layer's `id`. A tied weight counts for its first owner."""
    all_weights = Tally(device)
    by_name: dict[str, LayerAccount] = {}
    by_identity: dict[int, LayerAccount] = {}
    # PaddleFormers gives a PaddleFleet model the methods of another object, which would list that one in its place.
    for name, layer in paddle.nn.Layer.named_sublayers(model, include_self=True):
        parameters = own_parameters(layer)
        trained = [parameter for parameter in parameters if not parameter.stop_gradient]
        account = LayerAccount(
            name=name,
            type=type(layer).__name__,
            parameter_bytes=all_weights.add_elements(weights_of(parameters)),
            trained_bytes=Tally(device).add_elements(weights_of(trained)),
        )
        by_name[name] = by_identity[id(layer)] = account
        if name:
            parent = name.rpartition(".")[0]
            while parent not in by_name:  # a layer's own name may hold dots
                parent = parent.rpartition(".")[0]
            by_name[parent].children.append(account)
    return by_identity
