"""`estimate` on a model's name. The hub is a server on 127.0.0.1, but for one slow test."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from paddle_trainer import cli
from paddle_trainer.planning.estimate import hub
from paddle_trainer.planning.estimate.files import ConfigError
from tests.planning.estimates import SMALL
from tests.support.isolation import REPOSITORY, TIMEOUT_SECONDS

SHAPE = ("--batch-size", "1", "--seq-len", "64")
CONFIG = json.dumps(SMALL["Llama"]).encode()
REPLIES = {
    "llama": (200, {"ETag": '"abc"', "X-Repo-Commit": "c" * 40}),
    "gated": (401, {"X-Error-Code": "GatedRepo"}),
    "unknown": (404, {"X-Error-Code": "RepoNotFound"}),
    "only-weights": (404, {"X-Error-Code": "EntryNotFound"}),
    "behind-a-proxy": (407, {}),
}
PRINT_CONFIG = "from paddle_trainer.planning.estimate import hub; print(hub.find_model('someone/llama').read_text())"
# Older releases of the library try a closed port again and again.
IMPATIENT = """
from paddle_trainer import cli
from paddle_trainer.planning.estimate import hub
hub.PATIENCE_SECONDS = 1
raise SystemExit(cli.main())
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        status, headers = REPLIES.get(self.path.split("/")[2], (404, {}))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(CONFIG)}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The library reads its variables when it is imported, so they count in a new process."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN", "DOWNLOAD_SOURCE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def python(*words):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    return subprocess.run(
        [sys.executable, *words], env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False
    )


def refusal(name, command=("-m", "paddle_trainer")):
    finished = python(*command, "estimate", name, *SHAPE)
    assert (finished.returncode, finished.stdout) == (2, "")
    (line,) = finished.stderr.splitlines()
    return line


def test_only_the_config_is_fetched_and_then_it_is_there_offline(server):
    assert json.loads(python("-c", PRINT_CONFIG).stdout) == SMALL["Llama"]
    assert {path for path in server.paths if "llama" in path} == {"/someone/llama/resolve/main/config.json"}
    server.shutdown()
    server.server_close()
    assert json.loads(python("-c", PRINT_CONFIG).stdout) == SMALL["Llama"]
    assert "Hugging Face cannot be reached" in refusal("someone/other", ("-c", IMPATIENT))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("gated", "it is gated"),
        ("unknown", "has no such model"),
        ("only-weights", "does not give a config.json"),
        ("behind-a-proxy", "cannot be reached (HTTP 407)"),
    ],
)
def test_a_config_that_the_hub_does_not_give(server, model, cause):
    assert cause in refusal(f"someone/{model}")
    assert len([path for path in server.paths if model in path]) == 1


def test_offline_mode_asks_nothing(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "not in the cache while HF_HUB_OFFLINE is set" in refusal("someone/llama")
    assert server.paths == []


@pytest.fixture
def no_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DOWNLOAD_SOURCE", raising=False)
    for module in ("huggingface_hub", "modelscope.hub.file_download", "aistudio_sdk.file_download"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "there is no file or folder") for name in ("lama", "./a/b", "/a/b", "a/b/", "a/b/c", "~/b", "a\\b")),
        *((name, "there is no file or folder") for name in ("a/config.json", "a/job.YAML", "模型/b", "a/" + "b" * 300)),
        ("models/lama", "'models' is a folder here"),
        ("someone/llama", "Hugging Face needs a recent huggingface_hub. Install it"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistyped_path_is_not_taken_for_a_name(no_library, tmp_path, capsys, name, cause):
    (tmp_path / "models").mkdir()
    assert cli.main(["estimate", name, *SHAPE]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "module"), [("modelscope", "modelscope.hub.file_download"), ("aistudio", "aistudio_sdk.file_download")]
)
def test_a_job_names_another_hub(no_library, tmp_path, monkeypatch, capsys, source, module):
    asked = []

    def download(*arguments):
        asked.append(arguments)
        raise OSError("no such model")

    monkeypatch.setitem(sys.modules, module, SimpleNamespace(model_file_download=download))
    (tmp_path / "job.yaml").write_text(f"model_name_or_path: someone/llama\ndownload_hub: {source}")
    assert cli.main(["estimate", "job.yaml"]) == 2
    assert asked == [("someone/llama", "config.json")]
    assert f"{hub.HUBS[source]} did not give its config.json (OSError: no such model)" in capsys.readouterr().err

    monkeypatch.setenv("DOWNLOAD_SOURCE", source)
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(model_file_download=lambda *_: tmp_path / "config.json"))
    assert hub.find_model("someone/llama") == tmp_path / "config.json"


def test_a_hub_that_never_answers_is_given_up(no_library, monkeypatch):
    test_is_over = threading.Event()
    silent = SimpleNamespace(model_file_download=lambda *_: test_is_over.wait())
    monkeypatch.setitem(sys.modules, "aistudio_sdk.file_download", silent)
    monkeypatch.setattr(hub, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(ConfigError, match="no answer in"):
        hub.find_model("someone/llama", hub="aistudio")
    test_is_over.set()


@pytest.mark.slow
def test_a_model_on_hugging_face():
    finished = python("-m", "paddle_trainer", "estimate", "HuggingFaceTB/SmolLM2-135M-Instruct", *SHAPE, "--json")
    assert json.loads(finished.stdout)["parameters"] == 134_515_008
