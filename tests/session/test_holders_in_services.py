"""The search for holders where there are threads and no steps, and the weight of the graphs that outputs pin."""

import contextlib
import gc
import http.server
import sys
import threading
import urllib.request
import weakref

import numpy as np
import paddle
import pytest

from paddle_trainer.analysis.findings.holders import Culprit, advice_for, holder_phrase, pace_phrase
from paddle_trainer.analysis.findings.trends import Trend
from paddle_trainer.analysis.wording import say
from paddle_trainer.trace.records import Holder
from paddle_trainer.units import MIB
from tests.support import device


class Searcher:
    def __init__(self):
        from paddle_trainer.session.leaks import LeakSearch

        self.records = []
        self._search = LeakSearch(self.records.append)

    def search(self, call):
        self._search.search(call, in_workers=False)

    def search_in_a_thread(self, call):
        thread = threading.Thread(target=self.search, args=(call,))
        thread.start()
        thread.join()

    def largest_grown(self, *, in_tensors=False):
        return max(self.records[-1].grown, key=lambda holder: holder.size(in_tensors=in_tensors))


def mask():
    return np.ones(MIB, np.uint8)


def in_the_main_thread():
    searcher, masks = Searcher(), []
    for call in range(1, 7):
        masks.append(mask())
        if call == 2:
            searcher.search(call)
    searcher.search_in_a_thread(6)
    return searcher.largest_grown()


def in_a_thread_local():
    searcher, state = Searcher(), threading.local()
    may_go_on = threading.Barrier(3)

    def work():
        state.masks = []
        for count in (1, 2):
            state.masks += [mask() for _ in range(count)]
            may_go_on.wait()
            may_go_on.wait()

    for _ in range(2):
        threading.Thread(target=work).start()
    for call in (2, 6):
        may_go_on.wait()
        searcher.search(call)
        may_go_on.wait()
    return searcher.largest_grown()


def start_server(is_on_the_class):
    """No variable of the program's leads to the server, or to the class."""

    class Base(http.server.BaseHTTPRequestHandler):
        masks = []  # noqa: RUF012

    class Handler(Base):
        def do_GET(self):
            (self if is_on_the_class else self.server).masks.append(mask())
            self.send_response(200)
            self.end_headers()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.masks = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def in_a_server(is_on_the_class=False):
    searcher = Searcher()
    port = start_server(is_on_the_class)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for call in range(1, 7):
        opener.open(f"http://127.0.0.1:{port}").close()
        if call in (2, 6):
            searcher.search(call)
    return searcher.largest_grown()


def in_a_handlers_class():
    return in_a_server(is_on_the_class=True)


@pytest.mark.parametrize(
    ("program", "path"),
    [
        (in_the_main_thread, "in_the_main_thread:masks"),
        (in_a_thread_local, ":state.masks"),
        (in_a_server, "ThreadingHTTPServer.masks"),
        (in_a_handlers_class, "Base.masks"),
    ],
)
def test_a_holder_is_found_whichever_thread_has_it(isolated, program, path):
    holder = isolated(program)
    assert holder.path.endswith(path) and (holder.count, holder.added) == (6, 1)
    assert holder.host_bytes == pytest.approx(6 * MIB, rel=0.01)


class Litter:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        sum(range(100))


def search_beside_busy_threads():
    searcher, should_stop, outcomes = Searcher(), threading.Event(), []

    def profile(frame, event, value):
        sum(range(50))

    def churn(hook):
        sys.setprofile(hook)
        table, rounds = {}, 0
        while not should_stop.is_set():
            rounds += 1
            table[rounds] = [Litter()]
            if rounds % 3000 == 0:
                table.clear()
        outcomes.append(len(table) == rounds % 3000)

    threads = [threading.Thread(target=churn, args=(hook,)) for hook in (None, profile)]
    sys.setswitchinterval(1e-5)
    for thread in threads:
        thread.start()
    for call in range(1, 4):
        searcher.search(call)
    should_stop.set()
    for thread in threads:
        thread.join()
    return outcomes, len(searcher.records)


def test_threads_that_change_things_neither_break_a_search_nor_are_changed(isolated):
    assert isolated(search_beside_busy_threads) == ([True, True], 2)


def free_after_a_search():
    gc.disable()
    searcher, image = Searcher(), mask()
    watch = weakref.ref(image)
    searcher.search_in_a_thread(1)
    searcher.search(2)
    searcher.search_in_a_thread(3)
    del image
    return watch() is None


def test_a_search_keeps_no_variable_of_any_thread_alive(isolated):
    assert isolated(free_after_a_search)


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = paddle.nn.LayerList(paddle.nn.Linear(256, 256) for _ in range(4))
        self.head = paddle.nn.Linear(256, 8)

    def forward(self, values):
        for block in self.blocks:
            values = block(values).tanh()
        return self.head(values)


def lengths(is_varied, count):
    if is_varied:
        return np.random.default_rng(0).integers(16, 400, count).tolist()
    return [128] * count


def fall_on_clearing(outputs):
    from paddle_trainer.compat.device import current_device

    counter = current_device().allocated()
    before = counter.current()
    outputs.clear()
    return before - counter.current()


def predict(is_varied, calls=24, hidden_bytes=0, mode=contextlib.nullcontext):

    _out_of_sight = iter([paddle.ones([hidden_bytes // 4 + 1])])  # a survey does not look into an iterator
    searcher, net, outputs = Searcher(), Net(), []
    net.eval()
    for call, length in enumerate(lengths(is_varied, calls), 1):
        with mode():
            outputs.append({"logits": net(paddle.ones([length, 256])), "length": length})
        if call in (6, calls):
            searcher.search(call)
    return searcher.largest_grown(in_tensors=True), fall_on_clearing(outputs)


@pytest.mark.parametrize(
    ("where", "arguments"),
    [("isolated", (False,)), ("isolated", (True, 200)), ("on_device", (True,)), ("isolated", (False, 24, 50 * MIB))],
    ids=["even", "many and varied", "varied on a device", "beside native tensors"],
)
def test_graphs_weigh_what_clearing_their_holder_frees(request, where, arguments):
    holder, freed = request.getfixturevalue(where)(predict, *arguments)
    assert holder.tensor_bytes == pytest.approx(freed, rel=0.02)
    culprit = Culprit(holder, holder.tensor_bytes)
    assert say(holder_phrase(culprit)).endswith("with the graphs that they pin")
    assert (advice_for(culprit, trains=False).kind, advice_for(culprit).kind) == ("no_grad", "drop_graph")


def free_a_graph_after_a_search():
    searcher, net = Searcher(), Net()
    outputs = [net(paddle.ones([1024, 256])) for _ in range(3)]
    last = outputs[-1]
    for call in (1, 2):
        searcher.search(call)
    del last
    return fall_on_clearing(outputs)


def test_a_search_keeps_no_graph_alive(isolated):
    assert isolated(free_a_graph_after_a_search) >= 3 * 5 * MIB  # each pass saves its input and four activations


def test_no_grad_helps(isolated):
    _, before = isolated(predict, True)
    holder, after = isolated(predict, True, 24, 0, paddle.no_grad)
    assert after < before / 50 and holder.graph_bytes == 0


def predict_until_out_of_memory(last_length):
    from paddle_trainer.compat.device import current_device
    from paddle_trainer.session.leaks import largest_holders

    device.set_device_capacity(48 * MIB)
    net, outputs, counter = Net(), [], current_device().allocated()
    net.eval()
    try:
        for length in [*lengths(True, 12), *[last_length] * 1000]:
            values = paddle.ones([length, 256])
            before = counter.current()
            outputs.append(net(values))
    except MemoryError as error:
        holders = largest_holders(error, on_device=True, pass_bytes=counter.current() - before)
    return holders[0] if holders[0].count else holders[1], fall_on_clearing(outputs)


@pytest.mark.parametrize("last_length", [128, 5000])
def test_graphs_are_weighed_at_an_oom_without_the_pass_that_failed(on_device, last_length):
    holder, freed = on_device(predict_until_out_of_memory, last_length)
    assert holder.path.endswith(":outputs") and holder.tensor_bytes == pytest.approx(freed, rel=0.02)


@pytest.mark.parametrize(
    ("added", "words"), [(1, ", one more each call"), (0.25, ", one more in 4 calls"), (1.5, ", 1.5 more each call")]
)
def test_a_pace_can_be_in_calls(added, words):
    holder = Holder(path="x", type="list", count=100, item="Tensor", added=added)
    assert say(pace_phrase(Culprit(holder, 1, compared=100), Trend(1, 1, 100), unit="call")) == words
