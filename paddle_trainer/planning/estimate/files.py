"""Opens the files that `estimate` is asked about, as people save them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_trainer.units import MIB, format_bytes

_LARGEST_FILE = 16 * MIB
_FILE_NAMES = ("config.json", "model_config.json")
_QUOTED_BOOLEANS = {"true": True, "false": False}  # to Python, "false" in quotes would be true


class ConfigError(ValueError):
    """The configuration cannot be used. The message names the cause."""


def load(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or in a folder's config."""
    if path.is_dir():
        candidates = [path / name for name in _FILE_NAMES]
        path = next(filter(Path.exists, candidates), candidates[0])
    try:
        with path.open("rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        message = f"cannot open {str(path)!r}: {error.strerror}"
        if isinstance(error, FileNotFoundError):
            message += ". Give a local config.json, or a folder with one"
        raise ConfigError(message) from None
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"it is larger than {format_bytes(_LARGEST_FILE)}, so it is no configuration")
    try:
        values = json.loads(content, object_pairs_hook=_object)
    except ConfigError:
        raise
    except UnicodeDecodeError as error:
        raise ConfigError(f"it is not JSON in UTF-8 or UTF-16 (at byte {error.start:,}). Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not JSON ({error})") from None
    if not isinstance(values, dict):
        raise ConfigError("it is JSON, but not an object")
    return values


def _object(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, written in pairs:
        value = written
        if isinstance(written, str):
            value = _QUOTED_BOOLEANS.get(written.lower(), written)
        if key in values and values[key] != value:
            raise ConfigError(f"it gives {key!r:.40} twice, as {values[key]!r:.40} and as {value!r:.40}")
        values[key] = value
    return values
