"""The script that follows the guides notices when a page and the program disagree."""

from argparse import Namespace

import pytest

from scripts import follow_guides

PRINTED = "Run  20270102-130927-9c3657\nTensors grew by 1.0\n   MiB a step ██▏\n张量增长了 3 KiB，见 /tmp/a/trace\n"


@pytest.mark.parametrize(
    "shown",
    [
        ["Run 20261225-073540-171d51", "Tensors grew by 1,200.5 KiB a step █"],
        ["Tensors grew by 2", "GiB a step"],
        ["...", "Tensors ... step", "张量增长了 1.5 GiB，", "见 /home/me/trace"],
    ],
)
def test_what_varies_between_runs_is_ignored(shown):
    assert follow_guides.lines_not_printed(shown, PRINTED) == []


@pytest.mark.parametrize("shown", [["Tensors shrank by 1.0 MiB"], ["a step", "Tensors grew"], ["显存增长了 3 KiB"]])
def test_other_words_or_another_order_are_not(shown):
    assert follow_guides.lines_not_printed(shown, PRINTED) == shown[-1:]


@pytest.mark.parametrize(
    ("text", "is_followed"),
    [
        ("```yaml\n# job.yaml\nname: it's\n```\n```console\n$ A=job\n$ cat \\\n  $A.yaml\nname: it's\n```", True),
        ("```console\n$ echo $PADDLE_TRAINER_LANG\nzh\n```", False),
        ("```sh\nfalse\n```", False),
        ("<!-- follow: skip it needs a GPU -->\n```sh\nfalse\n```", True),
        ("<!-- follow: fails -->\n```console\n$ echo no; false\nno\n```", True),
        ("<!-- follow: fails -->\n```console\n$ false\n```", False),
        ("<!-- follow: fails -->\n```console\n$ echo yes\nyes\n```", False),
        ("```sh\nexit\ntrue\n```", False),
    ],
)
def test_a_page_is_followed_only_if_each_command_does_what_it_shows(tmp_path, text, is_followed):
    page = tmp_path / "page.md"
    page.write_text(text, encoding="utf-8")
    assert follow_guides.follow(page, tmp_path, Namespace(blocks=None, timeout=60, logs=tmp_path)) is is_followed
