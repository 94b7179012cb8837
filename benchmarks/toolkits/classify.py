"""Trains one of Paddle's own vision models on noise, in a bare loop."""

import argparse

import paddle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("side", type=int)
    parser.add_argument("samples", type=int)
    parser.add_argument("--batch_size", type=int)
    options = parser.parse_args()
    model = getattr(paddle.vision.models, options.model)(num_classes=10)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    for _ in range(options.samples // options.batch_size):
        images = paddle.rand([options.batch_size, 3, options.side, options.side])
        labels = paddle.zeros([options.batch_size], "int64")
        paddle.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.clear_grad()


if __name__ == "__main__":
    main()
