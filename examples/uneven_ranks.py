"""Data-parallel training that fails because rank 1 has fewer batches. It knows nothing of tracing:

    GLOO_SOCKET_IFNAME=lo paddle-trainer run -m paddle.distributed.launch --host 127.0.0.1 --ips 127.0.0.1 \\
        --start_port 29600 --nproc_per_node 2 examples/uneven_ranks.py
    paddle-trainer summary trace

Without the addresses, the launcher picks the machine's outside one. With cards, use `--devices 0,1`.
"""

import paddle

SAMPLES_OF_EACH_RANK = [80, 64]


def main() -> None:
    paddle.distributed.init_parallel_env()
    model = paddle.DataParallel(paddle.nn.Linear(512, 1))
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    samples = paddle.rand([SAMPLES_OF_EACH_RANK[paddle.distributed.get_rank()], 512])
    for (batch,) in paddle.io.DataLoader(paddle.io.TensorDataset([samples]), batch_size=8):
        model(batch).mean().backward()
        optimizer.step()
        optimizer.clear_grad()


if __name__ == "__main__":
    main()
