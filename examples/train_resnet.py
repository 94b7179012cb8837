"""Trains ResNet-50 on random pictures, in plain Paddle. It knows nothing of budgets:

paddle-trainer run --memory-budget 90% examples/train_resnet.py
"""

import paddle
from paddle.vision.models import resnet50

BATCH, STEPS = 16, 2


def main() -> None:
    paddle.seed(0)
    model = resnet50(num_classes=10)
    optimizer = paddle.optimizer.Momentum(0.001, parameters=model.parameters())
    for step in range(1, STEPS + 1):
        pictures, labels = paddle.randn([BATCH, 3, 224, 224]), paddle.randint(0, 10, [BATCH])
        loss = paddle.nn.functional.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print(f"step {step}: loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
