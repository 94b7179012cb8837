"""Each test builds a site-packages of its own, and imports from it in a Python that sees no other."""

import shlex
from pathlib import Path

import packaging
import pytest
from packaging.requirements import Requirement

from paddle_trainer import stacks
from paddle_trainer.installation import FAULTS, installed_trainers, known_problems
from tests.support import stack
from tests.support.programs import run_python, write_distribution

IMPORT = """
from paddle_trainer.installation import explained_imports
try:
    with explained_imports({0!r}):
        import paddle, {0}
except ImportError as error:
    print(error)
"""
TOOLS = {"pip": "26.0", "setuptools": "80.0"}
MAIN = TOOLS | {"paddlepaddle": "3.3.1", "paddlenlp": "3.0.0b4"}
OLDER = TOOLS | {"paddlepaddle-gpu": "2.6.2", "paddlenlp": "2.8.1"}
FORMERS = TOOLS | {"paddlepaddle": "3.3.1", "paddleformers": "1.2.0"}
BROKEN = "raise AttributeError('some obscure complaint')"


@pytest.fixture
def import_with(tmp_path):
    def run(distributions, package="paddlenlp", source=BROKEN):
        site = tmp_path / "site"
        site.mkdir()
        (site / "packaging").symlink_to(Path(packaging.__file__).parent)
        for name, version in distributions.items():
            code = {"paddle": ""} if name.startswith("paddlepaddle") else {name: source}
            write_distribution(site, name, version, **code)
        finished = run_python("-S", "-c", IMPORT.format(package), cwd=tmp_path, first_on_path=[site], PATH="")
        assert finished.returncode == 0, finished.stderr
        return finished.stdout + finished.stderr

    return run


def installs(message):
    """What the message's last command would install."""
    words = shlex.split(message.strip().splitlines()[-1])
    return words[words.index("install") + 1 :]


def test_with_nothing_installed_it_offers_the_whole_stack(import_with):
    message = import_with({})
    assert "Paddle and PaddleNLP are not installed" in message
    assert "-m ensurepip &&" in message
    assert {"paddlepaddle==3.3.1", "paddlenlp==3.0.0b4", "aistudio-sdk==0.2.6", "protobuf<7"} <= set(installs(message))
    assert "paddle-trainer" not in message


def test_a_gpu_build_is_kept_and_gets_the_trainer_that_suits_it(import_with):
    requirements = installs(import_with(TOOLS | {"paddlepaddle-gpu": "2.6.2"}))
    assert "paddlenlp==2.8.1" in requirements
    assert not [requirement for requirement in requirements if requirement.startswith("paddlepaddle")]


def test_a_user_of_paddleformers_is_pointed_to_its_module(import_with):
    assert "import from paddle_trainer.formers" in import_with(FORMERS)


@pytest.mark.parametrize(
    ("installed", "culprit", "pin"),
    [
        (MAIN | {"aistudio-sdk": "0.3.9"}, "aistudio-sdk 0.3.9", "aistudio-sdk==0.2.6"),
        (MAIN | {"pyarrow": "27.0.0", "numpy": "1.26.4"}, "pyarrow 27.0.0", "pyarrow<21"),
        (OLDER | {"datasets": "5.2.0", "huggingface_hub": "0.36.2"}, "datasets 5.2.0", "datasets<5.1"),
        (OLDER | {"huggingface_hub": "2.8.0"}, "huggingface_hub 2.8.0", "huggingface_hub<1"),
        (FORMERS | {"pyarrow": "27.0.0", "numpy": "1.26.4"}, "pyarrow 27.0.0", "pyarrow<22"),
        ({name: MAIN[name] for name in MAIN if name != "setuptools"}, "setuptools is not installed", "setuptools"),
        (MAIN | {"paddlepaddle-gpu": "2.6.2"}, "overwritten each other", "paddlepaddle-gpu==2.6.2"),
    ],
)
def test_a_known_fault_is_named_with_its_pin(import_with, installed, culprit, pin):
    message = import_with(installed, "paddleformers" if "paddleformers" in installed else "paddlenlp")
    assert "some obscure complaint" in message
    assert culprit in message
    assert installs(message) == [pin]


def test_an_unknown_fault_blames_no_package(import_with):
    message = import_with(MAIN | {"pyarrow": "25.0.1", "numpy": "1.26.4"})
    assert "none of the known faults" in message
    assert "too new" not in message


def test_a_script_named_paddle_is_found_out(import_with, tmp_path):
    (tmp_path / "paddle.py").write_text("import paddle.nn")
    assert f"{tmp_path / 'paddle.py'} hides Paddle" in import_with(MAIN)


def test_a_stack_that_would_crash_later_gets_a_warning(import_with):
    message = import_with(MAIN | {"protobuf": "7.37.1", "visualdl": "2.5.3"}, source="")
    assert "RuntimeWarning: protobuf 7.37.1 is too new" in message
    assert "cannot be imported" not in message


def test_paddleformers_trains_with_protobuf_7_and_gets_no_warning(import_with):
    assert import_with(FORMERS | {"protobuf": "7.37.1", "visualdl": "2.5.3"}, "paddleformers", source="") == ""


def test_the_tested_stack_has_no_problems():
    assert stack.UPSTREAM in installed_trainers()
    assert known_problems(stack.UPSTREAM) == []


def test_some_stack_has_a_pin_for_each_fault():
    pinned = {Requirement(pin).name for each in (stacks.MAIN, stacks.OLDER, stacks.FORMERS) for pin in each.pins}
    assert {Requirement(fault.releases[0]).name for fault in FAULTS} <= pinned


@stack.needs_paddlenlp
def test_the_real_paddlenlp_beside_a_newer_aistudio_sdk(tmp_path):
    write_distribution(tmp_path, "aistudio-sdk", "0.3.9", aistudio_sdk="")
    (tmp_path / "aistudio_sdk" / "hub.py").touch()
    message = run_python("-c", "from paddle_trainer import Trainer", first_on_path=[tmp_path]).stderr
    assert "cannot import name 'download'" in message
    assert installs(message) == ["aistudio-sdk==0.2.6"]
