"""The docs' snippets run, their links lead somewhere, both languages agree, and the reference is complete."""

import os
import re
from dataclasses import fields
from pathlib import Path

import pytest

import paddle_trainer
from scripts import follow_guides
from tests.support import stack
from tests.support.isolation import REPOSITORY

ENGLISH, CHINESE = REPOSITORY / "README.md", REPOSITORY / "README.zh-CN.md"
DOCS = REPOSITORY / "docs"
ENGLISH_PAGES = [ENGLISH, REPOSITORY / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
TRANSLATED = {CHINESE: ENGLISH} | {page: DOCS / page.name for page in sorted(DOCS.glob("zh/*.md"))}


def name_of(page):
    return page.relative_to(REPOSITORY).as_posix().removeprefix("docs/")


def snippets(page):
    """A saved script that does not import us stands for the reader's program. `make follow-guides` runs those."""
    blocks = [block for block in follow_guides.read_blocks(page) if block.kind == "python"]
    return [block.text for block in blocks if not block.file_name() or "paddle_trainer" in block.text]


def run_snippets(page):
    """In order and in one namespace. It starts with what a reader has: a model, data, and a run in `output`."""
    from tests.support import models
    from tests.support.training import make_trainer

    namespace = {"__name__": "__main__"}
    if page != ENGLISH:
        dataset = models.classification_rows(64)
        trainer = make_trainer("output", models.bert(), dataset, max_steps=2)
        trainer.train()
        namespace |= {"model": trainer.model, "optimizer": trainer.optimizer, "trainer": trainer}
        namespace |= {"dataset": dataset, "collate": models.collate}
        namespace |= {"Trainer": stack.Trainer, "TrainingArguments": stack.TrainingArguments}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("page", [page for page in ENGLISH_PAGES if snippets(page)], ids=name_of)
def test_the_snippets_run_without_a_fault(isolated, capsys, page):
    isolated(run_snippets, page)
    assert "Tracing failed" not in capsys.readouterr().err


@pytest.mark.parametrize("page", [*ENGLISH_PAGES, *TRANSLATED], ids=name_of)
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


def test_every_guide_of_the_readme_has_a_chinese_version_with_commands():
    section = ENGLISH.read_text(encoding="utf-8").split("\n## Guides\n")[1].split("\n## ")[0]
    guides = re.findall(r"^\|.*\]\(docs/(.*?)\)", section, re.MULTILINE)
    assert len(guides) >= 10
    assert [name for name in guides if not what_a_reader_runs(DOCS / "zh" / name)] == []


def what_a_reader_runs(page):
    """The commands and the code, without their comments, which are translated."""
    texts = []
    for block in follow_guides.read_blocks(page):
        texts += [command.text for command in block.commands()]
        if block.kind in ("python", "yaml"):
            texts += [block.file_name() or "", block.text]
    lines = (re.sub(r"(^|\s)#.*", "", line).rstrip() for text in texts for line in text.splitlines())
    return [line for line in lines if line]


@pytest.mark.parametrize("page", TRANSLATED, ids=name_of)
def test_a_translation_has_the_same_commands_and_code_and_links_to_the_original(page):
    original = TRANSLATED[page]
    assert what_a_reader_runs(page) == what_a_reader_runs(original)
    for source, target in ((page, original), (original, page)):
        assert f"]({Path(os.path.relpath(target, source.parent)).as_posix()})" in source.read_text(encoding="utf-8")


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
