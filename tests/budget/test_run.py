"""`paddle-trainer run --memory-budget`, on scripts that know nothing of it."""

import pickle
import re
import shlex

import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB
from tests.budget.test_memory_budget import assert_identical
from tests.support import device, stack
from tests.support.programs import quickly, run_python
from tests.support.ranks import free_ports

RUN = ("-m", "paddle_trainer", "run")
SAVING = """
with open(f"weights{paddle.distributed.get_rank()}", "wb") as file:
    pickle.dump(weights, file)
"""


def write_script(folder, body):
    imports = quickly("import os, pickle, resource, sys, zlib, numpy, paddle, psutil\nfrom tests.budget import loops")
    (folder / "job.py").write_text(f"{imports}\npaddle.seed(0)\n{body}\n{SAVING}")


def weights_after(folder, *command, rank=0, **environment):
    finished = run_python(*command, cwd=folder, **environment)
    assert finished.returncode == 0, finished.stderr
    return pickle.loads((folder / f"weights{rank}").read_bytes())


def first_advice_as_a_command(folder):
    [finding] = [each for each in summarize(folder).findings if each.id == "out_of_memory"]
    [words] = re.findall(r"Put paddle-trainer (.*) before the same command", finding.remedies[0].text)
    assert finding.remedies[0].settings == {"memory_budget": "90%"}
    return ("-m", "paddle_trainer", *shlex.split(words))


ON_THE_DEVICE = f"""
paddle.set_device("{device.NAME}")
paddle.seed(0)
model = loops.deep(24, width=int(sys.argv[1]))
weights = loops.train(model, loops.batches([int(sys.argv[2])] * 3, width=int(sys.argv[1])))
"""


@device.needs_plugin
@pytest.mark.skipif(stack.OLD_PADDLE, reason="Paddle 2 does not count a plug-in device's memory")
@pytest.mark.parametrize(("shape", "moved"), [((64, 2048), "activation_bytes"), ((256, 8), "optimizer_bytes")])
def test_the_first_advice_after_an_oom_finishes_the_run(tmp_path, device_environment, shape, moved):
    write_script(tmp_path, ON_THE_DEVICE)
    job, small = ("job.py", *shape), device_environment | {"TESTDEV_CAPACITY": str(20 * MIB)}
    roomy = weights_after(tmp_path, *job, **device_environment)
    assert run_python(*RUN, *job, cwd=tmp_path, **small).returncode == 1

    assert_identical(weights_after(tmp_path, *first_advice_as_a_command(tmp_path), *job, **small), roomy)
    summary = summarize(tmp_path)
    assert summary.status == "finished"
    assert getattr(summary.offload, moved) > 10 * MIB
    if moved == "activation_bytes":
        assert not summary.layers and "tensors were offloaded" in summary.notes["layers"]


UNDER_A_ULIMIT = """
from paddle.io import DataLoader, Dataset
class Rows(Dataset):
    def __len__(self): return 2 * 16384
    def __getitem__(self, index): return numpy.full(64, index % 7, "float32")
model = loops.smooth(60)  # its activations take 240 MiB
paddle.ones([64, 64]) @ paddle.ones([64, 64])  # this loads a library, which would abort under the limit
if len(sys.argv) > 1:
    limit = psutil.Process().memory_info().data + (160 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
weights = loops.train(model, DataLoader(Rows(), batch_size=16384, num_workers=1, use_shared_memory=False))
"""


def test_a_process_that_is_short_of_memory_on_a_cpu_finishes_too(tmp_path):
    write_script(tmp_path, UNDER_A_ULIMIT)
    roomy = weights_after(tmp_path, "job.py")
    assert run_python(*RUN, "job.py", "limited", cwd=tmp_path).returncode == 1
    assert_identical(weights_after(tmp_path, *first_advice_as_a_command(tmp_path), "job.py", "limited"), roomy)


AS_A_RANK = """
paddle.distributed.init_parallel_env()
model = paddle.DataParallel(loops.smooth(100))
weights = loops.train(model, loops.batches([16384] * 2))  # its activations take 400 MiB
with open(f"peak{paddle.distributed.get_rank()}", "w") as peak:
    peak.write(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10))
"""


@pytest.mark.slow
def test_each_child_of_a_launcher_keeps_its_resident_memory_within_the_budget(tmp_path):
    write_script(tmp_path, AS_A_RANK)

    def launch(*prefix):
        port = free_ports(1)[0]
        launcher = ("-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--ips", "127.0.0.1")
        options = ("--start_port", port, "--nproc_per_node", 2)
        weights = weights_after(tmp_path, *prefix, *launcher, *options, "job.py", GLOO_SOCKET_IFNAME="lo")
        return weights, [int((tmp_path / f"peak{rank}").read_text()) for rank in range(2)]

    expected, stock_peaks = launch()
    budget = min(stock_peaks) // MIB - 250
    found, peaks = launch(*RUN, "--memory-budget", f"{budget}MiB")
    assert max(peaks) <= budget * MIB
    assert_identical(found, expected)


@pytest.mark.parametrize(
    ("option", "value"), [("--memory-budget", "lots"), ("--memory-budget", "150%"), ("--recompute-layers", "-1")]
)
def test_a_bad_option_gets_one_line(tmp_path, option, value):
    (tmp_path / "job.py").write_text("print('ran')")
    finished = run_python(*RUN, f"{option}={value}", "job.py", cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (2, "")
    [line] = finished.stderr.splitlines()
    assert option in line
