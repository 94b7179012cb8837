"""Data-parallel training in which one rank is slow, and the summary that names it.

    GLOO_SOCKET_IFNAME=lo python -m paddle.distributed.launch --host 127.0.0.1 --ips 127.0.0.1 \\
        --start_port 29600 --nproc_per_node 2 --log_dir output/ranks/log examples/several_ranks.py
    paddle-trainer summary output/ranks

Without the addresses, the launcher picks the machine's outside one. With cards, use `--devices 0,1`.
"""

import time
from typing import Any

from paddle_trainer import Trainer, TrainingArguments

# isort: split

import paddle

from common.toy import RandomTexts, pad, small_bert


class SlowOnRankOne(RandomTexts):
    """As if one host read from a slow disk."""

    def __getitem__(self, index: int) -> Any:
        if paddle.distributed.get_rank() == 1:
            time.sleep(0.3)
        return super().__getitem__(index)


def main() -> None:
    args = TrainingArguments(
        output_dir="output/ranks",
        device=paddle.get_device().partition(":")[0],
        skip_memory_metrics=False,
        per_device_train_batch_size=4,
        max_steps=12,
        logging_steps=4,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(small_bert(), args=args, train_dataset=SlowOnRankOne(), data_collator=pad).train()


if __name__ == "__main__":
    main()
