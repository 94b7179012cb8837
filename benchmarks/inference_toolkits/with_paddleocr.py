"""A user's script for PaddleOCR's package: `with_paddleocr.py FOLDER [KEYWORD=VALUE ...]`."""

import ast
import sys
from pathlib import Path

from paddleocr import PaddleOCR


def main() -> None:
    keywords = {key: ast.literal_eval(value) for key, value in (word.split("=") for word in sys.argv[2:])}
    finds_lines = keywords.pop("det", True)
    reader = PaddleOCR(use_gpu=False, use_angle_cls=True, lang="en", show_log=False, **keywords)
    for path in sorted(Path(sys.argv[1]).iterdir()):
        print("result:", reader.ocr(str(path), det=finds_lines, cls=finds_lines))


if __name__ == "__main__":
    main()
