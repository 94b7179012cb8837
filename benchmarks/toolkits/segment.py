"""Trains one of PaddleSeg's models in PaddleSeg's own loop: `segment.py MODEL BATCH STEPS`. Its wheel has no script."""

import sys

import paddle
from paddleseg import core, datasets, models, transforms

MODELS = {
    "PP-LiteSeg": lambda: models.PPLiteSeg(2, models.backbones.STDC1()),
    "DeepLabV3+": lambda: models.DeepLabV3P(2, models.backbones.ResNet50_vd(output_stride=8)),
    "UNet": lambda: models.UNet(2),
}


def main() -> None:
    name, batch, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    pictures = datasets.Dataset(
        mode="train", dataset_root=".", train_path="list.txt", transforms=[transforms.Normalize()], num_classes=2
    )
    model = MODELS[name]()
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
    # On Paddle 3, PaddleSeg 2.8 itself fails in its cross-entropy and its log.
    heads = 3 if name == "PP-LiteSeg" else 1
    losses = {"types": [models.losses.DiceLoss()] * heads, "coef": [1] * heads}
    core.train(model, pictures, None, optimizer, iters=steps, batch_size=batch, log_iters=steps + 1, losses=losses)
    paddle.save(model.state_dict(), "weights.pdparams")


if __name__ == "__main__":
    main()
