"""A stand-in for PaddleFleet, which needs a GPU and is not on PyPI. None of it is PaddleFleet's code.

With this folder's parent on the path, PaddleFormers builds its own Qwen classes from it, and trains them as it does
PaddleFleet's models. It has the same shape, and does the same awkward things to the tensors that backward needs:

| Module      | What it imitates                                                                                    |
|-------------|-----------------------------------------------------------------------------------------------------|
| `model`     | A pipeline of one stage, whose layers pass a dict along. The loss is no part of it.                 |
| `layers`    | Linear layers that are PyLayers; Paddle's recompute; a result that is emptied, and refilled later   |
| `experts`   | A PyLayer that saves one mixed list, frees its input and writes gradients itself; an inner backward |

It has no tensor or expert parallelism, no second stream and no fused kernel.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

from paddle.distributed import fleet

from paddlefleet import experts, layers, model


def _nothing(*_, **__):
    return None


class _Unused:
    """PaddleFormers only asks whether a layer is one of these."""


# The modules that PaddleFormers imports, with the names that it takes from each.
_MODULES = {
    "gpt_builders": {"gpt_builder": model.build},
    "models.gpt": {"GPTModel": model.GPTModel},
    "models.gpt.gpt_config": {"GPTConfig": model.GPTConfig},
    "models.gpt.gpt_layer_specs": {"get_gpt_layer_local_spec": _nothing},
    "parallel_state": {
        "get_pipeline_model_parallel_rank": lambda: 0,
        "get_tensor_model_parallel_group": _nothing,
        "get_tensor_model_parallel_world_size": lambda: 1,
    },
    "tensor_parallel": {
        "ColumnParallelLinear": layers.Linear,
        "RowParallelLinear": _Unused,
        "model_parallel_cuda_manual_seed": _nothing,
    },
    "training": {"initialize_fleet": lambda strategy: fleet.init(is_collective=True, strategy=strategy)},
    "training.global_vars": {"set_profile_timers": _nothing},
    "transformer.enums": {"ModelType": SimpleNamespace(encoder_or_decoder=None)},
    "transformer.layer": {"FleetLayer": _Unused},
    "transformer.moe.moe_expert": dict.fromkeys(("BMMFunction", "DeepGEMMBMMFunction", "GroupedMLPExpert"), _Unused),
    "transformer.moe.moe_layer": {"MoELayer": _Unused},
    "transformer.moe.moe_router": {"StandardMoERouter": _Unused},
    "utils": {"get_batch_on_this_cp_rank": _nothing, "get_model_config": _nothing},
    "version": {"commit": "stand-in"},
}


def _module(name):
    if name not in sys.modules:
        parent, _, last = name.rpartition(".")
        module = sys.modules[name] = ModuleType(name)
        module.__path__, module.__spec__ = [], ModuleSpec(name, None)
        setattr(_module(parent), last, module)
    return sys.modules[name]


for _name, _contents in _MODULES.items():
    vars(_module(f"{__name__}.{_name}")).update(_contents)

__all__ = ["experts", "layers", "model"]
