"""The toolkits' programs, as their users start them."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.inference_toolkits.materials import DICTIONARY, WHEEL

HERE = Path(__file__).parent
FONT = WHEEL.parent / "cv2/qt/fonts/DejaVuSans.ttf"  # PaddleOCR's wheel has none


@dataclass(frozen=True)
class Job:
    script: Path
    options: str
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def arguments(self) -> list[object]:
        return [self.script, *self.options.split()]

    def following(self, advice: str) -> "Job":
        """With each flag, keyword and variable that the advice spells out. A later one overrides an earlier one."""
        variables = dict(re.findall(r"\b([A-Z_]+)=(\w+)", advice))
        options = re.findall(r'--[a-z_]+[ =]\w+|\b[a-z_]+=[\w"]+', advice)
        return Job(self.script, " ".join([self.options, *options]), self.variables | variables)


def tool(name: str, pictures: str, options: str = "") -> Job:
    models = f"--det_model_dir v4_det --cls_model_dir mv3_cls --rec_model_dir v4_rec --rec_char_dict_path {DICTIONARY}"
    common = f"--use_gpu false --cpu_threads 1 --use_angle_cls true --vis_font_path {FONT}"
    return Job(WHEEL / "tools/infer" / name, f"--image_dir {pictures} {models} {common} {options}")


def package(pictures: str, keywords: str = "") -> Job:
    models = "det_model_dir='v4_det' cls_model_dir='mv3_cls' rec_model_dir='v4_rec'"
    return Job(HERE / "with_paddleocr.py", f"{pictures} {models} cpu_threads=1 {keywords}")


def paddlex_detector(pictures: str, keywords: str = "") -> Job:
    # With oneDNN, PaddleX's detector fails on Paddle 3.3.1, traced or not.
    variables = {"PADDLE_PDX_ENABLE_MKLDNN_BYDEFAULT": "False"}
    model = "model_name='PP-OCRv4_mobile_det' model_dir='v4_det'"
    return Job(HERE / "with_paddlex.py", f"{pictures} {model} {keywords}", variables)


def paddlex_reader(pictures: str) -> Job:
    model = "model_name='en_PP-OCRv4_mobile_rec' model_dir='v4_rec'"
    return Job(HERE / "with_paddlex.py", f"{pictures} {model}", {"PADDLE_PDX_CPU_NUM_THREADS": "1"})


ORDINARY = {
    "predict_system.py": tool("predict_system.py", "pages", "--drop_score 0"),
    "PaddleOCR(...)": package("pages", "drop_score=0"),
    "PaddleX": paddlex_detector("pages"),
}
MANY_WIDTHS = {
    "predict_rec.py": tool("predict_rec.py", "lines", "--enable_mkldnn true --rec_batch_num 1"),
    "PaddleOCR(...)": package("lines", "det=False enable_mkldnn=True"),
    "PaddleX": paddlex_reader("lines"),
}
# No score reaches 2. Random weights would otherwise find a thousand words to read in the huge photo.
HUGE_PHOTO = {
    "predict_system.py": tool("predict_system.py", "photos", "--det_limit_side_len 4000 --det_db_box_thresh 2"),
    "PaddleOCR(...)": package("photos", "det_limit_side_len=4000 det_db_box_thresh=2"),
    "PaddleX": paddlex_detector("photos", "limit_side_len=4000 box_thresh=2"),
}
