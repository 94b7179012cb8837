"""Trains PaddleSeg's UNet on generated pictures of squares, in PaddleSeg's own loop. It knows nothing of tracing:

paddle-trainer run examples/segment_squares.py
"""

import argparse
from pathlib import Path

import numpy as np
import paddle
from paddleseg import core, datasets, models, transforms
from PIL import Image

SIZE = 32


def draw_pictures(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for index in range(count):
        top, left = random.integers(0, SIZE // 2, 2)
        label = np.zeros((SIZE, SIZE), np.uint8)
        label[top : top + SIZE // 3, left : left + SIZE // 3] = 1
        noise = random.integers(0, 100, (SIZE, SIZE, 3), np.uint8)
        Image.fromarray(noise + 150 * label[..., None]).save(folder / f"{index}.png")
        Image.fromarray(label).save(folder / f"{index}.label.png")
    (folder / "list.txt").write_text("".join(f"{index}.png {index}.label.png\n" for index in range(count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--iters", type=int, default=8)
    options = parser.parse_args()
    batch, steps = options.batch_size, options.iters

    paddle.seed(0)
    np.random.seed(0)
    draw_pictures(Path("squares"), 4 * batch)
    pictures = datasets.Dataset(
        mode="train",
        dataset_root="squares",
        train_path="squares/list.txt",
        transforms=[transforms.Normalize()],
        num_classes=2,
    )
    model = models.UNet(num_classes=2)
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
    # On Paddle 3, PaddleSeg 2.8 itself fails in its cross-entropy, its log and its evaluation.
    losses = {"types": [models.losses.DiceLoss()], "coef": [1]}
    core.train(model, pictures, None, optimizer, iters=steps, batch_size=batch, log_iters=steps + 1, losses=losses)
    paddle.save(model.state_dict(), "unet.pdparams")


if __name__ == "__main__":
    main()
