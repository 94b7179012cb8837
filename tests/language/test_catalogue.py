"""Every message has a translation that fits it, and no English bypasses the catalogue."""

import ast
import re

import pytest

from paddle_trainer.language.phrases import fields_of
from scripts import catalogue
from tests.language import prose

ONLY_ENGLISH_FORMS = ("article", "capital")
LIST_FORMS = ("and", "or", "names", "commas", "semicolons")
CODE = re.compile(r"--[a-z][a-z-]+|\b[A-Za-z][A-Za-z0-9]*_[A-Za-z0-9_]+\b")  # options, settings and variables


@pytest.fixture(scope="module")
def translations():
    messages = [message for message in catalogue.read_catalogue() if message.id and not message.fuzzy]
    return {message.id: "".join(message.string) for message in messages}


def placeholders(template):
    """A translation may leave out what only English needs, and join a list its own way."""
    forms = dict.fromkeys(ONLY_ENGLISH_FORMS, "") | dict.fromkeys(LIST_FORMS, "list")
    return {(name, forms.get(form, form), conversion) for name, form, conversion in fields_of(template)}


def without_fields(template):
    return re.sub(r"\{[^}]*\}", " ", template)


def calls_with_a_template():
    for path in sorted(catalogue.PACKAGE.rglob("*.py")):
        if path.parent.name != "language" and path.name != "stored_words.py":
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Call) and ast.unparse(node.func) in prose.TRANSLATING:
                    yield f"{path.name}:{node.lineno}", node


def test_every_message_has_a_translation_and_no_translation_is_left_over(translations):
    messages = catalogue.messages_in_the_source()
    assert len(messages) > 1000
    assert [message for message in messages if not translations.get(message)] == [], "run `make catalogue`"
    assert [message for message in translations if message not in messages] == [], "run `make catalogue`"


def test_a_translation_has_the_placeholders_of_its_message(translations):
    assert [
        english for english, chinese in translations.items() if placeholders(english) != placeholders(chinese)
    ] == []


def test_a_plural_has_every_field_of_its_singular(translations):
    plurals = [message for message in translations if isinstance(message, tuple)]
    assert [forms for forms in plurals if not placeholders(forms[0]) <= placeholders(forms[1])] == []


def test_a_translation_keeps_the_names_of_settings(translations):
    lost = {}
    for english, chinese in translations.items():
        plural = english[-1] if isinstance(english, tuple) else english
        lost[plural] = [name for name in CODE.findall(without_fields(plural)) if name not in chinese]
    del lost["forward_backward"]  # a phase, which has a name in words
    assert {message: names for message, names in lost.items() if names} == {}


def test_a_gbk_console_has_every_character(translations):
    assert [text for text in translations.values() if text.encode("gbk", "replace").decode("gbk") != text] == []


def test_the_compiled_catalogue_is_up_to_date():
    assert catalogue.COMPILED.read_bytes() == catalogue.compiled(catalogue.read_catalogue()), "run `make catalogue`"


def test_every_template_is_a_literal_and_is_given_its_figures():
    calls = list(calls_with_a_template())
    assert len(calls) > 500
    for place, call in calls:
        count = prose.TRANSLATING[ast.unparse(call.func)]
        assert all(isinstance(argument, ast.Constant) for argument in call.args[:count]), place
        needed = {name for name, _, _ in fields_of(call.args[count - 1].value)}
        given = {keyword.arg for keyword in call.keywords}
        if call.args[count:]:
            given.add("count")
        if None not in given:  # or else some come as **figures
            assert given <= needed | {"count"}, place
            assert needed <= given or ast.unparse(call.func) == "Phrase", place  # which can be given more later


def test_no_english_bypasses_the_catalogue():
    assert list(prose.prose_in(prose.PACKAGE)) == []


def test_english_that_bypasses_the_catalogue_is_found(tmp_path):
    module = tmp_path / "module.py"
    module.write_text('"""Its docstring."""\nprint(tr("It is fine."))\nprint(f"{size} is too large")\n')
    assert [line.partition(": ")[2] for line in prose.prose_in(module)] == ["'{} is too large'"]
