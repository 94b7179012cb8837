import runpy
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
STACKS = runpy.run_path(str(ROOT / "paddle_trainer" / "stacks.py"))

setup(
    name="paddle-trainer",
    version=runpy.run_path(str(ROOT / "paddle_trainer" / "__init__.py"))["__version__"],
    description="A drop-in PaddleNLP Trainer that shows where every byte and second goes",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["paddle_trainer", "paddle_trainer.*"]),
    package_data={
        "paddle_trainer": ["py.typed"],
        "paddle_trainer.language": ["*/LC_MESSAGES/*.mo"],
        "paddle_trainer.report": ["templates/*"],
    },
    entry_points={"console_scripts": ["paddle-trainer = paddle_trainer.cli:main"]},
    # Paddle is not here: its CPU and GPU builds install the same files, and a user's own stack must stay as it is.
    install_requires=[
        "huggingface_hub>=0.20",
        "jinja2>=3",
        "msgspec>=0.18",
        "numpy",
        "packaging>=22",
        "plotly>=5.18",  # the script of 5.0 needs eval, which the page forbids
        "psutil>=5.9",
        "pyyaml>=5.1",
        "rich>=13",
        "wrapt",
    ],
    extras_require={
        "cpu": STACKS["MAIN"].requirements(),
        "gpu": [*STACKS["OLDER"].requirements("paddlepaddle-gpu"), "nvidia-ml-py"],
        "formers": STACKS["FORMERS"].requirements(),
        "nvml": ["nvidia-ml-py"],
    },
)
