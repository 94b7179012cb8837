"""These modes cannot start on a CPU, so they are set on real arguments afterwards."""

from contextlib import nullcontext

import pytest

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.layout import PIPELINE, SPLIT_MODEL_MODES, TENSOR, Layout
from paddle_trainer.levers.micro_batch.lever import MicroBatchLever
from paddle_trainer.levers.micro_batch.splitting import UnsplittableError
from paddle_trainer.planning import PlanningError
from paddle_trainer.session.program import describe_run
from paddle_trainer.training.program import TrainerProgram
from tests.support import stack
from tests.support.training import make_trainer


def turn_on_each_mode(output_dir):
    trainer = make_trainer(output_dir)
    args, known = trainer.args, []
    for mode, names in SPLIT_MODEL_MODES.items():
        for name in filter(vars(args).__contains__, names):
            before = getattr(args, name)
            setattr(args, name, True if isinstance(before, bool) else 2)
            if mode not in (TENSOR, PIPELINE):
                with pytest.raises(PlanningError, match=mode):
                    trainer.plan_memory()
            with nullcontext() if mode == TENSOR else pytest.raises(UnsplittableError, match=mode):
                MicroBatchLever().check(2, trainer)
            layout = Layout.of_trainer(trainer)
            assert layout.split_model_modes == (mode,)
            assert Layout.of_header(describe_run(TrainerProgram(trainer), get_recorder())) == layout
            setattr(args, name, before)
            known.append(mode)
    return known


def test_plans_micro_batches_and_the_trace_know_each_mode_by_this_stacks_name(isolated, tmp_path):
    known = isolated(turn_on_each_mode, tmp_path)
    not_in_this_stack = {"context parallelism"} if stack.OLD_PADDLE else set()
    assert set(known) == set(SPLIT_MODEL_MODES) - not_in_this_stack
