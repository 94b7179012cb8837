"""A callback that logs how much activation memory each shape of batch needs.

    python examples/activation_callback.py

`on_compute_loss` fires while a forward pass's activations are alive, with tracing on or off.
"""

from typing import Any

from paddle_trainer import GPUMemoryMonitor, Trainer, TrainerCallback, TrainingArguments

# isort: split

import paddle
from paddlenlp.utils.log import logger

from common.toy import RandomTexts, pad, small_bert


class ActivationsByShape(TrainerCallback):
    """Logs each shape once. Under accumulation every batch is a pass, so it measures from `on_load_data_end`."""

    def __init__(self) -> None:
        self._monitor = GPUMemoryMonitor()
        self._before = 0
        self._shapes: set[tuple[int, ...]] = set()

    def _allocated(self) -> int:
        return self._monitor.get_current_stats().allocated or 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._monitor.start_monitoring()

    def on_load_data_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._before = self._allocated()

    def on_compute_loss(self, args: Any, state: Any, control: Any, inputs: Any, loss: Any, **kwargs: Any) -> None:
        rows, length = shape = tuple(inputs["input_ids"].shape)
        if kwargs["is_training"] and shape not in self._shapes:
            self._shapes.add(shape)
            logger.info(
                f"Activations for {rows} x {length} tokens: {(self._allocated() - self._before) / 2**20:.1f} MiB"
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._monitor.stop_monitoring()


def main() -> None:
    args = TrainingArguments(
        output_dir="output/activations",
        device=paddle.get_device().partition(":")[0],
        per_device_train_batch_size=4,
        max_steps=8,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(
        small_bert(), args=args, train_dataset=RandomTexts(), data_collator=pad, callbacks=[ActivationsByShape()]
    ).train()


if __name__ == "__main__":
    main()
