"""Explains a missing or broken Paddle stack from package metadata, without importing any of it."""

import shutil
import sys
import warnings
import zlib  # noqa: F401  Paddle 2.6 crashes the process unless zlib is loaded before it.
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import PathFinder
from typing import NamedTuple

from packaging.requirements import Requirement

from paddle_trainer import stacks
from paddle_trainer.language import Phrase, joined, tr
from paddle_trainer.runtime.shell import command_line, one_after_another

PADDLE_BUILDS = ("paddlepaddle", "paddlepaddle-gpu")
TRAINER_MODULES = {"paddlenlp": "paddle_trainer.nlp", "paddleformers": "paddle_trainer.formers"}
TRAINERS = tuple(TRAINER_MODULES)
TITLES = {"paddle": "Paddle", "paddlenlp": "PaddleNLP", "paddleformers": "PaddleFormers"}


class Fault(NamedTuple):
    """Releases that do not work together. The stack's pin of the first one mends it."""

    releases: tuple[str, ...]
    symptom: Phrase
    breaks_import: bool = True


FAULTS = (
    Fault(("aistudio-sdk>=0.3",), Phrase("it lacks the `download` function that PaddleNLP imports")),
    Fault(("pyarrow>=26", "numpy<2"), Phrase("it needs NumPy 2")),
    Fault(("pyarrow>=21", "datasets<2.14.7"), Phrase("it lacks the `PyExtensionType` that this `datasets` uses")),
    Fault(
        ("protobuf>=7", "visualdl<3"), Phrase("VisualDL, the default logger, crashes in train()"), breaks_import=False
    ),
    Fault(("datasets>=5.1", "huggingface_hub<1"), Phrase("it needs a newer huggingface_hub")),
    Fault(("huggingface_hub>=2",), Phrase("it lacks names that PaddleNLP 2 imports")),
)


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with the environment. `remedy` is a command wherever one can mend it."""

    cause: str
    remedy: str
    breaks_import: bool = True

    def __str__(self) -> str:
        return tr("{cause}. To fix it:\n    {remedy}", cause=self.cause, remedy=self.remedy)


class BrokenStackError(ImportError):
    """An import failed, and the message says why."""


@contextmanager
def explained_imports(package: str) -> Iterator[None]:
    """Surround the imports of "paddle", "paddlenlp" or "paddleformers", to get errors that say what to install."""
    try:
        yield
    except BrokenStackError:
        raise
    except Exception as error:  # Mismatched packages raise all sorts while they load.
        raise BrokenStackError(_explain(package, error), name=package) from error
    for problem in _faults(package):
        if not problem.breaks_import:
            warnings.warn(str(problem), RuntimeWarning, stacklevel=3)


def known_problems(package: str) -> list[Problem]:
    """List what is known to keep `package` from training here."""
    return _hidden(package) or _missing(package) or [*_clashing_builds(), *_undeclared(package), *_faults(package)]


def installed_trainers() -> list[str]:
    return [package for package in TRAINERS if _is_present(package)]


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def install_command(*requirements: str, options: tuple[str, ...] = ()) -> str:
    """Return the command that installs into this very environment, with an installer that it has."""
    arguments = ["install", *options, *_applicable(requirements)]
    with_pip = command_line(sys.executable, "-m", "pip", *arguments)
    if installed_version("pip"):
        return with_pip
    if shutil.which("uv"):
        return command_line("uv", "pip", *arguments, "--python", sys.executable)
    return one_after_another(command_line(sys.executable, "-m", "ensurepip"), with_pip)


def _explain(package: str, error: BaseException) -> str:
    problems = known_problems(package)
    if not any(problem.breaks_import for problem in problems):
        cause = tr("This is none of the known faults, but the tested versions work together")
        problems = [Problem(cause, _whole_stack_command(package))]
    while error.__cause__:  # PaddleFormers hides the real error behind one of its own.
        error = error.__cause__
    failure = tr(
        "{package} cannot be imported ({kind}: {error}).",
        package=TITLES[package],
        kind=type(error).__name__,
        error=str(error),
    )
    return joined([failure, *map(str, problems)], "lines")


def _hidden(package: str) -> list[Problem]:
    """Find a user's own file, such as a paddle.py beside the script, that takes the place of the real package."""
    specs = (PathFinder.find_spec(name) for name in dict.fromkeys(["paddle", package]))
    return [
        Problem(tr("{file} hides {package}", file=spec.origin, package=TITLES[spec.name]), tr("rename that file"))
        for spec in specs
        if spec and spec.submodule_search_locations is None
    ]


def _missing(package: str) -> list[Problem]:
    absent = [name for name in dict.fromkeys(["paddle", package]) if not _is_present(name)]
    if not absent:
        return []
    if len(absent) > 1:
        cause = tr("Paddle and {package} are not installed", package=TITLES[package])
    elif absent == ["paddlenlp"] and _is_present("paddleformers"):
        cause = tr("PaddleNLP is not installed (for PaddleFormers, which is, import from paddle_trainer.formers)")
    else:
        cause = tr("{package} is not installed", package=TITLES[absent[0]])
    if package != "paddle" and not (3, 10) <= sys.version_info[:2] <= (3, 12):
        cause = tr("{cause}, and the stack has no wheels for this Python", cause=cause)
        return [Problem(cause, tr("use Python 3.10, 3.11 or 3.12"))]
    return [Problem(cause, _whole_stack_command(package))]


def _is_present(package: str) -> bool:
    # Builds for other accelerators go by many names, so look for the code. A bare folder has no origin.
    spec = PathFinder.find_spec(package)
    return bool(spec and spec.origin) or (package != "paddle" and installed_version(package) is not None)


def _clashing_builds() -> list[Problem]:
    cpu, gpu = map(installed_version, PADDLE_BUILDS)
    if not (cpu and gpu):
        return []
    uninstall = command_line(sys.executable, "-m", "pip", "uninstall", "-y", *PADDLE_BUILDS)
    cause = tr("paddlepaddle {cpu} and paddlepaddle-gpu {gpu} have overwritten each other's files", cpu=cpu, gpu=gpu)
    return [Problem(cause, one_after_another(uninstall, install_command(f"paddlepaddle-gpu=={gpu}")))]


def _undeclared(package: str) -> list[Problem]:
    needed = stacks.UNDECLARED_BY_TRAINERS
    if package == "paddle":
        needed = stacks.UNDECLARED_BY_PADDLE
    return [
        Problem(
            tr("{name} is not installed, and {package} imports it", name=name, package=TITLES[package]),
            install_command(name),
        )
        for name in needed
        if not installed_version(name)
    ]


def _faults(package: str) -> list[Problem]:
    if package == "paddle":
        return []
    pins = {Requirement(pin).name: pin for pin in _stack_for(package).pins}
    problems = []
    for fault in FAULTS:
        name = Requirement(fault.releases[0]).name
        if name in pins and all(map(_is_met, fault.releases)):
            cause = tr(
                "{name} {version} is too new: {symptom}",
                name=name,
                version=installed_version(name),
                symptom=fault.symptom,
            )
            problems.append(Problem(cause, install_command(pins[name]), fault.breaks_import))
    return problems


def _stack_for(package: str) -> stacks.PinnedStack:
    if package == "paddleformers":
        return stacks.FORMERS
    if installed_version("paddlenlp"):
        is_older = _is_met("paddlenlp<3.0.0a0")
    else:
        is_older = any(_is_met(f"{build}<3.0.0a0") for build in PADDLE_BUILDS)
    if is_older:
        return stacks.OLDER
    return stacks.MAIN


def _whole_stack_command(package: str) -> str:
    paddle, trainer, *pins = _stack_for(package).requirements()
    if package == "paddle":
        return install_command(paddle, "setuptools")
    if _is_present("paddle"):  # It may be a build for the user's GPU, which the CPU build must not overwrite.
        return install_command(trainer, *pins)
    return install_command(paddle, trainer, *pins)


def _is_met(text: str) -> bool:
    requirement = Requirement(text)
    version = installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _applicable(texts: tuple[str, ...]) -> list[str]:
    """Keep the requirements that apply to this Python, without their markers."""
    requirements = map(Requirement, texts)
    return [f"{each.name}{each.specifier}" for each in requirements if not each.marker or each.marker.evaluate()]
