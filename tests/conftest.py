"""Fixtures that run test code in a process of its own.

Peak counters, resident memory and signal handlers belong to a process, so most tests need a fresh one. Put the work
in a module-level function, return plain data, and assert in the test:

    def train(output_dir):
        trainer = stack.Trainer(
            model=models.Mlp(), args=stack.arguments(output_dir), train_dataset=models.mlp_rows(),
            data_collator=models.collate,
        )
        return trainer.train().metrics

    def test_training_has_a_loss(isolated, tmp_path):
        assert isolated(train, tmp_path)["train_loss"] > 0

| Fixture                        | What it does                                                                  |
|--------------------------------|-------------------------------------------------------------------------------|
| `isolated(fn, *a, **k)`        | Returns the result of `fn` from a fresh process, or raises its exception      |
| `on_device(fn, *a, **k)`       | The same with the test device current (see `support/device.py`)               |
| `start_child(fn, *a, **k)`     | Returns the running `Child`, to signal it or read its exit status and output  |
| `start_on_device(fn, *a, **k)` | The same with the test device current                                         |
| `isolated_before_import(...)`  | As `isolated`, but the process has not yet imported `paddle_trainer`          |
| `device_environment`           | The variables that load the plug-in, for a process that a test starts itself  |

A child has the test's environment variables (so `monkeypatch.setenv` reaches it, too late for what Paddle reads on
import) and works in `tmp_path`. What it prints becomes the test's output, so `capsys` sees it.
"""

import contextlib
import functools
import gc
import os
import sys
import zlib  # noqa: F401  Paddle 2.6 crashes unless zlib is loaded before it.

import pytest

from paddle_trainer.log import RAISE_FAULTS
from tests.support import device, selection, stack
from tests.support.isolation import ForkServer

# One thread makes results repeatable, and leaves the other cores to the other test workers.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["PADDLE_TRAINER_KEY"] = "the tests' key"  # or else one would be made in the real home
os.environ[RAISE_FAULTS] = "1"
os.environ["PADDLE_TRAINER_LANG"] = "en"  # whatever the locale


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the modules that the tests import, which it would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    selection.mark(items)


@pytest.fixture(scope="session", autouse=True)
def lasting_environ():
    """Keep a race between PaddleFormers and its tokenizer from killing a job. `lasting_environ.cc` explains it."""
    compiler = device.find_compiler()
    if stack.FORMERS and compiler and sys.platform == "linux":
        os.environ.update(device.preloading(compiler, "lasting_environ"))


@pytest.fixture(scope="session")
def device_environment(tmp_path_factory):
    if device.CARD:
        return {}
    compiler = device.find_compiler()
    if compiler is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("the plug-in device needs a C++ compiler: install g++ or set CXX")
    return device.build(compiler, tmp_path_factory.mktemp("mailbox"))


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    """Gives the server for a device and a choice of imports. Each starts when it is first asked for."""
    with contextlib.ExitStack() as running:

        @functools.cache
        def server(name, imports, **environment):
            return running.enter_context(ForkServer(tmp_path_factory.mktemp("server"), name, environment, imports))

        yield server


@pytest.fixture
def child_imports(request):
    if request.node.get_closest_marker("without_trainer"):
        return "tracer"
    return "trainer"


@pytest.fixture
def start_child(fork_server, child_imports, tmp_path):
    with fork_server("cpu", child_imports).children(tmp_path) as start:
        yield start


@pytest.fixture
def start_on_device(request, fork_server, child_imports, tmp_path):
    if stack.OLD_PADDLE and not device.CARD:
        pytest.skip("Paddle 2 does not count a plug-in device's memory")
    environment = request.getfixturevalue("device_environment")
    with fork_server(device.CARD or device.NAME, child_imports, **environment).children(tmp_path) as start:
        yield start


@pytest.fixture
def faults_only_warn(monkeypatch):
    """As they do in use. In every other test, a fault in our guarded code raises."""
    monkeypatch.setenv(RAISE_FAULTS, "")


@pytest.fixture
def isolated(start_child):
    return lambda function, /, *args, **kwargs: start_child(function, *args, **kwargs).result()


@pytest.fixture
def isolated_before_import(fork_server, tmp_path):
    with fork_server("cpu", "upstream").children(tmp_path) as start:
        yield lambda function, /, *args, **kwargs: start(function, *args, **kwargs).result()


@pytest.fixture
def on_device(start_on_device):
    return lambda function, /, *args, **kwargs: start_on_device(function, *args, **kwargs).result()
