"""A user's script for PaddleX: `with_paddlex.py FOLDER [KEYWORD=VALUE ...]`."""

import ast
import sys
from pathlib import Path

import paddlex


def main() -> None:
    keywords = {key: ast.literal_eval(value) for key, value in (word.split("=") for word in sys.argv[2:])}
    model = paddlex.create_model(device="cpu", **keywords)
    for path in sorted(Path(sys.argv[1]).iterdir()):
        for result in model.predict(str(path)):
            print("result:", result.json)


if __name__ == "__main__":
    main()
