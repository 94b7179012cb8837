"""Runs a script as `python` would, and notes in `inputs.json` the shape of each array that it gives to each model.

The tracer watches a predictor's `run`, and asks Paddle for the shapes. This watches the arrays on their way in.
"""

import json
import runpy
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from paddle import inference

SHAPES: dict[str, list[tuple[int, ...]]] = defaultdict(list)


class Proxy:
    """Stands in for a predictor, or for the handle of its input."""

    def __init__(self, target: Any, model: str) -> None:
        self.target, self.model = target, model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def get_input_handle(self, name: str) -> "Proxy":
        return Proxy(self.target.get_input_handle(name), self.model)

    def copy_from_cpu(self, array: Any) -> None:
        SHAPES[self.model].append(array.shape)
        self.target.copy_from_cpu(array)


def main() -> None:
    create = inference.create_predictor
    inference.create_predictor = lambda config: Proxy(create(config), Path(config.params_file()).parent.name)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    Path("inputs.json").write_text(json.dumps(SHAPES))


if __name__ == "__main__":
    main()
