"""What the chunked loss saves and costs, beside upstream's Trainer. Exits 1 if a target is missed. From the root:

    python -m benchmarks.long_rows [head] [rows]

Every run has a fresh process and one thread. Peaks are Paddle's own counter, with tracing off.
"""

import itertools
import sys
import time

import paddle
from paddle.base import core

from benchmarks.runners import open_runners, parser_of
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.units import GIB, format_bytes
from tests.support import device, models, stack
from tests.support.training import callback

LENGTH, WORDS, WIDTH, CHUNK, STEPS = 2048, 150_000, 256, 128, 2
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
RUNG = 1.25  # from each length that is tried to the next


def train(model, lengths, callbacks=(), **arguments):
    """A step on one row of each length. It takes our Trainer only for an argument of ours."""
    is_ours = "loss_chunk_size" in arguments
    kind, make = (stack.Trainer, stack.arguments) if is_ours else (stack.StockTrainer, stack.stock_arguments)
    rows = [models.causal_rows(1, length, vocabulary=model.config.vocab_size)[0] for length in lengths]
    args = make("output", max_steps=len(rows), per_device_train_batch_size=1, **arguments)
    stream = type("InOrder", (paddle.io.IterableDataset,), {"__iter__": lambda _: iter(rows)})()
    trainer = kind(model, None, args, models.collate, stream, callbacks=list(callbacks))
    return trainer.train().training_loss


def head_and_step(tied, **arguments):
    """How far memory rises from the last hidden state until its gradient is back, the fastest step, and the loss."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 1}
    model = models.llama(vocab_size=WORDS, max_position_embeddings=LENGTH, tie_word_embeddings=tied, **sizes)
    rises, ends = [], []

    def before_the_head(layer, inputs, hidden):
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        start = core.host_memory_stat_current_value("Allocated", 0)
        hidden.register_hook(lambda _: rises.append(core.host_memory_stat_peak_value("Allocated", 0) - start))

    model.llama.norm.register_forward_post_hook(before_the_head)
    clock = callback(on_step_end=lambda *_, **__: ends.append(time.process_time()))
    loss = train(model, [8] + [LENGTH] * STEPS, [clock], **arguments)  # a short step makes the optimizer's state
    return max(rises), min(end - start for start, end in itertools.pairwise(ends)), loss


def head(run, _):
    print(f"\nOne row of {LENGTH}, {WORDS} words, width {WIDTH}, chunks of {CHUNK}. Targets: 0.1 and 1.1.")
    gradient, is_met = WORDS * WIDTH * 4, True
    for tied in (False, True):
        stock_rise, stock_time, stock_loss = run["cpu"](head_and_step, tied)
        rise, seconds, loss = run["cpu"](head_and_step, tied, loss_chunk_size=CHUNK)
        print(
            f"  {'tied' if tied else 'untied'}: the head and the loss take {format_bytes(rise)} against "
            f"{format_bytes(stock_rise)}, {rise / stock_rise:.3f}, or {(rise - gradient) / stock_rise:.3f} without the "
            f"head's gradient. The step takes {seconds:.1f} s against {stock_time:.1f} s, {seconds / stock_time:.2f}. "
            f"The losses differ by {abs(loss - stock_loss):.0e}."
        )
        is_met &= rise <= 0.1 * stock_rise and seconds <= 1.1 * stock_time
    return is_met


def fits(length, layers, capacity, arguments):
    """After a short step, which makes the gradients and the optimizer's state."""
    device.set_device_capacity(capacity)
    model = models.llama(num_hidden_layers=layers, recompute=arguments.get("recompute", False), **SMOLLM2)
    paddle.device.empty_cache()
    try:
        train(model, [8, length], **arguments)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def longest(trains, length):
    """A length that trains, and one a quarter longer that does not."""
    goes_up = trains(length)
    while (other := round(length * (RUNG if goes_up else 1 / RUNG))) != length and trains(other) == goes_up:
        length = other
    return sorted((length, other))


def rows(run, options):
    layers, capacity = options.layers, int(options.gibibytes * GIB)
    print(f"\nSmolLM2-135M's shape with {layers} layers, on a device of {format_bytes(capacity)}. Target: 4 times.")

    def search(way, start, **arguments):
        found = longest(lambda length: run[device.NAME](fits, length, layers, capacity, arguments), start)
        print(f"  {way}: {found[0]} tokens train, {found[1]} do not", flush=True)
        return found

    _, plain = search("upstream's defaults", 128)
    ours, _ = search("loss_chunk_size and recompute_layers", 5 * plain, loss_chunk_size=CHUNK, recompute_layers=layers)
    _, recomputed = search("upstream's recompute=True", 5 * plain // 2, recompute=True)
    print(f"  at least {ours / plain:.1f} times as long as by default, {ours / recomputed:.1f} times with recompute")
    return ours >= 4 * plain


def main():
    parser = parser_of(__doc__, {"head": head, "rows": rows})
    parser.add_argument("--layers", type=int, default=30, help="for rows")
    parser.add_argument("--gibibytes", type=float, default=2.5, help="the device's capacity, for rows")
    options = parser.parse_args()
    with open_runners() as runners:
        are_met = [part(runners, options) for part in options.parts]
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import long_rows

    sys.exit(long_rows.main())
