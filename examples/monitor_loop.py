"""`GPUMemoryMonitor` in a plain training loop, with no Trainer. On a CPU it watches the host's tensors.

python examples/monitor_loop.py
"""

from paddle_trainer import GPUMemoryMonitor, get_num_params

# isort: split

import paddle


def main() -> None:
    model = paddle.nn.Sequential(paddle.nn.Linear(256, 2048), paddle.nn.ReLU(), paddle.nn.Linear(2048, 1))
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    print(f"{get_num_params(model):,} parameters")

    with GPUMemoryMonitor() as monitor:
        for batch_size in (2048, 512, 128):
            monitor.reset_peak_stats()
            for _ in range(3):
                features = paddle.randn([batch_size, 256])
                paddle.nn.functional.mse_loss(model(features), features[:, :1]).backward()
                optimizer.step()
                optimizer.clear_grad()
            print(f"Batch {batch_size}. {monitor.get_peak_stats_str()}")
        print(f"Now on {monitor.get_current_stats()}")


if __name__ == "__main__":
    main()
