"""These modes cannot start on a CPU, so they are set on real arguments afterwards."""

import pytest

from paddle_trainer import stacks
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.microbatch.errors import UnsplittableError
from paddle_trainer.planning.errors import PlanningError
from paddle_trainer.training.header import describe_run
from paddle_trainer.training.micro_batching.ranks import refuse_unsupported_modes
from tests.support import stack
from tests.support.training import make_trainer


def turn_on_each_mode(output_dir):
    trainer = make_trainer(output_dir)
    args, known = trainer.args, []
    for mode, names in stacks.SPLIT_MODEL_MODES.items():
        for name in filter(vars(args).__contains__, names):
            before = getattr(args, name)
            setattr(args, name, True if isinstance(before, bool) else 2)
            with pytest.raises(PlanningError, match=mode):
                trainer.plan_memory()
            with pytest.raises(UnsplittableError, match=mode):
                refuse_unsupported_modes(trainer)
            assert stacks.split_model_modes(describe_run(trainer, get_recorder()).arguments) == [mode]
            setattr(args, name, before)
            known.append(mode)
    return known


def test_plans_micro_batches_and_the_trace_know_each_mode_by_this_stacks_name(isolated, tmp_path):
    known = isolated(turn_on_each_mode, tmp_path)
    not_in_this_stack = {"context parallelism"} if stack.OLD_PADDLE else set()
    assert set(known) == set(stacks.SPLIT_MODEL_MODES) - not_in_this_stack
