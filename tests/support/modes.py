"""The parallel layouts and the precisions by name, with arguments and a tiny Llama for each.

    def train(output_dir, mode):  # runs in each rank
        trainer = mode.trainer(output_dir, max_steps=2)
        return trainer.train().training_loss

    @pytest.mark.parametrize("mode", [Mode("stage2"), Mode("tensor", "bf16-O2")], ids=str)
    def test_the_ranks_agree(start_on_device, tmp_path, mode):
        first, second = mode.run(start_on_device, train, tmp_path)

Make the arguments before the model: they join the ranks, and a parallel model needs its groups.
"""

import importlib
from dataclasses import dataclass
from functools import partial

import pytest

from tests.support import stack
from tests.support.ranks import run_ranks, start_ranks

SMALLEST_SHARDED = 512  # Under stage 3, matrices are sharded and vectors are not, as in a real model.
# Each layout's number of ranks, and its arguments.
LAYOUTS = {
    "single": (1, {}),
    "data": (2, {}),
    "stage1": (2, {"sharding": "stage1"}),
    "stage2": (2, {"sharding": "stage2"}),
    "stage3": (2, {"sharding": "stage3"}),
    "tensor": (2, {"tensor_parallel_degree": 2}),
    "pipeline": (2, {"pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2}),
    "mixed": (4, {"tensor_parallel_degree": 2, "pipeline_parallel_degree": 2, "gradient_accumulation_steps": 2}),
    "tensor-stage1": (4, {"tensor_parallel_degree": 2, "sharding": "stage1"}),
}
PRECISIONS = {
    "fp32": {},
    "fp16-O1": {"fp16": True, "fp16_opt_level": "O1"},
    "fp16-O2": {"fp16": True, "fp16_opt_level": "O2"},
    "bf16-O2": {"bf16": True, "fp16_opt_level": "O2"},
    "bf16-O2-master-grad": {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True},
}


@dataclass(frozen=True)
class Mode:
    layout: str = "single"
    precision: str = "fp32"

    def __str__(self):
        return f"{self.layout}-{self.precision}"

    @property
    def world_size(self):
        return LAYOUTS[self.layout][0]

    @property
    def settings(self):
        """Keywords for any arguments class."""
        return LAYOUTS[self.layout][1] | PRECISIONS[self.precision]

    @property
    def dtype(self):
        """The type of the parameters."""
        if self.settings.get("fp16_opt_level") != "O2":
            return "float32"
        return "bfloat16" if self.settings.get("bf16") else "float16"

    def run(self, start, function, output_dir, /, *args, **kwargs):
        """The result of `function(output_dir, mode, ...)` on each rank."""
        __tracebackhide__ = True
        self._skip_if_unsupported()
        return run_ranks(start, function, output_dir, self, *args, world_size=self.world_size, **kwargs)

    def start(self, start, function, output_dir, /, *args, **kwargs):
        """The same, as running children."""
        self._skip_if_unsupported()
        return start_ranks(start, function, output_dir, self, *args, world_size=self.world_size, **kwargs)

    def _skip_if_unsupported(self):
        if stack.FORMERS and self.layout not in ("single", "data"):
            pytest.skip("the sharded layouts are built for PaddleNLP")

    def arguments(self, output_dir, **overrides):
        """Our `TrainingArguments`, with tracing on unless you pass `skip_memory_metrics=True`."""
        return stack.arguments(output_dir, **{"skip_memory_metrics": False} | self.settings | overrides)

    def llama(self, arguments, **config):
        """This rank's part of `models.llama(**config)`, in this precision."""
        import paddle

        from tests.support import models

        if self.layout == "stage3":  # It would leave whole every weight under 2**20 elements, which here is all.
            sharding = importlib.import_module("paddle.distributed.sharding")
            sharding.group_sharded_parallel = partial(sharding.group_sharded_parallel, segment_size=SMALLEST_SHARDED)
        if getattr(arguments, "tensor_parallel_degree", 1) > 1:
            config = {
                "tensor_parallel_degree": arguments.tensor_parallel_degree,
                "tensor_parallel_rank": arguments.tensor_parallel_rank,
                "tensor_parallel_output": False,
            } | config
        paddle.set_default_dtype(self.dtype)  # As upstream's scripts do, for the rest of the process.
        pipeline = getattr(arguments, "pipeline_parallel_degree", 1) > 1
        own = {"dtype": self.dtype, "recompute": getattr(arguments, "recompute", False), "tie_word_embeddings": False}
        return models.llama(pipeline=pipeline, **own | config)

    def trainer(self, output_dir, *, config=None, rows=None, callbacks=(), **overrides):
        """Our `Trainer` on `llama(**config)`. Other keywords go to the arguments."""
        from tests.support import models

        arguments = self.arguments(output_dir, **overrides)
        rows = models.causal_rows(64) if rows is None else rows
        return stack.Trainer(
            model=self.llama(arguments, **config or {}),
            args=arguments,
            train_dataset=rows,
            eval_dataset=rows,
            data_collator=models.collate,
            callbacks=list(callbacks),
        )
