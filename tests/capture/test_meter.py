from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_trainer.capture.meter import Meter, MeterSpan, ReservedGauge, TensorGauge
from paddle_trainer.compat.device import Counter


class Allocator:
    """Keeps one peak, as Paddle does."""

    def __init__(self):
        self.current = self.peak = 0
        self.counter = Counter(lambda: self.current, lambda: self.peak, self.reset)

    def move_to(self, size):
        self.current, self.peak = size, max(self.peak, size)

    def reset(self):
        self.peak = self.current


actions = st.lists(
    st.tuples(st.sampled_from(["move", "move", "open", "close", "restart", "refresh"]), st.integers(0, 999)),
    min_size=12,  # shorter scripts seldom overlap two levels
)


def replay(script, *, resets):
    """Yields each level as it is read, with every size that the allocator really had while it was open."""
    allocator = Allocator()
    meter = Meter(TensorGauge(allocator.counter, resets=resets, earlier_peak=0))
    histories = {meter.lifetime: [0]}
    for action, number in script:
        closable = list(histories)[1:]
        if action == "move":
            allocator.move_to(number)
            for history in histories.values():
                history.append(number)
        elif action == "open":
            histories[meter.open()] = [allocator.current]
        elif closable:
            level = closable[number % len(closable)]
            if action == "restart":
                ended = MeterSpan(level.start)
                ended.end, ended.peak = meter.restart(level)
                yield ended, histories[level]
                histories[level] = [allocator.current]
            else:
                getattr(meter, action)(level)
                yield level, histories[level] if action == "refresh" else histories.pop(level)
    yield meter.refresh(meter.lifetime), histories[meter.lifetime]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(actions)
def test_any_overlap_of_levels_gives_each_its_true_peak(script):
    for level, history in replay(script, resets=True):
        assert (level.start, level.end, level.peak) == (history[0], history[-1], max(history))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(actions)
def test_without_a_reset_a_peak_is_a_lower_bound_and_the_lifetime_peak_is_true(script):
    for level, history in replay(script, resets=False):
        assert max(history[0], history[-1]) <= level.peak <= max(history)
    assert level.peak == max(history), "the lifetime level comes last"


def test_only_a_fall_of_reserved_bytes_counts_as_a_retry():
    allocator = Allocator()
    gauge = ReservedGauge(allocator.counter, resets=True, earlier_peak=0)
    gauge.falls_are_retries = True
    counts = []
    for sizes in ([10, 20], [], [5], [30, 8, 25], [40]):
        for size in sizes:
            allocator.move_to(size)
        gauge.take()
        counts.append(gauge.retries)
    assert counts == [0, 0, 1, 2, 2]
