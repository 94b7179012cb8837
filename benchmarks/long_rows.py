"""What long rows take in memory and time, beside upstream's Trainer. Exits 1 if a target is missed. From the root:

    python -m benchmarks.long_rows [head] [rows]

Every run has a fresh process and one thread. Times are the processor's. Tracing is off. `rows` takes
about 30 minutes and 10 GiB.
"""

import itertools
import logging
import sys
import time
from typing import NamedTuple

import paddle
from paddle.base import core

from benchmarks.runners import open_runners, parser_of
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.units import GIB, format_bytes
from tests.fitting.cases import messages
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
}
RUNG = 1.25  # from each length that is tried to the next
ROOMY = 16 * GIB


def train(model, lengths, callbacks=(), **arguments):
    """A step on one row of each length. It takes our Trainer only for an argument of ours."""
    is_ours = bool(arguments.keys() & {"loss_chunk_size", "memory_budget"})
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


class Run(NamedTuple):
    length: int
    seconds: float  # of the second step, which has the optimizer's state beside it
    seconds_before: float  # a budget's probes, and the first step
    loss: float  # the mean of both steps, so the first one's gradient is in it
    most_taken: int  # by the device's own count
    said: list[str]

    @property
    def milliseconds_a_token(self):
        return 1000 * self.seconds / self.length

    def __str__(self):
        size = f"{self.length} tokens in {format_bytes(self.most_taken)}"
        return f"{size}, {self.milliseconds_a_token:.1f} ms a token, loss {self.loss:.6f}"


def two_steps(length, layers, capacity, arguments):
    """Returns None if the device is too small."""
    device.set_device_capacity(capacity)
    recompute = arguments.get("recompute", False)
    model = models.llama(num_hidden_layers=layers, max_position_embeddings=8192, recompute=recompute, **SMOLLM2)
    paddle.device.empty_cache()
    said, ends = messages(logging.INFO), [time.process_time()]
    clock = callback(on_step_end=lambda *_, **__: ends.append(time.process_time()))
    try:
        loss = train(model, [length, length], [clock], **arguments)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None
    return Run(length, ends[2] - ends[1], ends[1] - ends[0], loss, device.most_taken(), said)


def longest(attempt, length):
    """The run of a length that trains, where one a quarter longer does not."""
    best = attempt(length)
    if best:
        while True:
            longer = attempt(round(best.length * RUNG))
            if not longer:
                return best
            best = longer
    while not best and length > 2:
        length = round(length / RUNG)
        best = attempt(length)
    return best


def rows(run, options):
    layers, capacity, length = options.layers, int(options.gibibytes * GIB), options.length
    print(f"\nSmolLM2-135M's shape with {layers} layers, on a device of {format_bytes(capacity)}. Target: {length}.")

    def attempt(length, capacity=capacity, **arguments):
        return run[device.NAME](two_steps, length, layers, capacity, arguments)

    stock = longest(attempt, 128)
    if not stock:
        sys.exit("Upstream's Trainer fits no row on this device, so there is nothing to compare with.")
    print(f"  upstream's defaults: at most {stock}", flush=True)
    recomputed = longest(lambda length: attempt(length, recompute=True), 205)
    print(f"  upstream's recompute=True: at most {recomputed}", flush=True)
    roomy = attempt(length, ROOMY, recompute=True)
    print(f"  upstream's recompute=True, with room: {roomy}", flush=True)

    settings = {"memory_budget": "100%"}
    if options.by_hand:
        settings = {"loss_chunk_size": CHUNK, "recompute_layers": layers, "block_chunk_size": CHUNK}
        settings |= {"offload_activations": True, "offload_optimizer_state": True}
    ours = attempt(length, **settings)
    print(f"  {settings}: {ours or 'out of memory'}")
    if not ours:
        return False
    for line in ours.said:
        print(f"    {line}")
    print(f"    The first step ended after {ours.seconds_before:.0f} s, and the second took {ours.seconds:.0f} s.")
    difference = abs(ours.loss / roomy.loss - 1)
    print(
        f"  That is {length / stock.length:.1f} times the default's length, at "
        f"{ours.milliseconds_a_token / stock.milliseconds_a_token:.2f} times its time for a token. Beside the run with "
        f"room it takes {ours.seconds / roomy.seconds:.2f} times as long, and the losses differ by {difference:.0e}."
    )
    return difference < 1e-5


def main():
    parser = parser_of(__doc__, {"head": head, "rows": rows})
    parser.add_argument("--layers", type=int, default=30, help="for rows")
    parser.add_argument("--length", type=int, default=LENGTH, help="for rows")
    parser.add_argument("--gibibytes", type=float, default=2.5, help="the device's capacity, for rows")
    parser.add_argument("--by-hand", action="store_true", help="for rows: set the levers, and give no budget")
    options = parser.parse_args()
    with open_runners() as runners:
        are_met = [part(runners, options) for part in options.parts]
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import long_rows

    sys.exit(long_rows.main())
