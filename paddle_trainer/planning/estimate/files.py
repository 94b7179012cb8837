"""Opens the files that `estimate` is asked about, as people save them."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from paddle_trainer.language import tr
from paddle_trainer.units import MIB

_LARGEST_FILE = 16 * MIB
_FILE_NAMES = ("config.json", "model_config.json")
_QUOTED_BOOLEANS = {"true": True, "false": False}  # to Python, "false" in quotes would be true
YAML_SUFFIXES = (".yaml", ".yml")
# What editors, web pages and Chinese keyboards put into a YAML.
_ODD_SPACE = re.compile(r"[^\S\r\n ]")
_KEY_AND_ANY_COLON = re.compile(r"^(\w+) *[:\N{FULLWIDTH COLON}]", re.ASCII | re.MULTILINE)


class ConfigError(ValueError):
    """The configuration cannot be used. The message names the cause."""


def with_advice(cause: str, advice: str) -> str:
    """Follow a `ConfigError`'s cause, which has no full stop, with another sentence."""
    return tr("{cause}. {advice}", cause=cause, advice=advice)


def must_be(key: str, wanted: str, value: object) -> ConfigError:
    """Refuse the value that a JSON file gives a key."""
    return ConfigError(tr('"{key}" must be {wanted}, not {value!r:.40}', key=key, wanted=wanted, value=value))


class SavedFile(NamedTuple):
    values: dict[str, Any]
    is_yaml: bool = False
    notes: tuple[str, ...] = ()


def load(path: Path) -> dict[str, Any]:
    """Return the settings in a file, or in a folder's config."""
    return read(path).values


def read(path: Path) -> SavedFile:
    """Read JSON or YAML. Where the file's name does not tell which, its first character does."""
    if path.is_dir():
        candidates = [path / name for name in _FILE_NAMES]
        path = next(filter(Path.exists, candidates), candidates[0])
    content = _content(path)
    # A comment in a legacy code page does no harm, and a path in one is not found.
    text = content.decode(json.detect_encoding(content), "replace")
    suffix = path.suffix.lower()
    if suffix in YAML_SUFFIXES or not (suffix == ".json" or text.lstrip().startswith("{")):
        return _read_yaml(text)
    return SavedFile(_read_json(content))


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        message = tr("cannot open {path!r}: {cause}", path=str(path), cause=error.strerror)
        if isinstance(error, FileNotFoundError):
            message = with_advice(message, tr("Give a local config.json, or a folder with one"))
        raise ConfigError(message) from None
    if len(content) > _LARGEST_FILE:
        raise ConfigError(
            tr("it is larger than {largest_file:bytes}, so it is no configuration", largest_file=_LARGEST_FILE)
        )
    return content


def _read_json(content: bytes) -> dict[str, Any]:
    try:
        values = json.loads(content, object_pairs_hook=_object)
    except ConfigError:
        raise
    except UnicodeDecodeError as error:
        raise ConfigError(
            tr("it is not JSON in UTF-8 or UTF-16 (at byte {start:,}). Save it as UTF-8", start=error.start)
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(tr("it is not JSON ({error})", error=error)) from None
    if not isinstance(values, dict):
        raise ConfigError(tr("it is JSON, but not an object"))
    return values


def _object(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, written in pairs:
        value = written
        if isinstance(written, str):
            value = _QUOTED_BOOLEANS.get(written.lower(), written)
        if key in values and values[key] != value:
            raise ConfigError(
                tr(
                    "it gives {key!r:.40} twice, as {earlier!r:.40} and as {value!r:.40}",
                    key=key,
                    earlier=values[key],
                    value=value,
                )
            )
        values[key] = value
    return values


def _read_yaml(text: str) -> SavedFile:
    """Read it as the training would. If that fails, a slip of the keyboard may be all that is wrong."""
    try:
        return _parse_yaml(text)
    except ConfigError as error:
        mended = _parse_yaml(_KEY_AND_ANY_COLON.sub(r"\1: ", _ODD_SPACE.sub(" ", text)))
        note = tr(
            "This is for the file with plain spaces and colons. Mend it before you train: as it stands, {error}.",
            error=error,
        )
        return mended._replace(notes=(note, *mended.notes))


def _parse_yaml(text: str) -> SavedFile:
    try:
        values = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        # no message: PyYAML's words
        is_of_a_key = "simple key" in (error.context or "")  # which is missed only on the next line
        mark = error.context_mark if is_of_a_key else error.problem_mark
        raise ConfigError(
            tr("it is not YAML (line {line}: {problem})", line=mark.line + 1, problem=error.problem)
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(tr("it is not YAML ({cause})", cause=str(error).splitlines()[0])) from None
    if not isinstance(values, dict):
        raise ConfigError(tr('it has no lines of the form "key: value"'))
    notes = tuple(_notes_on_repeated_keys(yaml.compose(text, yaml.SafeLoader)))
    return SavedFile({str(key): value for key, value in values.items()}, is_yaml=True, notes=notes)


def _notes_on_repeated_keys(mapping: Any) -> Iterator[str]:
    lines: dict[str, list[int]] = {}
    for key, _ in mapping.value:
        lines.setdefault(key.value, []).append(key.start_mark.line + 1)
    for name, numbers in lines.items():
        if len(numbers) > 1 and name != "<<":
            yield tr(
                "{name} is on lines {numbers:and}. The last one counts, as it does in training.",
                name=name,
                numbers=numbers,
            )
