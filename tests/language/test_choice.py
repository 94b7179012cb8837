"""The language comes from PADDLE_TRAINER_LANG, or else from the locale."""

import locale

import pytest

from paddle_trainer.language import VARIABLE, current_language, speaking


@pytest.fixture(autouse=True)
def no_locale(monkeypatch):
    for name in (VARIABLE, "LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LANG": "zh_CN.UTF-8"}, "zh"),
        ({"LANG": "zh_CN.GBK"}, "zh"),
        ({"LANG": "zh_TW.UTF-8"}, "zh"),
        ({"LANG": "fr_FR.UTF-8"}, "en"),
        ({"LANG": "zh_CN.UTF-8", "LC_ALL": "en_US.UTF-8"}, "en"),
        ({"LANG": "en_US.UTF-8", "LC_MESSAGES": "zh_CN.UTF-8"}, "zh"),
        ({"LANG": "en_US.UTF-8", "LANGUAGE": "zh_CN:zh:en"}, "zh"),
        ({"LANGUAGE": "zh_CN:zh", "LC_ALL": "C"}, "en"),
        ({"LANG": "zh_CN.UTF-8", "LC_ALL": ""}, "zh"),
        ({"LANG": "zh_CN.UTF-8", VARIABLE: "en"}, "en"),
        ({"LANG": "en_US.UTF-8", VARIABLE: "zh"}, "zh"),
        ({"LANG": "en_US.UTF-8", VARIABLE: "zh-CN "}, "zh"),  # as `set NAME=zh-CN && ...` leaves it on Windows
        ({"LANG": "zh_CN.UTF-8", VARIABLE: ""}, "zh"),
        ({"LANG": "zh_CN.UTF-8", VARIABLE: "klingon"}, "zh"),  # a traced job is not stopped for it
    ],
)
def test_the_variables_choose(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert current_language() == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Chinese (Simplified)_China.936", "zh"),
        ("Chinese_China.65001", "zh"),
        ("zh-CN", "zh"),
        ("English_United States.1252", "en"),
        ("German_Germany.1252", "en"),
    ],
)
def test_without_them_the_name_that_windows_gives_the_locale_chooses(monkeypatch, name, expected):
    monkeypatch.setattr(locale, "setlocale", lambda category: name)
    assert current_language() == expected


def test_a_block_can_speak_another_language(monkeypatch):
    monkeypatch.setenv(VARIABLE, "en")
    with speaking("zh"):
        assert current_language() == "zh"
    assert current_language() == "en"
