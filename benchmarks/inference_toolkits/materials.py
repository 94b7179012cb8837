"""PaddleOCR's own architectures with random weights, and pictures for them to read."""

import importlib.util
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inference_toolkits.runs import python

WHEEL = Path(importlib.util.find_spec("paddleocr").origin).parent
DICTIONARY = WHEEL / "ppocr/utils/en_dict.txt"
MODELS = {
    "v4_det": ["det/PP-OCRv4/PP-OCRv4_mobile_det.yml", "Global.pdx_model_name=PP-OCRv4_mobile_det"],
    "v4_rec": [
        "rec/PP-OCRv4/en_PP-OCRv4_mobile_rec.yml",
        f"Global.character_dict_path={DICTIONARY}",
        "Global.pdx_model_name=en_PP-OCRv4_mobile_rec",
    ],
    "mv3_cls": ["cls/cls_mv3.yml"],
}

PAGES = [(192, 256), (192, 256), (96, 640), (192, 256), (416, 576), (192, 256), (64, 800), (192, 256), (192, 256)]
PICTURES = {
    "pages": PAGES,
    "photos": [*[(192, 288)] * 8, (3000, 4000), (192, 288)],
    "lines": [(48, int(width)) for width in np.random.default_rng(0).integers(330, 800, 100)],
    "widest_line": [(48, 800)],
}


def export_models(checkout: Path, exporter: Path) -> None:
    for name, (config, *options) in MODELS.items():
        if not Path(name, "inference.pdmodel").exists():
            options += ["Global.pretrained_model=null", "Global.use_gpu=false", f"Global.save_inference_dir={name}"]
            arguments = [checkout / "tools/export_model.py", "-c", checkout / "configs" / config, "-o", *options]
            python(arguments, interpreter=exporter).check()


def draw_pictures() -> None:
    generator = np.random.default_rng(0)
    for folder, sizes in PICTURES.items():
        Path(folder).mkdir(exist_ok=True)
        for index, (height, width) in enumerate(sizes):
            blocks = generator.integers(0, 256, (height // 8, width // 8, 3), np.uint8)
            Image.fromarray(blocks).resize((width, height), Image.NEAREST).save(f"{folder}/{index:03}.jpg")
