"""Trains one of PaddleSeg's models for an epoch of `list.txt`, in PaddleSeg's own loop. Its wheel has no script."""

import argparse

import paddle
from paddleseg import core, datasets, models, transforms

MODELS = {
    "PP-LiteSeg": lambda classes: models.PPLiteSeg(classes, models.backbones.STDC1()),
    "DeepLabV3+": lambda classes: models.DeepLabV3P(classes, models.backbones.ResNet50_vd(output_stride=8)),
    "UNet": models.UNet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--classes", type=int)
    options = parser.parse_args()
    name, batch = options.model, options.batch_size
    pictures = datasets.Dataset(
        mode="train",
        dataset_root=".",
        train_path="list.txt",
        transforms=[transforms.Normalize()],
        num_classes=options.classes,
    )
    steps = len(pictures) // batch
    model = MODELS[name](options.classes)
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())
    # On Paddle 3, PaddleSeg 2.8 itself fails in its cross-entropy and its log.
    heads = 3 if name == "PP-LiteSeg" else 1
    losses = {"types": [models.losses.DiceLoss()] * heads, "coef": [1] * heads}
    core.train(model, pictures, None, optimizer, iters=steps, batch_size=batch, log_iters=steps + 1, losses=losses)
    paddle.save(model.state_dict(), "weights.pdparams")


if __name__ == "__main__":
    main()
