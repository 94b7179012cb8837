"""The commands at the top of examples/formers_job.yaml run as they are written, on a tiny model."""

import re
import shlex

from tests.formers_cli.jobs import CONFIG, finish, losses, needs_formers, start, write_model
from tests.support.isolation import REPOSITORY

pytestmark = needs_formers


def test_the_example_goes_from_an_estimate_to_a_finished_fine_tune(tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    write_model(tmp_path / "tiny", CONFIG | {"vocab_size": 4000, "fuse_rms_norm": True})
    commands = re.findall(r"^#   (.*)", (REPOSITORY / "examples/formers_job.yaml").read_text(), re.MULTILINE)
    commands[0] += " --model_name_or_path tiny"

    outputs = []
    for command in commands:
        finished = finish(start(["env", *shlex.split(command)], tmp_path))
        assert finished.returncode == 0, finished.stdout
        outputs.append(finished.stdout)

    _, estimate, training, summary = outputs
    assert "It fits" in estimate
    assert len(losses(training)) == 10 and losses(training)[-1] < losses(training)[0] - 0.1
    assert "memory_budget of" in training
    assert re.search(r"Status +finished", summary)
    assert list((tmp_path / "output/chat/run").glob("peft_model*.safetensors"))
