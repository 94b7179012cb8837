"""The arguments in a trace's header: all that matter to `compare`, and no secret."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from paddle_trainer.analysis.comparison import compare, read_run
from paddle_trainer.trace.fingerprints import key_of
from paddle_trainer.trace.reader import find_run
from paddle_trainer.trace.settings import changed_fields, for_trace, public_settings
from tests.support import models, stack

SECRET = "hunter2x"


@dataclass
class DataArguments:
    zero_padding: bool = False
    source: str = ""


def train(output_dir, data=None, **changes):
    @dataclass
    class Arguments(stack.TrainingArguments):
        hub_token: str = ""
        cache: str = ""
        weights: dict = field(default_factory=dict)

    settings = stack.settings(output_dir, skip_memory_metrics=False, max_steps=1, cache=f"{output_dir}/cache")
    trainer = stack.Trainer(
        model=models.Mlp(),
        args=Arguments(**settings | changes),
        train_dataset=models.mlp_rows(),
        data_collator=models.collate,
    )
    trainer.data_args = DataArguments(**data or {})  # where SFTTrainer keeps them
    trainer.train()


def kept(settings):
    return public_settings(for_trace(settings), str.isidentifier)


def differences(a, b):
    settings = compare(read_run(find_run(a)), read_run(find_run(b))).settings
    return {name: (setting.a, setting.b) for name, setting in settings.items()}


def test_compare_sees_every_changed_argument_but_not_folders(isolated, tmp_path):
    first, twin, other = (tmp_path / name for name in ("first", "twin", "other"))
    isolated(train, first, hub_token=SECRET)
    isolated(train, twin, hub_token=SECRET, run_name="twin", logging_dir=str(tmp_path / "logs"))
    data = {"zero_padding": True, "source": f"https://me:{SECRET}@example.org/rows"}
    isolated(train, other, data, weight_decay=0.5, weights={"a": 2}, hub_token=f"{SECRET}2")

    assert differences(first, twin) == {}
    changed = differences(first, other)
    assert all(map(key_of, changed.pop("hub_token"))) and key_of(changed.pop("source")[1])
    assert changed == {"zero_padding": (None, True), "weight_decay": (None, 0.5), "weights": (None, {"a": 2})}
    assert not any(SECRET in trace.path.read_text() for run in (twin, other) for trace in find_run(run))


@pytest.mark.parametrize(
    "settings",
    [
        {"wandb_api_key": SECRET},
        {"accessToken": SECRET},
        {"db_password": 271828},
        {"ak": SECRET},
        {"weights": {SECRET: 2}},
        {"train_dataset": SECRET},
        {"device": f"https://{SECRET}@host"},
        {"label_names": ["labels", SECRET]},
        {"memory_budget": SECRET},
        {f"{SECRET} of the week": 1},
        {"tokens": [SECRET]},
        {"model_init_kwargs": {"use_auth_token": SECRET}},
        {"headers": [("Authorization", f"Basic {SECRET}")]},
        {"header": f"Bearer {SECRET}"},
        {"data": f"s3://bucket/rows?X-Amz-Signature={SECRET}&a=b"},
        {"data": f"postgres://me:a/b@{SECRET}@host/db"},
        {"data": f"https://{SECRET}@host/repository"},
        {"data": Path(f"ftp://me:{SECRET}@host/rows")},
        {"data": f"Server=host;Password=a b {SECRET}"},
        {"config": json.dumps({"api_key": SECRET})},
        {"command": f"upload --token {SECRET}"},
        {"command": ["upload", "--token", SECRET]},
        {"login": f"hf_{SECRET * 4}"},
        {"nested": DataArguments(source=f"https://me:{SECRET}@host")},
        {"system_prompt": f"Your name is {SECRET}. " * 20},
    ],
    ids=str,
)
def test_secrets_and_long_texts_are_not_kept(settings):
    (value,) = kept(settings).values()
    assert key_of(value) and SECRET not in json.dumps(kept(settings))


def test_numbers_flags_and_the_text_of_known_settings_are_kept():
    settings = {"pad_token_id": 0, "max_new_tokens": 9, "betas": [0.9, 0.99], "use_auth_token": False, "prefix": ""}
    settings |= {"optim": "adamw", "fp16_opt_level": "O2", "memory_budget": "1.5 GiB", "label_names": ["gt_class"]}
    settings |= {"optimizer": "AdamW + SGD", "device": "gpu:0", "refined_recompute": {"flash_attn": -1}}
    assert kept(settings) == settings


def test_long_values_still_differ():
    assert kept({"layers": list(range(100))}) != kept({"layers": list(range(101))})


def test_values_that_json_cannot_hold_do_no_harm():
    arguments, loop = DataArguments(), []
    loop.append(loop)
    vars(arguments).update(array=np.ones(3), size=np.int64(3), kinds={"b", "a"}, loop=loop, kind=DataArguments)
    assert for_trace(changed_fields(arguments)) == {"size": 3, "kinds": ["a", "b"], "loop": [[[[None]]]]}


@pytest.mark.parametrize("folder", ["out", "./out/", str(Path("out").absolute())])
def test_paths_in_the_output_folder_are_relative_to_it(folder):
    settings = {"resume": f"{folder.rstrip('/')}/checkpoint-2", "data": "outside"}
    assert for_trace(settings, folder) == {"resume": "<output_dir>/checkpoint-2", "data": "outside"}


def test_what_a_layout_is_read_from_stays_whole():
    settings = {"sharding": ["stage2"], "sharding_parallel_config": "enable_stage1_overlap " * 20}
    assert public_settings(for_trace(settings, "stage2"), str.isidentifier) == settings
