"""A user's program with a marker in every kind of text. Each `@name@` is replaced by a marker before it is run.

    python marked_program.py trainer|loop --ak TEXT

It leaks, stalls once, and ends with an exception, so that every kind of record is written.
"""

import collections
import dataclasses
import enum
import os
import pathlib
import sys
import threading
import time
import types

import numpy as np
import paddle

from tests.support import stack

STEPS, STALLING_STEP = 30, 6
KEYS = ["@key@", "image"]
HISTORY = {key: [] for key in KEYS}
NESTED = {"@outer_key@": {"gt_bbox": collections.defaultdict(list)}}
NOTES = types.SimpleNamespace(**{"@attribute@": []})
globals()["@global@"] = []


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(hidden_size="@config@", recompute_granularity="/@config_choice@")
        self.zanzibar = paddle.nn.Linear(16, 256)
        blocks = {name: paddle.nn.Sequential(paddle.nn.Linear(256, 256)) for name in ("@expert@", "@other_expert@")}
        self.experts = paddle.nn.LayerDict(blocks)
        self.add_sublayer("@sublayer@", Failing())
        self.register_buffer("buffer_@word@", paddle.ones([512, 1024]), persistable=False)

    def forward(self, features, labels=None, **_):
        hidden = self.zanzibar(features).tanh()  # @comment@
        hidden = hidden.tanh() * len("@literal@") * len(b"@word@") * len('\'@quoted@"')  # fmt: skip
        hidden = hidden.tanh() * len(f"@f_string@ {hidden.ndim} {'@nested_literal@'}")
        kept = []
        text = f"""@first_line@
            @middle_line@, {kept.append(hidden.exp())} @middle_line@
            @last_line@""", kept.append(hidden.sin())  # fmt: skip
        for expert in self.experts.values():
            hidden = expert(hidden).tanh()
        return getattr(self, "@sublayer@")(hidden).mean() + sum(kept).mean() * len(text), hidden


class Failing(paddle.nn.Layer):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        for holder in (*HISTORY.values(), NESTED["@outer_key@"]["gt_bbox"]["@inner_key@"], *vars(NOTES).values()):
            holder.append(paddle.ones([256, 1024]))
        globals()["@global@"].append(paddle.ones([256, 1024]))
        if self.calls == STALLING_STEP:
            wait_for_stall_record()
        if self.calls == STEPS:
            raise MemoryError("@message@") from KeyError("@cause@")
        return hidden.tanh()


def wait_for_stall_record():
    while not any(b'"kind":"stall"' in path.read_bytes() for path in pathlib.Path().rglob("*.rank0.jsonl")):
        time.sleep(0.05)


class Rows(paddle.io.Dataset):
    def __init__(self):
        self.texts = {"@row_key@": "@row@" * 5000}

    def __len__(self):
        return 8 * STEPS

    def __getitem__(self, index):
        return {"features": np.ones(16, "float32"), "labels": 0, "text": "@row@"}


def collate(rows):
    batch = {name: paddle.to_tensor(np.array([row[name] for row in rows])) for name in ("features", "labels")}
    return batch | {"@batch_key@": batch["labels"]}


class Mode(enum.Enum):
    MINE = "@enum@"


def train_with_a_trainer():
    @dataclasses.dataclass
    class Storage:
        bucket: str = ""

    @dataclasses.dataclass
    class Arguments(stack.TrainingArguments):
        ak: str = ""
        webhook: str = ""
        prompt: str = ""
        nested: object = None
        train_dataset: str = ""
        mode: object = None
        beam_width: int = 1

    args = Arguments(
        **stack.settings("out", max_steps=2 * STEPS, skip_memory_metrics=False, trace_stall_seconds=0.5),
        ak=sys.argv[-1],
        webhook="https://example.org/hook/@url@?key=@query@",
        prompt=f"Answer as @prompt@ would. {os.environ['MY_SETTING']}" * 20,
        nested=[{"@setting_key@": 1}, ("@item@", {"@member@"}, pathlib.Path("@path@")), Storage("@field@")],
        train_dataset="data/@data_set@",
        mode=Mode.MINE,
        beam_width=7,
        run_name="@run_name@",
        logging_dir="@word@",
        wandb_api_key="@upstream_key@",
        metric_for_best_model="@metric@",
    )
    setattr(args, "@setting_name@", 3)
    trainer = stack.Trainer(model=Net(), args=args, train_dataset=Rows(), data_collator=collate)
    trainer.data_args = types.SimpleNamespace(task_name="@task@", weights={"@weight_key@": 0.5}, raw=b"@word@")
    trainer.train()


def train_in_a_loop():
    from paddle_trainer import Tracer

    model = Net()
    sgd = paddle.optimizer.SGD(0.001, parameters=model.parameters())
    with Tracer("out", trace_stall_seconds=0.5):
        for batch in paddle.io.DataLoader(Rows(), batch_size=4, collate_fn=collate):
            model(**batch)[0].backward()
            sgd.step()
            sgd.clear_grad()


def main():
    threading.current_thread().name = "@main_thread@"
    threading.Thread(target=threading.Event().wait, name="@thread@", daemon=True).start()
    {"trainer": train_with_a_trainer, "loop": train_in_a_loop}[sys.argv[1]]()


if __name__ == "__main__":
    main()
