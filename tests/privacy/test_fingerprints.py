"""Hidden text cannot be guessed back, and `compare` says of it only what it knows."""

import json
import multiprocessing
import os
import stat

import pytest

from paddle_trainer.cli import main
from paddle_trainer.trace.fingerprints import KEY_VARIABLE, fingerprint, key_of
from paddle_trainer.trace.privacy import redacted
from tests.report import runs
from tests.support.programs import run_python

PRINT_ONE = "from paddle_trainer.trace.fingerprints import fingerprint; print(fingerprint('pin', '1234'))"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    return tmp_path / "home"


def test_the_right_guess_is_of_no_use_without_the_users_key(home, tmp_path):
    mine = fingerprint("pin", "1234")
    assert run_python("-c", PRINT_ONE).stdout.strip() == mine
    guess = run_python("-c", PRINT_ONE, HOME=str(tmp_path / "stranger")).stdout.strip()
    assert key_of(guess) != key_of(mine) and guess.split()[1] != mine.split()[1]
    (key,) = (path for path in home.rglob("*") if path.is_file())
    assert stat.S_IMODE(key.stat().st_mode) == 0o600


def report_one(barrier, results):
    barrier.wait()
    results.put(fingerprint("pin", "1234"))


def test_ranks_that_start_together_get_one_key(home):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(4), context.Queue()
    ranks = [context.Process(target=report_one, args=(barrier, results)) for _ in range(4)]
    for rank in ranks:
        rank.start()
    assert {results.get(timeout=120) for _ in ranks} == {fingerprint("pin", "1234")}
    for rank in ranks:
        rank.join()


@pytest.mark.parametrize("trouble", ["no folder can be made", "an empty key", "a relative home"])
def test_where_no_key_can_be_kept_each_process_has_its_own(home, tmp_path, monkeypatch, trouble):
    if trouble == "no folder can be made":
        home.touch()
    elif trouble == "an empty key":
        (home / ".local/state/paddle-trainer").mkdir(parents=True)
        (home / ".local/state/paddle-trainer/key").touch()
    else:
        monkeypatch.setenv("HOME", ".")
    before = sorted(tmp_path.rglob("*"))
    first, second = (run_python("-c", PRINT_ONE, cwd=tmp_path) for _ in range(2))
    assert key_of(first.stdout.strip()) not in (None, key_of(second.stdout.strip())) and not first.stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_no_key_is_made_while_there_is_nothing_to_hide_or_one_is_given(home, monkeypatch):
    redacted(runs.header(arguments={"optimizer": "SGD", "num_workers": 2}))
    monkeypatch.setenv(KEY_VARIABLE, os.fsdecode(b"ours \xff"))
    assert key_of(redacted(runs.header(arguments={"prompt": "Hello"})).arguments["prompt"])
    assert not home.exists()


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Each side is its arguments, and the key that it was written with or None for format 1.1. We read with "mine"."""

    def run(*sides):
        for name, (arguments, key) in zip("ab", sides, strict=True):
            if key:
                monkeypatch.setenv(KEY_VARIABLE, key)
                runs.write(tmp_path / name, arguments=redacted(runs.header(arguments=arguments)).arguments)
            else:
                runs.write(tmp_path / name, arguments=arguments, version=(1, 1))
        monkeypatch.setenv(KEY_VARIABLE, "mine")
        assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert any("prompt" in note for note in found["notes"]) == bool(found["unknown_settings"])
        return "changed" * len(found["settings"]) + "unknown" * len(found["unknown_settings"]) or "same"

    return run


HELLO, BYE, SCRUBBED, HASHED = ({"prompt": text} for text in ("Hello", "Bye", "https://***@h", "sha256:0123456789ab"))


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ((HELLO, "theirs"), (HELLO, "theirs"), "same"),
        ((HELLO, "theirs"), (BYE, "theirs"), "changed"),
        ((HELLO, "mine"), (HELLO, "theirs"), "unknown"),
        ((HELLO, "mine"), (BYE, "theirs"), "unknown"),
        (({}, "mine"), (BYE, "theirs"), "changed"),
        ((HELLO, None), (HELLO, "mine"), "same"),
        ((HELLO, None), (BYE, "mine"), "changed"),
        ((HELLO, None), (HELLO, "theirs"), "unknown"),
        ((HELLO, None), ({}, "theirs"), "changed"),
        (({}, None), (HELLO, "mine"), "unknown"),
        (({}, None), (HELLO, None), "changed"),
        ((SCRUBBED, None), ({"prompt": "https://me@h"}, "mine"), "unknown"),
        ((HASHED, None), (HELLO, "mine"), "unknown"),
        ((HASHED, None), (HASHED, None), "same"),
        ((HASHED, None), ({"prompt": "sha256:ba9876543210"}, None), "changed"),
    ],
    ids=str,
)
def test_compare_claims_only_what_it_knows(compare, a, b, verdict):
    assert compare(a, b) == compare(b, a) == verdict


def test_the_screen_does_not_call_such_settings_the_same(compare, tmp_path, capsys):
    compare((HELLO, "mine"), (BYE, "theirs"))
    main(["compare", str(tmp_path / "a"), str(tmp_path / "b")])
    screen = capsys.readouterr().out
    assert "recorded settings are the same" not in screen and "whether these changed: prompt" in screen
