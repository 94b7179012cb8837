"""A setting of the levers that make a step fit. None of them changes the gradient."""

from dataclasses import asdict, dataclass

from paddle_trainer.arguments import option
from paddle_trainer.protocols import Arguments


@dataclass(frozen=True)
class Choice:
    """Each field is named after its argument. By default, all are off."""

    micro_batch_size: int | None = None
    loss_chunk_size: int | None = None
    recompute_layers: int = 0
    offload_activations: bool | None = None  # True once it has taken the place of recompute

    @classmethod
    def of(cls, args: Arguments) -> "Choice":
        """What the user has set."""
        chunk, count = option(args, "loss_chunk_size"), option(args, "recompute_layers")
        return cls(option(args, "micro_batch_size"), chunk or None, count or 0)

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in asdict(self).items() if value) or "whole batches"


def premises(args: Arguments) -> tuple[object, ...]:
    """The arguments that a budget's choice rests on. It holds for as long as they stay the same."""
    sizes = args.per_device_train_batch_size, args.per_device_eval_batch_size, args.gradient_accumulation_steps
    return option(args, "memory_budget"), Choice.of(args), *sizes
