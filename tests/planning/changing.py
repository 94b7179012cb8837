"""Jobs that need more memory from some step on than their first batch shows. For use inside a child."""

import math
import random
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.units import KIB
from tests.planning.common import Stream
from tests.support import models, stack
from tests.support.training import callback, make_trainer

STEPS = 5
CHANGES = ("longer rows", "longer labels", "second pass", "unfrozen layers", "long row in evaluation", "weight average")


class Block(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, hidden):
        return hidden + self.down(functional.gelu(self.up(self.norm(hidden))))


class Contrastive(nn.Layer):
    """The user's own, with no backbone of upstream's in it."""

    def __init__(self, words, width, layers):
        super().__init__()
        paddle.seed(0)
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.LayerList(Block(width) for _ in range(layers))

    def forward(self, input_ids, labels=None):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden)
        queries, keys = (functional.normalize(half.mean(1)) for half in hidden.split([6, -1], 1))
        return functional.cross_entropy(queries @ keys.T / 0.1, paddle.arange(len(keys))), queries


@dataclass(frozen=True)
class ChangingJob:
    change: str
    family: str  # "Llama", "GPT", "BERT", "T5" or "own"
    width: int = 32
    layers: int = 4
    words: int = 500
    batch: int = 8
    length: int = 48
    growth: int = 4  # of a row that becomes longer
    step: int = 2  # after which it changes
    room: float = 1.2  # for the first step's activations, by a rough count

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        change = CHANGES[seed % len(CHANGES)]
        family = "T5" if change == "longer labels" else draw.choice(["Llama", "GPT", "BERT", "own"])
        return cls(
            change,
            family,
            width=draw.choice([32, 48, 64]),
            layers=draw.choice([4, 6] if family != "own" else [12, 20]),
            words=draw.choice([300, 1000, 2000]),
            batch=draw.choice([4, 8, 12]),
            length=draw.randrange(32, 72),
            growth=draw.choice([3, 4, 5]),
            step=draw.choice([1, 2, 3]),
            room=draw.uniform(0.6, 1.3),
        )

    def __str__(self):
        return f"{self.family} {self.batch} x {self.length}, {self.words} words, {self.change} after step {self.step}"

    def model(self):
        if self.family == "own":
            return Contrastive(self.words, self.width, self.layers)
        if self.family == "T5":
            sizes = {"d_model": self.width, "d_ff": 3 * self.width, "d_kv": 16, "num_heads": 2, "dropout_rate": 0.0}
            library, depths = stack.upstream("transformers"), {"num_layers": 2, "num_decoder_layers": self.layers // 2}
            paddle.seed(0)
            config = library.T5Config(vocab_size=self.words, bos_token_id=0, use_cache=False, **sizes, **depths)
            return library.T5ForConditionalGeneration(config)
        build = {"Llama": models.llama, "GPT": models.gpt, "BERT": models.bert}[self.family]
        sizes = {"hidden_size": self.width, "intermediate_size": 3 * self.width, "num_hidden_layers": self.layers}
        return build(vocab_size=self.words, **sizes)

    def budget(self, model):
        """Enough for the weights, their gradients, the optimizer's state and one more copy, and then `room`."""
        weights = sum(math.prod(each.shape) for each in model.parameters())
        tables = get_recorder().live_bytes() - 4 * weights  # such as a causal mask
        has_attention, has_head = self.family != "own", self.family in ("Llama", "GPT")
        per_layer = (24 * self.width + 4 * self.length) if has_attention else 9 * self.width
        per_token = self.layers * per_layer + 2.5 * self.words * has_head
        size = tables + 4 * (6 * weights + self.room * per_token * self.batch * self.length)
        return math.ceil(size / KIB) * KIB

    def _rows(self, count, *, long_row=None):
        make = models.classification_rows if self.family == "BERT" else models.causal_rows
        rows = make(count, self.length, vocabulary=self.words).rows
        if long_row is not None:
            rows[long_row] = make(1, self.growth * self.length, vocabulary=self.words).rows[0]
        if self.family == "T5":
            rows = [row | {"labels": row["labels"][:16]} for row in rows]
            rows[self.step * self.batch + 3]["labels"] = np.arange(1, 60 * self.growth) % self.words
        return rows

    def trainer(self, model, **arguments):
        long_row = self.step * self.batch + 1 if self.change == "longer rows" else None
        rows, kind, extras = self._rows(STEPS * self.batch, long_row=long_row), stack.Trainer, {"eval_dataset": None}
        sizes = {"per_device_train_batch_size": self.batch, "per_device_eval_batch_size": self.batch}
        arguments = {
            "skip_memory_metrics": True,
            "max_steps": STEPS,
            "remove_unused_columns": False,
            **sizes,
        } | arguments
        if self.change == "long row in evaluation":
            extras = {"eval_dataset": models.Rows(self._rows(3 * self.batch, long_row=self.batch + 1))}
            arguments |= {"evaluation_strategy": "steps", "eval_steps": self.step + 1}
        if self.change == "second pass":
            kind = _with_second_pass(self.step)
        callbacks = [callback(on_step_end=self._between_steps(model))]
        return make_trainer(
            "output", model, Stream(rows), trainer_class=kind, callbacks=callbacks, extras=extras, **arguments
        )

    def _between_steps(self, model):
        parameters, average = model.parameters(), []
        late = parameters[: len(parameters) * 3 // 4] if self.change == "unfrozen layers" else []

        def freeze(is_frozen):
            for parameter in late:
                parameter.stop_gradient = is_frozen

        def act(state, **_):
            freeze(state.global_step < self.step)
            if self.change == "weight average" and state.global_step == self.step:
                average.extend(each.detach().clone() for each in parameters)
            for kept, parameter in zip(average, parameters, strict=False):
                kept.scale_(0.9).add_(0.1 * parameter.detach())

        freeze(True)
        return act


def _with_second_pass(step):
    class Twice(stack.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            loss = model(**inputs)[0]
            return loss + model(**inputs)[0].square() if self.state.global_step >= step else loss

    return Twice
