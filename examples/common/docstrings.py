"""Real labelled text that every machine has: the standard library's docstrings, labelled by their package."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from common.labelled_files import Example

PACKAGES = ("asyncio", "email", "logging", "unittest")
FEWEST_WORDS = 5


def read_docstrings() -> list[Example]:
    """Return each distinct docstring once, so that none can be in both the training and the held-out rows."""
    library = Path(sysconfig.get_path("stdlib"))
    labels = {
        text: package
        for package in PACKAGES
        for path in sorted((library / package).rglob("*.py"))
        if "test" not in path.relative_to(library).parts  # Only some Pythons ship unittest's own tests.
        for text in _docstrings_in(path)
    }
    return [Example(text, label) for text, label in labels.items()]


def _docstrings_in(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            words = (ast.get_docstring(node) or "").split()
            if len(words) >= FEWEST_WORDS:
                yield " ".join(words)
