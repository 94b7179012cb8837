import io
import re

import pytest
from babel.messages.extract import extract

from paddle_trainer.language import speaking, translate
from paddle_trainer.report.page_words import finding_title, messages_in, split_code
from tests.support.isolation import REPOSITORY

SCRIPTS = sorted((REPOSITORY / "paddle_trainer/report/templates").glob("*.js"))


def test_the_page_and_the_catalogue_find_the_same_messages_in_a_script():
    found = []
    for script in SCRIPTS:
        by_babel = extract("javascript", io.BytesIO(script.read_bytes()), keywords={"tr": None})
        ours = messages_in(script.read_text(encoding="utf-8"))
        assert ours == [message for _, message, _, _ in by_babel], script.name
        found += ours
    with speaking("zh"):
        fields = {field for message in found for field in re.findall(r"{(.*?)}", message + translate(message))}
    assert len(found) > 50 and all(re.fullmatch(r"\w+(:,)?", field) for field in fields)  # all that the script fills


def test_every_documented_finding_has_a_title():
    table = (REPOSITORY / "docs/findings.md").read_text(encoding="utf-8").partition("| `id` |")[2].partition("\n\n")[0]
    ids = re.findall(r"^\| `(\w+)`", table, re.MULTILINE)
    assert len(ids) > 15 and [each for each in ids if finding_title(each) == each] == []


@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        ("Keep less in `train.py:rows`, e.g. 1.5 times.", ["train.py:rows"]),
        ('Set micro_batch_size=2 and memory_budget="90%".', ["micro_batch_size=2", 'memory_budget="90%"']),
        (
            "Store loss.item() in my-loop.py:7, or pass --memory-budget.",
            ["loss.item()", "my-loop.py:7", "--memory-budget"],
        ),
        ("把eval_accumulation_steps设为 1。", ["eval_accumulation_steps"]),
        ("One ` alone, a micro-batch and 8 x 64 (x4).", []),
    ],
)
def test_code_is_found_in_a_sentence_and_nothing_is_lost(sentence, code):
    pieces = list(split_code(sentence))
    assert [found for _, found in pieces if found] == code
    assert "".join(map("".join, pieces)).replace("`", "") == sentence.replace("`", "")
