"""Loads a pretrained model into PaddleNLP from the Hugging Face hub or from a folder. PyTorch is not needed."""

import json
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from common.errors import InputError

_HUB_FILES = ["config.json", "model*.safetensors*", "vocab.*", "merges.txt", "tokenizer_config.json"]


def find_model(name_or_path: str) -> Path:
    """Return the model's folder. PaddleNLP would look a name up on its own hosts, which do not have these models."""
    folder = Path(name_or_path).expanduser()
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name_or_path, allow_patterns=_HUB_FILES))
        except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
            raise InputError(
                f"{name_or_path!r} is not a folder, and could not be fetched from huggingface.co "
                f"({type(error).__name__}). With no network, copy the model's files here from another machine and "
                "pass --model_name_or_path FOLDER."
            ) from error
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json, so it is not a model folder")
    return folder


def model_type(folder: Path, supported: list[str]) -> str:
    try:
        found = json.loads((folder / "config.json").read_bytes()).get("model_type")
    except ValueError as error:
        raise InputError(f"{folder / 'config.json'} is not valid JSON ({error})") from None
    if found not in supported:
        raise InputError(f"{folder} holds a model of type {found!r}, and this example takes {' or '.join(supported)}")
    return str(found)


def require_files(folder: Path, *names: str) -> list[str]:
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        raise InputError(f"{folder} lacks {' and '.join(missing)}")
    return [str(folder / name) for name in names]


def load_model(model_class: Any, folder: Path, **config: Any) -> Any:
    """Load weights that either PaddleNLP or Transformers saved, leaving the folder as it is."""
    shards = sorted(folder.glob("model*.safetensors"))
    if not shards and not any(folder.glob("*.pdparams")):
        raise InputError(f"{folder} has no weights: expected model.safetensors or model_state.pdparams")
    if not shards or not _saved_by_transformers(shards[0]):
        return model_class.from_pretrained(str(folder), **config)
    # PaddleNLP writes a converted copy beside the weights, so it gets a folder of links.
    with tempfile.TemporaryDirectory() as scratch:
        for path in [folder / "config.json", *folder.glob("model*.safetensors*")]:
            _stage(path, Path(scratch, path.name))
        return model_class.from_pretrained(scratch, convert_from_torch=True, **config)


def _saved_by_transformers(path: Path) -> bool:
    with safe_open(path, "numpy") as weights:
        return bool((weights.metadata() or {}).get("format", "pt") == "pt")


def _stage(source: Path, target: Path) -> None:
    """Link the file, unless it has BERT's first names for LayerNorm, which PaddleNLP would leave unloaded."""
    if source.suffix == ".safetensors":
        with safe_open(source, "numpy") as weights:
            names = {name: _modern_name(name) for name in weights.keys()}  # noqa: SIM118
        if any(old != new for old, new in names.items()):
            save_file({names[name]: value for name, value in load_file(source).items()}, target, {"format": "pt"})
            return
    target.symlink_to(source.resolve())


def _modern_name(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
