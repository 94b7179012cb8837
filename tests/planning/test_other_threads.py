"""Paddle's profiler takes few locks, and probes run while a loader's thread allocates."""

import threading

import paddle

from paddle_trainer.planning.allocations import prepare_to_record, record
from tests.planning.common import llama_trainer
from tests.support import models


def record_beside_a_busy_thread():
    paddle.disable_signal_handler()  # it hangs if the heap is corrupt
    prepare_to_record()
    small, chain = paddle.ones([16]), paddle.to_tensor([1.0], stop_gradient=False)
    for _ in range(1000):
        chain = chain.tanh()
    done = threading.Event()

    def run_operators():
        while not done.is_set():
            chain.backward(retain_graph=True)  # a thousand of them, with the GIL released

    thread = threading.Thread(target=run_operators, daemon=True)
    thread.start()
    changes = {tuple(change.sign for change in record(lambda: small + small).changes) for _ in range(1000)}
    done.set()
    thread.join()
    return changes


def test_recordings_begin_and_end_safely_and_hold_only_their_own_thread(isolated):
    assert isolated(record_beside_a_busy_thread) == {(1, -1)}


def places_profiled_before_the_loader_starts():
    places, at_first_batch = set(), []
    stop = paddle.profiler.Profiler.stop

    def stop_and_note_places(profiler):
        stop(profiler)
        nodes = list(profiler.profiler_result.get_data().values())
        for node in nodes:
            nodes += node.children_node
            places.update(event.place for event in node.mem_node)

    def collate(rows):
        if threading.current_thread() is not threading.main_thread():
            at_first_batch.append(set(places))
        return models.collate(rows)

    paddle.profiler.Profiler.stop = stop_and_note_places
    llama_trainer(memory_budget="100%", extras={"data_collator": collate}).train()
    return at_first_batch[0], f"Place({paddle.get_device()})"


def test_a_budget_lets_the_profiler_set_up_its_tables_before_the_loader_starts(on_device):
    places, device = on_device(places_profiled_before_the_loader_starts)
    assert places >= {"Place(cpu)", device}
