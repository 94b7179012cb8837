"""Makes the fingerprints that replace hidden text, so that `compare` sees it change.

Whoever holds a plain hash of a short secret can guess the secret, and a salt in the trace would not stop them. So this
is an HMAC, whose key stays with the user.
"""

import contextlib
import hmac
import json
import os
import re
import secrets
import tempfile
from pathlib import Path

KEY_VARIABLE = "PADDLE_TRAINER_KEY"
_KEY_BYTES = 32
_FINGERPRINT = re.compile(r"<hidden [0-9a-f]{10}, key ([0-9a-f]{6})>")
_KEY_OF_THIS_PROCESS = secrets.token_bytes(_KEY_BYTES)  # where none can be kept


def fingerprint(name: str, value: object, *, is_partial: bool = False) -> str:
    """Make the fingerprint of a setting.

    A value that `is_partial` has lost some of its text. It gets another key, and so is not compared with a whole one.
    """
    key = _key()
    if is_partial:
        key = _sign(key, "partial").encode()
    signature = _sign(key, json.dumps([name, value], sort_keys=True))
    # no message: it stands in a trace for a value
    return f"<hidden {signature[:10]}, key {_sign(key, 'key')[:6]}>"


def key_of(value: object) -> str | None:
    """Return the name of a fingerprint's key, or None for any other value."""
    if not isinstance(value, str):
        return None
    match = _FINGERPRINT.fullmatch(value)
    return match[1] if match else None


def _sign(key: bytes, message: str) -> str:
    return hmac.new(key, message.encode(), "sha256").hexdigest()


def _key() -> bytes:
    given = os.environ.get(KEY_VARIABLE, "").strip()
    return os.fsencode(given) or _kept_key() or _KEY_OF_THIS_PROCESS


def _kept_key() -> bytes | None:
    """Read the key from the user's home, where it is made at first need."""
    path = _key_path()
    if path is None:
        return None
    with contextlib.suppress(OSError):  # the home is read-only, or another rank was first
        if not path.exists():
            _create_key(path)
    try:
        key = path.read_bytes().strip()
    except OSError:
        return None
    if len(key) < _KEY_BYTES:
        return None
    return key


def _key_path() -> Path | None:
    """Choose the key's file. A relative path is no choice, since it would put the key among the program's files."""
    for folder in (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")):  # noqa: PTH111
        if Path(folder).is_absolute():
            return Path(folder, "paddle-trainer", "key")
    return None


def _create_key(path: Path) -> None:
    """Write a new key that only its owner may read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
        draft.write(secrets.token_hex(_KEY_BYTES).encode())
        os.link(draft.name, path)  # a link appears whole and replaces nothing, so ranks that race all get one key
