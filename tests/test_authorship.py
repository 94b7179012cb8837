"""The one rule for whose a file, a module or a function is."""

import collections
import functools
import json
import sys
import types

import numpy as np
import pytest

from paddle_trainer.authorship import Author, author_of, author_of_file, author_of_frame, author_of_module, may_be_users


@pytest.mark.parametrize(
    ("file", "author"),
    [
        ("/e/lib/python3.11/site-packages/paddle_trainer/cli.py", Author.OURS),
        ("/elsewhere/paddle_trainer/levers/base.py", Author.OURS),
        ("/usr/lib/python3/dist-packages/paddle/nn/layer/layers.py", Author.PADDLE),
        ("/src/Paddle/build/python/paddle/nn/layer/layers.py", Author.PADDLE),
        ("C:\\env\\Lib\\site-packages\\paddlenlp\\trainer\\trainer.py", Author.UPSTREAM),
        ("/src/PaddleNLP/paddlenlp/transformers/bert/modeling.py", Author.UPSTREAM),
        ("/e/lib/python3.11/site-packages/paddle/vision/models/resnet.py", Author.UPSTREAM),
        ("/usr/lib64/python3.12/queue.py", Author.PYTHON),
        ("/e/lib/python3.11/site-packages/decorator.py", Author.PYTHON),
        ("/e/lib/python3.11/site-packages/paddleseg/core/train.py", Author.LIBRARY),
        ("/home/me/paddlenlp/train.py", Author.USER),
        ("<ipython-input-3-ab>", Author.USER),
    ],
)
def test_a_file_is_judged_by_its_path(file, author):
    assert author_of_file(file) is author


@pytest.mark.parametrize(
    ("name", "file", "author"),
    [
        ("mine", "/job/python/paddle/mine.py", Author.USER),
        ("mine", "/e/lib/python3.11/site-packages/paddle/mine.py", Author.USER),
        ("mine", "/e/lib/python3.11/site-packages/mine.py", Author.LIBRARY),
        ("paddle_helpers", None, Author.USER),
        ("sched", "/job/sched.py", Author.USER),
        ("sched", "/usr/lib/python3.11/sched.py", Author.PYTHON),
        ("paddlenlp.mine", "/job/mine.py", Author.UPSTREAM),
    ],
)
def test_only_its_name_makes_a_module_paddles_and_a_name_alone_does_not_make_it_pythons(
    monkeypatch, name, file, author
):
    module = types.ModuleType(name)
    module.__file__ = file
    monkeypatch.setitem(sys.modules, name, module)
    assert author_of_module(name) is author


def test_a_function_is_judged_by_its_code_and_not_by_what_it_claims():
    @functools.wraps(author_of_module)
    def impostor(name):
        return name

    for function in (impostor, functools.partial(impostor), functools.cache(impostor), types.MethodType(impostor, 1)):
        assert author_of(function) is Author.USER and may_be_users(function)
    assert author_of(author_of_file) is Author.OURS and not may_be_users(author_of_file)


def test_fitting_takes_other_libraries_and_most_of_pythons_for_the_users():
    assert may_be_users(pytest.approx) and may_be_users(json.loads)
    assert not may_be_users(len) and not may_be_users(np.ones)


def test_a_generated_constructor_is_not_the_users():
    authors, before = [], sys.getprofile()
    point = collections.namedtuple("Point", "x")
    sys.setprofile(lambda frame, event, _: event == "call" and authors.append(author_of_frame(frame)))
    point(1)
    exec("pass", {"__name__": "__main__"})
    sys.setprofile(before)
    assert authors == [Author.PYTHON, Author.USER]
