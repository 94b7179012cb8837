"""Runs a toolkit's script as `python` would, but on the test device, whichever device the script asks for."""

import runpy
import sys

import paddle


def main() -> None:
    place = paddle.set_device("testdev")
    paddle.set_device = lambda _: place
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
