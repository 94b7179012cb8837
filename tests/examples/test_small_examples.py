import os
import re
import signal
import subprocess
import sys

import pytest

from paddle_trainer.analysis.summary import summarize
from tests.examples.test_scripts import EXAMPLES, run_example
from tests.support.isolation import REPOSITORY
from tests.support.ranks import free_ports


def test_the_callback_logs_more_activations_for_longer_batches(isolated, capsys):
    isolated(run_example, "activation_callback")

    found = re.findall(r"Activations for 4 x (\d+) tokens: ([\d.]+) MiB", capsys.readouterr().err)
    sizes = [size for _, size in sorted((int(length), float(size)) for length, size in found)]
    assert len(sizes) > 3
    assert 0 < sizes[0] < sizes[-1] and sizes == sorted(sizes)


def test_the_plain_loop_shows_lower_peaks_for_smaller_batches(isolated, capsys):
    isolated(run_example, "monitor_loop")

    large, medium, small = map(float, re.findall(r"Peak on cpu .*allocated ([\d.]+) MiB", capsys.readouterr().out))
    assert large > medium > small


@pytest.mark.slow
def test_under_the_launcher_the_slow_rank_is_named(tmp_path):
    addresses = ["--host", "127.0.0.1", "--ips", "127.0.0.1", "--start_port", str(free_ports(1)[0])]
    command = [sys.executable, "-m", "paddle.distributed.launch", *addresses, "--nproc_per_node", "2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(REPOSITORY)}
    with subprocess.Popen([*command, EXAMPLES / "several_ranks.py"], cwd=tmp_path, env=environment) as launcher:
        try:
            assert launcher.wait(timeout=240) == 0
        finally:
            launcher.send_signal(signal.SIGTERM)  # on which it ends its ranks

    summary = summarize(tmp_path / "output/ranks")
    assert [rank.status for rank in summary.ranks] == ["finished", "finished"]
    assert [finding.rank for finding in summary.findings if finding.id == "straggler"] == [1]
