"""Chooses how a stage's batches are split, and tells the log and the trace.

| Way | When |
|---|---|
| Weights, declared | The trainer has `micro_batch_weight` |
| Weights, known | All code is Paddle's or upstream's, and a probe has found the form of the loss |
| Backbone | Otherwise. Only the libraries' layers run in parts, and the user's code sees the whole batch once. |
"""

import contextlib
import enum
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import cast

import paddle

from paddle_trainer.arguments import option
from paddle_trainer.compat.communication import has_synchronised_layer
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.fitting.exchange import Agreement, Independence, largest_on_any_rank, without_synchronising
from paddle_trainer.fitting.levers import Levers
from paddle_trainer.layout import Layout
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.micro_batch.backbone import KEEPS_ITS_GRAPH, Backbone
from paddle_trainer.levers.micro_batch.denominators import MeanWatch, Passes
from paddle_trainer.levers.micro_batch.splitting import Splitter, count_rows, most_rows
from paddle_trainer.levers.micro_batch.weights import Weigher
from paddle_trainer.protocols import Batch, Call, Layer, Tensor, Trainer

DECLARE = "give the trainer a method micro_batch_weight(micro_batch, batch)"
_OFF = 1 << 30  # stands for a size of None, in a message between ranks


class Way(enum.Enum):
    DECLARED = enum.auto()
    KNOWN = enum.auto()
    BACKBONE = enum.auto()


class Route:
    """For one run of training, or one loop of evaluation."""

    def __init__(self, trainer: Trainer, model: Layer, levers: Levers) -> None:
        layout = Layout.of_trainer(trainer)
        gathers = layout.sharding_stage == 3
        self.levers = levers
        self.agreement = Agreement(
            is_on=layout.communicates_in_passes if levers.trains else gathers, gathers_in_forward=gathers
        )
        self._meets_all_ranks = levers.trains and has_synchronised_layer(provenance.layers_of(trainer))
        self.independence = Independence(
            is_lost=self._meets_all_ranks, is_in_lockstep=self.agreement.is_on or bool(layout.split_model_modes)
        )
        self.against_weights: str | None = None
        self._trainer = trainer
        self._parts = _BackboneParts(levers, self.independence, may_shrink=layout.recovers_from_oom)
        self._backbone = Backbone(self._parts, self.agreement.have_the_same, keeps_gradients=layout.sharding_stage > 0)
        # Sharding stage 2 prepares for a backward at each forward.
        self._model = trainer.model if layout.sharding_stage >= 2 else model
        self.passes = Passes(self._model, self._extra_loss)
        self.weigher = Weigher(self.passes)

    def splits(self, inputs: Batch) -> bool:
        """Ranks in lockstep all take the lightest setting of each lever that a budget has chosen."""
        levers = self.levers
        is_loss_whole = self.way is Way.BACKBONE and levers.unknown_code
        if (self.agreement.is_on and levers.adapts) or (is_loss_whole and not self.agreement.is_on):
            levers.chunk_logits_that_cannot_fit(inputs)
        if self.independence.is_lost and not self.agreement.is_on and self.way is not Way.BACKBONE:
            return self._splits_as_the_others_do(inputs)
        own = levers.choice
        if own.micro_batch_size is None and not levers.adapts:
            return False
        sizes = (-(size or _OFF) for size in (own.micro_batch_size, own.loss_chunk_size))
        rows, count, *negated = self.agreement.most(most_rows(inputs), own.recompute_layers, *sizes)
        size, chunk = (None if each == -_OFF else -each for each in negated)
        agreed = replace(own, micro_batch_size=size, loss_chunk_size=chunk, recompute_layers=count)
        if agreed != own:
            levers.start_from(agreed)
            levers.record("budget", inputs)
        return rows > (size or _OFF)

    def _splits_as_the_others_do(self, inputs: Batch) -> bool:
        """Each weighted part would communicate. So only the user, who speaks for all ranks, can ask for parts."""
        levers, asked = self.levers, option(self._trainer.args, "micro_batch_size")
        if not self._has_declared_training:
            self.against_weights = "the pass communicates with other ranks"
            return self.splits(inputs)
        if levers.size != asked:
            levers.start_from(replace(levers.choice, micro_batch_size=asked))
            levers.record("refused", inputs)
        if asked and self._meets_all_ranks:
            count = len(levers.parts(inputs))
            most, negated_least = largest_on_any_rank(count, -count)
            if most != -negated_least:  # then all ranks run this batch whole
                return False
        return most_rows(inputs) > (asked or _OFF)

    def in_weighted_parts(self) -> contextlib.AbstractContextManager[None]:
        """Around all that weighted parts run. They may communicate only if every rank has been told to run them."""
        if self._has_declared_training and self.levers.size == option(self._trainer.args, "micro_batch_size"):
            return contextlib.nullcontext()
        return self.independence.relied_on()

    @property
    def _has_declared_training(self) -> bool:
        return self.levers.trains and self.way is Way.DECLARED

    @property
    def _declared_weight(self) -> Call | None:
        return getattr(self._trainer, "micro_batch_weight", None)

    @property
    def way(self) -> Way:
        if self._declared_weight and (self.levers.trains or not self.against_weights):
            return Way.DECLARED
        return Way.BACKBONE if self.levers.unknown_code or self.against_weights else Way.KNOWN

    @cached_property
    def _against_backbone(self) -> str | None:
        if is_static(self._trainer.model):
            return "the model is compiled with to_static"
        return KEEPS_ITS_GRAPH if self.levers.trains and provenance.may_keep_its_graph(self._trainer) else None

    @property
    def _has_backbone(self) -> bool:
        return any(map(provenance.is_backbone, provenance.layers_of(self._trainer)))

    def splitting_backbone(self, inputs: Batch) -> contextlib.AbstractContextManager[None]:
        """With no micro-batch size yet, it splits a backbone only once that has run out of memory."""
        if self._against_backbone or not (self.levers.size or self._has_backbone):
            return contextlib.nullcontext()
        self._parts.batch = inputs
        return self._backbone.splitting(count_rows(inputs))

    def lighter(self, inputs: Batch) -> Choice | None:
        levers = self.levers
        return (levers.fewer_rows(inputs) or levers.lighter_rows(inputs, 1)) if levers.adapts else None

    def make_room(self, error: Exception, inputs: Batch) -> bool:
        """True if another attempt would do better: it needs less memory, or leaves out a lever that did not work."""
        if not is_out_of_memory(error):
            return self.levers.give_up(error, inputs)
        if lighter := self.lighter(inputs):
            self.levers.retreat(lighter, error, inputs)
        return lighter is not None

    def announce(self, *, is_split: bool) -> None:
        """After a batch."""
        levers, way, backbone = self.levers, self.way, self._backbone
        why = levers.unknown_code or self.against_weights
        if way is Way.BACKBONE and backbone.split:
            text = f"{', '.join(backbone.split)} runs in parts and the loss on the whole batch, because {why}"
            levers.explain("backbone", text)
        elif is_split and way is Way.BACKBONE:
            self._announce_whole(f"batches run whole, because {why}")
        elif is_split:
            why = "micro_batch_weight declares the weights" if way is Way.DECLARED else "the loss is upstream's own"
            levers.explain("weights", f"each part has a weighted loss of its own, because {why}")

    def _announce_whole(self, text: str) -> None:
        levers = self.levers
        obstacle = self._against_backbone or self._backbone.obstacle or "there is no backbone of upstream's to split"
        advice = f" If the loss adds up over samples, {DECLARE}."
        if levers.trains and option(self._trainer.args, "offload_activations") is not False:
            advice = f" Activations are offloaded when memory is nearly full.{advice}"
        level = logging.WARNING if levers.trains else logging.INFO  # evaluation keeps no activations
        levers.explain("whole", f"{text}, and {obstacle}", level, advice)

    def splitter(self, inputs: Batch) -> Splitter:
        def idle_pass() -> None:
            with preserved_paddle_random_state(), paddle.no_grad(), self.passes.watching(MeanWatch()):
                self._loss(splitter.take(range(1)))

        with self.agreement.deciding():
            splitter, self.agreement.idle_pass = Splitter(inputs), idle_pass
        return splitter

    def declared_weights(self, splitter: Splitter, parts: list[range]) -> list[float]:
        assert self._declared_weight
        weights = [float(self._declared_weight(splitter.take(rows), splitter.batch)) for rows in parts]
        for weight in weights:
            if not (math.isfinite(weight) and weight >= 0):
                raise ValueError(f"micro_batch_weight must return a number that is 0 or more, not {weight}")
        return weights

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """For passes that are no part of the work."""
        with muted(Role.TRACING), without_synchronising(self._model):
            yield

    def _extra_loss(self, batch: Batch) -> Tensor:
        self.agreement.before_forward_pass()
        return self._loss(batch)

    def _loss(self, batch: Batch) -> Tensor:
        trainer = self._trainer
        with self.unseen(), trainer.autocast_smart_context_manager():
            result = trainer.compute_loss(self._model, trainer._prepare_inputs(batch))
        return cast(Tensor, result[0] if isinstance(result, tuple | list) else result)


class _BackboneParts:
    """Halves the micro-batch when a backbone runs out of memory, in the middle of a step that goes on."""

    def __init__(self, levers: Levers, independence: Independence, *, may_shrink: bool) -> None:
        self.batch: Batch = ()
        self._independence = independence
        self._levers = levers
        self._may_shrink = may_shrink

    @property
    def size(self) -> int | None:
        return self._levers.size

    def _smaller(self, rows: int) -> int | None:
        rows = min(self.size or rows, rows, most_rows(self.batch))
        return math.ceil(rows / 2) if rows > 1 and self._may_shrink and self._levers.adapts else None

    @contextlib.contextmanager
    def attempting(self, rows: int) -> Iterator[None]:
        with (
            self._independence.relied_on(),
            self._levers.cap.retreating(lambda: True) if self._smaller(rows) else contextlib.nullcontext(),
        ):
            yield

    def shrink(self, error: Exception, rows: int) -> bool:
        if size := self._smaller(rows):
            self._levers.retreat(replace(self._levers.choice, micro_batch_size=size), error, self.batch)
        return size is not None
