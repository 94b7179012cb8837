"""A plain Paddle loop with a common leak: it keeps each validation loss as a tensor, and so keeps its graph.

paddle-trainer run examples/growing_loop.py
"""

import paddle


def main() -> None:
    model = paddle.nn.Sequential(paddle.nn.Linear(512, 512), paddle.nn.ReLU(), paddle.nn.Linear(512, 1))
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    validation_losses = []
    for _ in range(40):
        model(paddle.rand([256, 512])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        validation_losses.append(model(paddle.rand([256, 512])).square().mean())


if __name__ == "__main__":
    main()
