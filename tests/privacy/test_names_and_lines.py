"""Which names show, and what is left of a source line."""

import functools
import gc
import random
import string
import sys

import pytest

from paddle_trainer.capture.source import code_of_lines
from paddle_trainer.trace.code_names import CodeNames
from paddle_trainer.trace.privacy import redacted, redacted_on_reading
from paddle_trainer.trace.records import VERSION, Holder, Holders, Line, Lines, Step
from paddle_trainer.trace.vocabulary import is_field_name, looks_like_code

FIELDS = "image loss gt_bbox input_ids attention_mask im_shape scale_factor trainLosses probabilities x1 res2a_branch2a"


@pytest.mark.parametrize("name", FIELDS.split())
def test_a_fields_name_shows(name):
    assert is_field_name(name)


@pytest.mark.parametrize("text", ["alice", "hunter2", "image_alice", "id_13800138000", "a1b2c3d4", "图像", "loss\n"])
def test_data_is_no_fields_name(text):
    assert not is_field_name(text)


@pytest.mark.parametrize(
    "letters", [string.ascii_letters + string.digits, string.hexdigits[:16], string.ascii_uppercase]
)
def test_no_random_token_passes_for_a_name(letters):
    generator = random.Random(0)
    tokens = ["sk_" + "".join(generator.choices(letters, k=32)) for _ in range(300)]
    assert [token for token in tokens if is_field_name(token[3:19]) or looks_like_code(token)] == []


def holders(*paths):
    each = {"type": "list", "count": 3, "item": "Tensor", "tensor_bytes": 30, "added": 1}
    return Holders(step=1, compared=1, grown=[Holder(path=path, **each) for path in paths])


class Zoo:
    @property
    def quagga(self):
        return self.okapi_herd

    @functools.wraps(len)
    def feed(self):
        return self.tapir_pen, "numbat_den"


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("Zoo.okapi_herd[*].tapir_pen", None),
        ("qwen2.5-sft.py:holders:paths", None),
        ("zoo/__init__.py:holders's cache", None),
        ('<ipython-input-3-ab>:holders["gt_bbox"]', None),
        ("Zoo.numbat_den", "Zoo.*"),
        ('Zoo.okapi_herd["okapi_herd"]["image"]', 'Zoo.okapi_herd[*]["image"]'),
    ],
)
def test_a_holders_path_keeps_the_names_that_code_spells_out(path, shown):
    record = redacted(holders(path))
    assert [holder.path for holder in record.grown] == [shown or path]
    assert redacted_on_reading([record], VERSION) == [record]


def test_holders_under_keys_that_are_data_are_counted_together():
    (holder,) = redacted(holders('Zoo.okapi_herd["alice"]', 'Zoo.okapi_herd["bob"]')).grown
    assert (holder.path, holder.count, holder.tensor_bytes, holder.added) == ("Zoo.okapi_herd[*]", 6, 60, 2)


def test_code_that_comes_later_is_found_and_none_of_it_runs():
    names, ran = CodeNames(), []
    assert "aardwolf_lair" not in names
    traps = dict.fromkeys(("__getattribute__", "__hash__", "__eq__"), lambda *_: ran.append(1))
    scope = {"Meta": type("Meta", (type,), traps)}
    exec("class Late(metaclass=Meta):\n  def run(self): self.aardwolf_lair\nLate.one = Late()", scope)
    names.expect_new_code()
    assert "aardwolf_lair" in names and not ran
    scope.clear()
    gc.collect()


def test_a_step_passes_without_a_further_call_of_python_code():
    step, calls = Step(step=1, at=1), []
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    passed = redacted(step)
    sys.setprofile(before)
    assert passed is step and calls == ["redacted"]


def shown(tmp_path, source):
    """Each line, the last first, as it comes out of a trace."""
    path = tmp_path / "job.py"
    path.write_text(source, encoding="utf-8")
    numbers = range(len(source.splitlines()), 0, -1)
    lines = [
        Line(file="", line=n, function="", text=code_of_lines(str(path), {n})[n], layer="", bytes=1) for n in numbers
    ]
    (record,) = redacted_on_reading([redacted(Lines(step=1, at_peak=False, lines=lines))], VERSION)
    return [line.text for line in reversed(record.lines)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('y = f("密钥#", rb\'\\\'\', {"a": 1})  # it\'s "', ['y = f("...", "...", {"...": 1})']),
        ("y = f(f\"a{x!r:>{w}}b{d['k']}\") + 1\n", ['y = f("...") + 1']),
        ('y = f(x, """a\n# b {\n\nc""", g(x))\nz = 1\n', ['y = f(x, "..."', '"..."', '"..."', '"...", g(x))', "z = 1"]),
        ('y = f("a\\\nb", x) + \\\n  g(x)\n', ['y = f("..."', '"...", x) + \\', "g(x)"]),
        ('y = f("""密钥密钥密钥\nsecret""", 层)\n', ['y = f("..."', '"...", 层)']),
        ('y = 1\nz = """never\nclosed\n', ["y = 1", "", ""]),
        ("y = 1\nz = 'never closed\nw = 2\n", ["y = 1", "", ""]),
        (f'y = {"x" * 152} +"a"\n', [f"y = {'x' * 152} +"]),
    ],
)
def test_a_line_loses_its_literals_and_comments(tmp_path, source, expected):
    assert shown(tmp_path, source) == expected


@pytest.mark.skipif(sys.version_info < (3, 12), reason="earlier f-strings cannot hold their own quotes")
def test_a_literal_inside_an_f_string_is_lost_too(tmp_path):
    assert shown(tmp_path, 'y = f(f"{d["key"]} {f"{d["key"]}"}", x)\n') == ['y = f("...", x)']


def test_a_line_of_a_file_that_has_gone_or_shrunk_is_empty(tmp_path):
    (tmp_path / "short.py").write_text("x = 1\n")
    assert [code_of_lines(str(tmp_path / name), {2}) for name in ("short.py", "gone.py")] == [{2: ""}] * 2
