"""A threaded HTTP service, unedited under `run`."""

import contextlib
import http.client
import io
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image

from paddle_trainer.analysis.summary import summarize
from tests.support.isolation import REPOSITORY, TIMEOUT_SECONDS
from tests.support.programs import run_python

COMMAND = ["-m", "paddle_trainer", "run", REPOSITORY / "examples" / "serve_images.py", "--port", "0"]


@contextlib.contextmanager
def serving(folder, *options):
    """Gives the port, and stops the service as Ctrl-C does."""
    # With this threshold malloc keeps no freed picture, so the process grows by what is held and no more.
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "MALLOC_MMAP_THRESHOLD_": "131072"}
    with subprocess.Popen(
        [sys.executable, *COMMAND, *options],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509 (a background job ignores it)
    ) as service:
        try:
            yield int(service.stdout.readline().rpartition(":")[2])
            service.send_signal(signal.SIGINT)
            assert service.wait(TIMEOUT_SECONDS) == 0
        finally:
            service.kill()


def jpeg(height, width):
    body = io.BytesIO()
    Image.new("RGB", (width, height), "olive").save(body, "JPEG")
    return body.getvalue()


def post(port, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return response.status, response.read()


def summary_after(folder, calls):
    deadline = time.monotonic() + 20
    while True:
        summary = summarize(folder)
        if sum(predictor.calls for predictor in summary.predictors) >= calls or time.monotonic() > deadline:
            return summary
        time.sleep(0.1)


def test_a_running_service_shows_the_requests_that_it_was_sent_and_its_leak(tmp_path):
    usual, large = jpeg(200, 240), jpeg(600, 800)
    with serving(tmp_path, "--leak") as port:
        started = time.monotonic()
        answers = [post(port, body) for body in [*[usual] * 20, large, jpeg(64, 64), *[usual] * 8]]
        seconds = time.monotonic() - started
        assert all(status == 200 and 0 <= json.loads(body)["subject_share"] <= 1 for status, body in answers)
        assert post(port, b"no picture")[0] == 400

        summary = summary_after(tmp_path, calls=30)
        (model,) = summary.predictors
        assert (summary.status, model.name, model.kind) == ("running", "matting", "inference")
        assert (model.calls, model.overlapped_calls, model.failed_calls, model.distinct_shapes) == (30, 0, 0, 3)
        assert (model.usual_shapes, model.peak_shapes, model.peak_call) == ([(1, 3, 200, 240)], [(1, 3, 600, 800)], 21)
        assert model.peak_bytes >= (3 + 8) * 600 * 800 * 4  # the picture, and the first layer's channels
        assert 0 < model.seconds < seconds

        assert all(post(port, usual)[0] == 200 for _ in range(370))
        (growth,) = [finding for finding in summary_after(tmp_path, 400).findings if finding.id == "memory_growth"]
        assert growth.evidence["cause"] == "held" and "results" in growth.message
        assert growth.evidence["bytes_per_call"] == pytest.approx(200 * 240 * 4, rel=0.1)

    summary = summarize(tmp_path)
    assert (summary.status, summary.predictors[0].calls) == ("finished", 400)


def test_without_the_leak_there_is_no_finding(tmp_path):
    finished = run_python(*COMMAND, "--requests", "300", cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert "Answered 300 of 300 requests" in finished.stdout
    summary = summarize(tmp_path)
    (model,) = summary.predictors
    assert (summary.status, model.calls, model.distinct_shapes, summary.findings) == ("finished", 300, 3, [])
