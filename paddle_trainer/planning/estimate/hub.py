"""Finds a model's config: on this machine, or else by its name on a hub, from which nothing more is fetched."""

import functools
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from importlib import import_module
from pathlib import Path

from paddle_trainer.language import Phrase, tr
from paddle_trainer.planning import in_brief
from paddle_trainer.planning.estimate.files import YAML_SUFFIXES, ConfigError

HUBS = {"huggingface": "Hugging Face", "modelscope": "ModelScope", "aistudio": "AI Studio"}
_MODULES = {
    "huggingface": "huggingface_hub",
    "modelscope": "modelscope.hub.file_download",
    "aistudio": "aistudio_sdk.file_download",
}
_CONFIG = "config.json"
_OWNER_AND_MODEL = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
PATIENCE_SECONDS = 10  # the hubs' libraries go on trying for minutes
_BY_HAND = Phrase("save its config.json in a folder, and give that")
_LONGEST_NAME = 200  # in a message


def find_model(name: str, beside: Path | None = None, hub: str | None = None) -> Path:
    """Return a local file or folder. A path is looked for where training would start, which may be `beside`."""
    folders = [Path(), *filter(None, [beside, os.environ.get("PF_HOME")])]  # PaddleFormers' own store of models
    for folder in folders:
        path = Path(folder, os.path.expanduser(name))  # noqa: PTH111  That of `Path` raises for an unknown user.
        if os.path.exists(path):  # noqa: PTH110  And this one for a name that is too long.
            return path
    shown = repr(name)[:_LONGEST_NAME]
    if "\N{REPLACEMENT CHARACTER}" in name:
        raise ConfigError(tr("{name} was saved in a legacy code page. Save the file as UTF-8", name=shown))
    if not _OWNER_AND_MODEL.fullmatch(name) or name.lower().endswith((".json", *YAML_SUFFIXES)):
        raise ConfigError(
            tr("there is no file or folder {name}. A name on the hub has the form Qwen/Qwen3-8B", name=shown)
        )
    owner = name.partition("/")[0]
    if os.path.isdir(owner) or (beside and os.path.isdir(beside / owner)):  # noqa: PTH112
        raise ConfigError(
            tr(
                "there is no {name!r}. Since {owner!r} is a folder here, it is not looked up on a hub",
                name=name,
                owner=owner,
            )
        )
    return _fetch(name, hub or os.environ.get("DOWNLOAD_SOURCE") or "huggingface")


def _fetch(name: str, hub: str) -> Path:
    if hub not in HUBS:
        raise ConfigError(tr("DOWNLOAD_SOURCE must be one of {hubs:names}, not {hub!r:.40}", hubs=HUBS, hub=hub))
    try:
        library = import_module(_MODULES[hub])
    except ImportError:
        package = _MODULES[hub].partition(".")[0]
        why = tr(
            "{hub} needs a recent {package}. Install it, or {by_hand}", hub=HUBS[hub], package=package, by_hand=_BY_HAND
        )
        raise _not_found(name, why) from None
    if hub == "huggingface":
        library.logging.set_verbosity_error()  # it warns of each new try
        download = functools.partial(_from_hugging_face, name)
    else:
        download = functools.partial(library.model_file_download, name, _CONFIG)
    try:
        return Path(_in_time(download))
    except Exception as error:  # each library has errors of its own, and those of the one that it connects with
        raise _not_found(name, _why_not_fetched(error, hub)) from None


def _not_found(name: str, why: str) -> ConfigError:
    return ConfigError(tr("{name!r} is no local folder, and {why}", name=name, why=why))


def _from_hugging_face(name: str) -> str:
    """A config in the cache is taken as it is, which is what training does."""
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(name, _CONFIG)
    if isinstance(cached, str):
        return cached
    # This fails with the cause, where a download would try again and then report an empty cache.
    huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, _CONFIG))
    return str(huggingface_hub.hf_hub_download(name, _CONFIG))


def _in_time(download: Callable[[], str]) -> str:
    """An executor's thread would keep the process from ending, so this one is a daemon."""
    outcome: Future[str] = Future()

    def work() -> None:
        try:
            outcome.set_result(download())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([outcome], PATIENCE_SECONDS).done:
        raise TimeoutError(tr("no answer in {seconds} s", seconds=PATIENCE_SECONDS))
    return outcome.result()


def _why_not_fetched(error: Exception, hub: str) -> str:
    if hub != "huggingface":
        return tr(
            "{hub} did not give its config.json ({cause}). Check the name, or {by_hand}",
            hub=HUBS[hub],
            cause=in_brief(error),
            by_hand=_BY_HAND,
        )
    from huggingface_hub import utils

    if isinstance(error, utils.GatedRepoError):
        return tr("it is gated on Hugging Face. Ask for access there and set HF_TOKEN, or {by_hand}", by_hand=_BY_HAND)
    if isinstance(error, utils.RepositoryNotFoundError):
        return tr("Hugging Face has no such model. Check the name, and for a private model set HF_TOKEN")
    if isinstance(error, utils.OfflineModeIsEnabled):
        return tr(
            "its config is not in the cache while HF_HUB_OFFLINE is set. Unset that, or {by_hand}", by_hand=_BY_HAND
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return tr(
            "Hugging Face does not give a config.json for it (HTTP {status}). Check the name, and HF_TOKEN",
            status=status,
        )
    cause = tr("HTTP {status}", status=status) if status else type(error).__name__
    return tr(
        "Hugging Face cannot be reached ({cause}). If you are offline, {by_hand}. HF_ENDPOINT names a mirror",
        cause=cause,
        by_hand=_BY_HAND,
    )
