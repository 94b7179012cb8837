import faulthandler
import sys
import threading

import pytest

from paddle_trainer.trace.frames import (
    frames_of,
    frames_of_traceback,
    is_plumbing,
    scripts_line,
    users_line,
)
from paddle_trainer.trace.records import Frame
from paddle_trainer.trace.side_file import parse_dump


def test_a_dump_reads_as_the_live_stack_does(tmp_path):
    namespace = {"faulthandler": faulthandler, "sys": sys, "frames_of": frames_of}
    source = "def 读取(file):\n    return faulthandler.dump_traceback(file), frames_of(sys._getframe())"
    exec(compile(source, '/数据/a "é".py', "exec"), namespace)
    with (tmp_path / "dump").open("w") as file:
        namespace["读取"](file)
        _, live = namespace["读取"](file)

    stacks = parse_dump((tmp_path / "dump").read_text(), threading.get_ident())

    assert stacks.crash is None
    assert stacks.threads[0].frames == live
    assert live[0] == Frame(file='/数据/a "é".py', line=2, function="读取")


def test_a_traceback_starts_where_it_was_raised():
    def fail():
        raise ValueError

    with pytest.raises(ValueError) as raised:  # noqa: PT011
        fail()
    assert frames_of_traceback(raised.tb)[0].function == "fail"


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("/opt/env/lib/python3.10/site-packages/paddle/nn/layer/layers.py", True),
        ("/usr/lib/python3.12/queue.py", True),
        ("C:\\Python311\\Lib\\threading.py", True),
        ("/elsewhere/paddle_trainer/session/session.py", True),
        ("<frozen runpy>", True),
        ("/opt/env/lib/python3.10/site-packages/paddlenlp/trainer/trainer.py", False),
        ("/home/me/paddle/train.py", False),
        ("/home/me/paddle_trainer/examples/train.py", False),
    ],
)
def test_plumbing_is_known_by_its_path_alone(file, expected):
    assert is_plumbing(file) == expected


def test_the_users_line_may_be_a_librarys_and_the_scripts_may_not():
    files = ("/usr/lib/python3.12/socket.py", "/e/lib/python3.12/site-packages/PIL/Image.py", "/job/data.py")
    frames = [Frame(file=file, line=1, function="f") for file in files]
    assert (users_line(frames), scripts_line(frames), scripts_line(frames[:2])) == (frames[1], frames[2], frames[1])


@pytest.mark.parametrize("text", ["", "\0\0\0", '  File "x", line 1 in f', "Thread 0x"])
def test_other_text_is_no_dump(text):
    assert parse_dump(text) is None
