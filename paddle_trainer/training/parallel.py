"""How a trainer's arguments spread the work over ranks, on any stack."""

from typing import Any

from paddle_trainer import stacks

ARGUMENTS = (
    "sharding",
    *stacks.SHARDING_DEGREE,
    *(name for names in stacks.SPLIT_MODEL_MODES.values() for name in names),
)


def sharding_stages(args: Any) -> set[str]:
    return {getattr(option, "value", option) for option in args.sharding or ()}


def sharding_degree(args: Any) -> int:
    degree: int = max(getattr(args, name, 0) for name in stacks.SHARDING_DEGREE)
    return degree if degree > 0 else int(args.world_size)


def split_model_modes(args: Any) -> list[str]:
    return stacks.split_model_modes({name: getattr(args, name, None) for name in ARGUMENTS})
