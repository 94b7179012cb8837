"""Keeps the Chinese catalogue in step with the source: `make catalogue`.

It adds each new message with an empty translation, drops those that are gone, and compiles the file that gettext reads.
"""

import ast
import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from babel.messages import Catalog, extract, mofile, pofile

from paddle_trainer.analysis.wording.english import CATALOGUE
from paddle_trainer.language import Template
from paddle_trainer.levers import LEVERS

PACKAGE = Path(__file__).parent.parent / "paddle_trainer"
TRANSLATIONS = PACKAGE / "language/zh/LC_MESSAGES/messages.po"
COMPILED = TRANSLATIONS.with_suffix(".mo")
_KEYWORDS = {"tr": None, "Phrase": None, "tr_plural": (1, 2)}


def _extract_python(file: BinaryIO, *_: object, **__: object) -> Iterator[tuple[int, str, tuple[str, ...], list[str]]]:
    """Babel's own extractor misses some calls in the arguments of another."""
    calls = [node for node in ast.walk(ast.parse(file.read())) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        name = ast.unparse(call.func)
        if name in _KEYWORDS and isinstance(call.args[0], ast.Constant):
            yield call.lineno, name, tuple(each.value for each in call.args if isinstance(each, ast.Constant)), []


_EXTRACTORS = [("**.py", _extract_python), ("**.html", "jinja2.ext:babel_extract"), ("**.js", "javascript")]


def messages_in_the_source() -> dict[Template, str]:
    """Return each template, with the first file that has it."""
    found: dict[Template, str] = {}
    for file, _, template, _, _ in extract.extract_from_dir(PACKAGE, _EXTRACTORS, keywords=_KEYWORDS):
        found.setdefault(template, Path(file).as_posix())
    for template in CATALOGUE.values():
        found.setdefault(template, "analysis/wording/english")
    for lever in LEVERS:
        found.setdefault(lever.advice, "levers")
    return found


def read_catalogue() -> Catalog:
    with TRANSLATIONS.open("rb") as file:
        return pofile.read_po(file, abort_invalid=True)


def compiled(catalogue: Catalog) -> bytes:
    file = io.BytesIO()
    mofile.write_mo(file, catalogue)
    return file.getvalue()


def write_catalogue(catalogue: Catalog) -> None:
    for message in catalogue:
        message.flags.clear()  # Babel takes a percent sign for a placeholder, and our forms for mistakes
    with TRANSLATIONS.open("wb") as file:
        pofile.write_po(file, catalogue, width=120, include_lineno=False)
    COMPILED.write_bytes(compiled(read_catalogue()))


def main() -> None:
    catalogue = read_catalogue()
    translations = {message.id: message.string for message in catalogue if message.id}
    for template in translations:
        catalogue.delete(template)
    for template, file in messages_in_the_source().items():
        nothing = ("",) if isinstance(template, tuple) else ""
        catalogue.add(template, translations.get(template, nothing), locations=[(file, 0)])
    write_catalogue(catalogue)
    missing = [message for message in catalogue if not message.string or message.string == ("",)]
    print(f"{len(catalogue)} messages, of which {len(missing)} have no translation yet in {TRANSLATIONS.name}")


if __name__ == "__main__":
    main()
