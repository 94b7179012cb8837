"""How each toolkit trains on generated pictures. A recipe fills a folder, and returns the script and its arguments."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from PIL import Image


class Picture(NamedTuple):
    name: str
    left: int
    top: int
    right: int
    bottom: int


def draw(folder: Path, count: int, side: int) -> Iterator[Picture]:
    """Save pictures of one bright box on noise."""
    generator = np.random.default_rng(0)
    for index in range(count):
        left, top = map(int, generator.integers(side // 8, side // 2, 2))
        picture = Picture(f"{index}.png", left, top, left + side // 3, top + side // 5)
        pixels = generator.integers(0, 100, (side, side, 3), np.uint8)
        pixels[picture.top : picture.bottom, picture.left : picture.right] += 150
        Image.fromarray(pixels).save(folder / picture.name)
        yield picture


@dataclass
class Segmentation:
    model: str
    side: int
    classes: int = 2
    weights = "weights.pdparams"

    def prepare(self, folder: Path, batch: int, steps: int) -> list[object]:
        lines = []
        for picture in draw(folder, batch * steps, self.side):
            label = np.zeros((self.side, self.side), np.uint8)
            label[picture.top : picture.bottom, picture.left : picture.right] = 1
            Image.fromarray(label).save(folder / f"label{picture.name}")
            lines.append(f"{picture.name} label{picture.name}\n")
        (folder / "list.txt").write_text("".join(lines))
        return [Path(__file__).with_name("segment.py"), self.model, "--batch_size", batch, "--classes", self.classes]


@dataclass
class Classification:
    """One of Paddle's own vision models, in a bare loop."""

    model: str
    side: int

    def prepare(self, folder: Path, batch: int, steps: int) -> list[object]:
        return [Path(__file__).with_name("classify.py"), self.model, self.side, batch * steps, "--batch_size", batch]


@dataclass
class TextRecognition:
    """PaddleOCR's English PP-OCRv4, with its sampler of three heights. It evaluates at every fourth step."""

    checkout: Path

    def prepare(self, folder: Path, batch: int, steps: int) -> list[object]:
        lines = [f"{picture.name}\tword\n" for picture in draw(folder, batch * steps, 48)]
        (folder / "labels.txt").write_text("".join(lines))
        config = yaml.safe_load((self.checkout / "configs/rec/PP-OCRv4/en_PP-OCRv4_mobile_rec.yml").read_text())
        config["Global"].update(use_gpu=False, distributed=False, epoch_num=1, eval_batch_step=[0, 4])
        config["Global"]["character_dict_path"] = str(self.checkout / "ppocr/utils/en_dict.txt")
        for part in (config["Train"], config["Eval"]):
            part["dataset"].update(data_dir=".", label_file_list=["labels.txt"])
            part["loader"]["num_workers"] = 0
        config["Train"]["loader"]["batch_size_per_card"] = batch
        config["Train"]["sampler"].update(first_bs=batch, scales=[[96, 32], [96, 48], [96, 64]])
        (folder / "job.yml").write_text(yaml.safe_dump(config))
        return [self.checkout / "tools/train.py", "-c", "job.yml"]


@dataclass
class TextDetection:
    """PaddleOCR's DB, on MobileNetV3."""

    checkout: Path
    side: int
    eval_size: tuple[int, int] | None = None  # without one, it does not evaluate
    weights = "output/latest.pdparams"

    def prepare(self, folder: Path, batch: int, steps: int) -> list[object]:
        lines = []
        for name, left, top, right, bottom in draw(folder, batch * steps, self.side):
            word = {"transcription": "word", "points": [[left, top], [right, top], [right, bottom], [left, bottom]]}
            lines.append(f"{name}\t{json.dumps([word])}\n")
        (folder / "labels.txt").write_text("".join(lines))

        config = yaml.safe_load((self.checkout / "configs/det/det_mv3_db.yml").read_text())
        config["Global"].update(use_gpu=False, pretrained_model=None, epoch_num=1, save_model_dir="output")
        for part in (config["Train"], config["Eval"]):
            part["dataset"].update(data_dir=".", label_file_list=["labels.txt"])
            part["loader"]["num_workers"] = 0
        config["Train"]["loader"]["batch_size_per_card"] = batch
        transforms = config["Train"]["dataset"]["transforms"]
        transforms[:] = [each for each in transforms if "IaaAugment" not in each]  # no seed reaches its generator
        for transform in transforms:
            if "EastRandomCropData" in transform:
                transform["EastRandomCropData"]["size"] = [self.side, self.side]
        if self.eval_size:
            config["Global"]["eval_batch_step"] = [0, steps]
            config["Eval"]["dataset"]["transforms"][2]["DetResizeForTest"]["image_shape"] = list(self.eval_size)
        (folder / "job.yml").write_text(yaml.safe_dump(config))
        return [self.checkout / "tools/train.py", "-c", "job.yml"]


@dataclass
class ObjectDetection:
    """PaddleDetection's PP-YOLOE+, size S."""

    checkout: Path
    side: int
    smaller_sides: tuple[int, ...] = ()  # that the random resize also picks
    eval_size: tuple[int, int] | None = None  # without one, it does not evaluate
    weights = "output/model_final.pdparams"

    def prepare(self, folder: Path, batch: int, steps: int) -> list[object]:
        images, boxes = [], []
        for number, (name, left, top, right, bottom) in enumerate(draw(folder, batch * steps, self.side), start=1):
            box = [left, top, right - left, bottom - top]
            images.append({"id": number, "file_name": name, "width": self.side, "height": self.side})
            boxes.append(
                {"id": number, "image_id": number, "category_id": 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            )
        labels = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "box"}]}
        (folder / "labels.json").write_text(json.dumps(labels))

        sides = [*self.smaller_sides, self.side]
        resize = {"target_size": sides, "random_size": True, "random_interp": True, "keep_ratio": False}
        transforms = [
            {"BatchRandomResize": resize},
            {"NormalizeImage": {"mean": [0.0] * 3, "std": [1.0] * 3, "norm_type": "none"}},
            {"Permute": {}},
            {"PadGT": {}},
        ]
        config = {
            "_BASE_": [str(self.checkout / "configs/ppyoloe/ppyoloe_plus_crn_s_80e_coco.yml")],
            "pretrain_weights": "",
            "use_gpu": False,
            "norm_type": "bn",
            "epoch": 1,
            "worker_num": 0,
            "num_classes": 1,
            "TrainDataset": {"dataset_dir": str(folder), "image_dir": ".", "anno_path": "labels.json"},
            "TrainReader": {"batch_size": batch, "batch_transforms": transforms},
        }
        command: list[object] = [self.checkout / "tools/train.py", "-c", "job.yml", "--enable_ce", "True"]
        if self.eval_size:
            fixed = {"Resize": {"target_size": list(self.eval_size), "keep_ratio": False}}
            config["EvalReader"] = {"batch_size": 1, "sample_transforms": [{"Decode": {}}, fixed, *transforms[1:3]]}
            config |= {"eval_size": list(self.eval_size), "EvalDataset": config["TrainDataset"]}
            command.append("--eval")
        (folder / "job.yml").write_text(yaml.safe_dump(config))
        return command


@dataclass
class ImageClassification:
    """PaddleClas's PP-LCNet. It evaluates after its epoch."""

    checkout: Path
    side: int

    def prepare(self, folder: Path, batch: int, steps: int) -> list[object]:
        lines = [f"{picture.name} 0\n" for picture in draw(folder, batch * steps, self.side)]
        (folder / "labels.txt").write_text("".join(lines))
        config = yaml.safe_load((self.checkout / "ppcls/configs/ImageNet/PPLCNet/PPLCNet_x1_0.yaml").read_text())
        config["Global"].update(device="cpu", epochs=1)
        for part in config["DataLoader"].values():
            part["dataset"].update(image_root=".", cls_label_path="labels.txt")
            part["loader"]["num_workers"] = 0
            for transform in part["dataset"]["transform_ops"]:
                for name in {"RandCropImage", "CropImage"}.intersection(transform):
                    transform[name]["size"] = self.side
        config["DataLoader"]["Train"]["sampler"]["batch_size"] = batch
        (folder / "job.yml").write_text(yaml.safe_dump(config))
        return [self.checkout / "tools/train.py", "-c", "job.yml"]


@dataclass
class LaunchedByPaddleX:
    """PaddleOCR's detector in a child of PaddleX, which must have its PaddleOCR plug-in."""

    detection: TextDetection

    def prepare(self, folder: Path, batch: int, steps: int) -> list[object]:
        self.detection.prepare(folder, batch, steps)
        for name in ("train.txt", "val.txt"):
            (folder / name).write_text((folder / "labels.txt").read_text())
        unset = ("learning_rate", "pretrain_weight_path", "resume_path", "log_interval", "eval_interval")
        train = dict.fromkeys((*unset, "save_interval", "epochs_iters"))
        train |= {"batch_size": batch, "basic_config_path": str(folder / "job.yml"), "uniform_output_enabled": False}
        place = {"dataset_dir": str(folder), "output": str(folder / "output"), "device": "cpu"}
        config = {"Global": {"model": "PP-OCRv4_mobile_det", "mode": "train", **place}, "Train": train, "Evaluate": {}}
        (folder / "paddlex.yml").write_text(yaml.safe_dump(config))
        return [Path(__file__).with_name("paddlex_main.py"), "-c", "paddlex.yml"]


Recipe = Segmentation | TextDetection | ObjectDetection
AnyRecipe = Recipe | Classification | ImageClassification | LaunchedByPaddleX | TextRecognition
