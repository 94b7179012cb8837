"""The device must train rightly in each mode, or no test on it means anything."""

import pytest

from tests.support import stack
from tests.support.modes import Mode
from tests.support.once import once

pytestmark = stack.needs_paddlenlp_3  # The tolerances are those of its Llama's initial weights.


def train(output_dir, mode):
    """The losses of four steps, and the parameters that have left the device by then."""
    from tests.support.training import keep_logs, step_logs

    logs = []
    trainer = mode.trainer(
        output_dir,
        callbacks=[keep_logs(logs)],
        skip_memory_metrics=True,
        learning_rate=1e-2,  # High enough for a wrong gradient to show in the next loss.
    )
    trainer.train()
    parameters = trainer.model.named_parameters()
    held = {name: getattr(parameter, "fw_storage", parameter) for name, parameter in parameters}  # stage 3's shard
    on_host = [name for name, tensor in held.items() if tensor.place.is_cpu_place()]
    return [entry["loss"] for entry in step_logs(logs)], on_host


@pytest.mark.parametrize(
    ("mode", "reference", "tolerance"),
    [
        (Mode("single", "fp16-O2"), Mode("single"), 1e-3),
        (Mode("stage1"), Mode("data"), 1e-5),
        pytest.param(Mode("stage2", "bf16-O2"), Mode("data"), 2e-3, marks=pytest.mark.slow),
        pytest.param(Mode("stage3", "fp16-O1"), Mode("data"), 1e-3, marks=pytest.mark.slow),
        pytest.param(Mode("mixed", "bf16-O2-master-grad"), Mode("mixed"), 2e-3, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_mode_gives_the_losses_of_a_plainer_one(start_on_device, tmp_path, mode, reference, tolerance):
    losses, on_host = mode.run(start_on_device, train, tmp_path)[0]
    expected, _ = once(reference, lambda: reference.run(start_on_device, train, tmp_path)[0])
    assert losses == pytest.approx(expected, abs=tolerance) and len(losses) == 4
    assert not on_host
