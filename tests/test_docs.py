"""The docs' Python snippets run, their links lead somewhere, and the reference names all that is public."""

import re
from dataclasses import fields

import pytest

import paddle_trainer
from tests.support import stack
from tests.support.isolation import REPOSITORY

ENGLISH, CHINESE = REPOSITORY / "README.md", REPOSITORY / "README.zh-CN.md"
PAGES = [ENGLISH, CHINESE, REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_snippets(page):
    """In order and in one namespace. It starts with what a reader has: a model, data, and a run in `output`."""
    from tests.support import models
    from tests.support.training import make_trainer

    namespace = {"__name__": "__main__"}
    if page not in (ENGLISH, CHINESE):
        dataset = models.classification_rows(64)
        trainer = make_trainer("output", models.bert(), dataset, max_steps=2)
        trainer.train()
        namespace |= {"model": trainer.model, "optimizer": trainer.optimizer, "trainer": trainer}
        namespace |= {"dataset": dataset, "collate": models.collate}
        namespace |= {"Trainer": stack.Trainer, "TrainingArguments": stack.TrainingArguments}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_snippets_run_without_a_fault(isolated, capsys, page):
    isolated(run_snippets, page)
    assert "Tracing failed" not in capsys.readouterr().err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name_and_argument():
    reference = (REPOSITORY / "docs/arguments.md").read_text(encoding="utf-8")
    names = [*paddle_trainer.__all__, *(field.name for field in fields(paddle_trainer.TracingArguments))]
    assert [name for name in names if f"`{name}" not in reference] == []


def commands_and_figures(page):
    text = page.read_text(encoding="utf-8")
    shell = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    figures = next(section for section in text.split("\n## ") if "docs/limits.md" in section)
    return (
        [line.partition("#")[0].strip() for line in shell.splitlines()],
        re.findall(r"`((?:paddle-trainer |\w+=(?!False))[^`]*)`", text),
        sorted(re.findall(r"\d[\d.,]*\d%?|\d%?", figures.partition("```")[0])),
    )


def test_both_readmes_give_the_same_commands_and_figures():
    assert all(commands_and_figures(ENGLISH))
    assert commands_and_figures(CHINESE) == commands_and_figures(ENGLISH)
