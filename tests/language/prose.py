"""Finds English sentences in the source that do not go through the catalogue. As a script, it lists them."""

import ast
import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "paddle_trainer"
TRANSLATING = {"tr": 1, "Phrase": 1, "tr_plural": 2}  # how many of the first arguments are templates
NOT_FOR_USERS = {"re.compile", "logger.debug"}
OTHERS_WORDS = {"compat/errors.py", "trace/side_file.py"}  # they read what Paddle and faulthandler write
EXEMPTION = "# no message:"  # on or above the first line of a statement, with the reason
TWO_WORDS = re.compile(r"(?<![\w./-])[A-Za-z]{2,}[,:.]? (?:[a-z]{2,}\b|\{)|\}[,:.]? (?!(?:ms|min)\b)[a-z]{2,}\b")


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return ""


def untranslated(node, lines):
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return
    if isinstance(node, ast.stmt) and EXEMPTION in "".join(lines[max(node.lineno - 2, 0) : node.lineno]):
        return
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "advice" and text_of(node.value):  # a lever's
        return
    if isinstance(node, ast.Call) and ast.unparse(node.func) in NOT_FOR_USERS:
        return
    if TWO_WORDS.search(text_of(node)):
        yield node
        return
    templates = []
    if isinstance(node, ast.Call):
        templates = node.args[: TRANSLATING.get(ast.unparse(node.func), 0)]
    for child in ast.iter_child_nodes(node):
        if not (child in templates and isinstance(child, ast.Constant)):
            yield from untranslated(child, lines)


def prose_in(place):
    for path in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
        source = path.read_text(encoding="utf-8")
        if path.parent.name != "english" and path.relative_to(path.parents[1]).as_posix() not in OTHERS_WORDS:
            for node in untranslated(ast.parse(source), source.splitlines()):
                yield f"{path}:{node.lineno}: {text_of(node)[:100]!r}"


if __name__ == "__main__":
    for argument in sys.argv[1:] or [PACKAGE]:
        for found in prose_in(Path(argument)):
            print(found)
