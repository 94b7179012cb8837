"""A training loop that hangs for ever on one sample, as on a dead network disk. It knows nothing of tracing:

paddle-trainer run examples/stuck_loader.py
paddle-trainer watch trace                     # in another terminal
"""

import threading
from typing import Any

import numpy as np
import paddle


def read_image(index: int) -> Any:
    if index == 80:
        threading.Event().wait()
    return np.ones(512, np.float32)


class Photos(paddle.io.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return 400

    def __getitem__(self, index: int) -> Any:
        return read_image(index)


def main() -> None:
    model = paddle.nn.Linear(512, 1)
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for images in paddle.io.DataLoader(Photos(), batch_size=8):
        model(images).mean().backward()
        optimizer.step()
        optimizer.clear_grad()


if __name__ == "__main__":
    main()
