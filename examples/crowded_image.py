"""Runs out of memory in 1 GiB at step 21, whose picture has far more boxes than the others.

paddle-trainer run examples/crowded_image.py
"""

from typing import Any

import paddle

ANCHORS, CROWDED_STEP = 20000, 21


class Detector(paddle.nn.Layer):  # type: ignore[misc]
    """Like a real detector's loss, it compares every anchor with every labelled box."""

    def __init__(self) -> None:
        super().__init__()
        self.anchors = self.create_parameter([ANCHORS, 4])

    def forward(self, gt_bbox: Any) -> Any:
        return (gt_bbox.unsqueeze(2) - self.anchors).square().mean()


def main() -> None:
    model = Detector()
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(1, 31):
        boxes = 900 if step == CROWDED_STEP else 11
        model(paddle.rand([4, boxes, 4])).backward()
        optimizer.step()
        optimizer.clear_grad()


if __name__ == "__main__":
    main()
