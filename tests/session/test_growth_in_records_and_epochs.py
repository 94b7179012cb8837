"""Data sets that fill their own records, engines that keep something each epoch, and the cause that each is given."""

import ctypes

import numpy as np
import paddle
import pytest

from paddle_trainer.units import KIB, MIB
from tests.analysis.helpers import alarms, finding, logged
from tests.support import growing, stack
from tests.support.growing import IMAGE_BYTES, RECORDS, train_an_engine, train_on_photos

pytestmark = stack.needs_peak_reset
SMALL, NOISY = (64 * KIB, 64 * KIB), (64 * KIB, 4 * MIB)  # the least and the most bytes of a batch


def growth_in(summary, memory):
    [found] = [each for each in summary.findings if each.id == "memory_growth" and each.evidence["memory"] == memory]
    return found


def survey_photos(kind):
    from paddle_trainer.session.leaks import LeakSearch

    rows, records = growing.Photos(kind, 50_000 if kind == "roidb" else 5000), []
    search = LeakSearch(records.append)
    search.search(0, in_workers=False)
    for index in np.random.default_rng(0).permutation(len(rows))[:150]:
        rows[index]
    search.search(10, in_workers=False)
    return [holder for holder in records[0].grown if holder.host_bytes > MIB], len(rows)


@pytest.mark.parametrize("kind", [kind for kind in RECORDS if kind != "private key"])
def test_the_few_records_that_are_filled_are_counted_and_named_once(isolated, kind):
    [holder], records = isolated(survey_photos, kind)
    assert holder.path == "Photos.records" + RECORDS[kind][2]
    assert (holder.count, holder.records, holder.added) == (150, records, 15)
    assert holder.host_bytes == pytest.approx(150 * IMAGE_BYTES, rel=0.01)


@pytest.mark.parametrize(("workers", "memory"), [(0, "process"), (2, "workers")])
def test_a_data_set_that_fills_its_records_is_told_to_fill_a_copy_which_helps(isolated, capsys, workers, memory):
    options = {"num_workers": workers, "batch_size": 16}
    before = isolated(train_on_photos, "dict", 1200, options)
    found = growth_in(before, memory)
    assert [holder.path for holder in found.evidence["holders"]] == ['Photos.records[*]["image"]']
    assert found.evidence["bytes_per_step"] == pytest.approx(16 * IMAGE_BYTES, rel=0.2)
    assert found.evidence["cause"] == "held" and "copy.copy(record)" in found.advice
    assert "of 1,200 records" in found.message and "225.0 MiB" in found.message
    assert "steps_left" not in found.evidence, "it ends long before the memory does"
    assert len(logged(capsys.readouterr().err, "memory_growth")) == 1

    after = isolated(train_on_photos, "dict", 1200, options, True)
    assert "memory_growth" not in alarms(after) and "memory_growth" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "count", "options", "path"),
    [
        ("object", 1200, {"num_workers": 2, "epochs": 2, "batch_size": 24}, "Photos.records[*].pixels"),
        (
            "list",
            1200,
            {"num_workers": 2, "epochs": 2, "batch_size": 24, "persistent_workers": True},
            "Photos.records[*][2]",
        ),
        ("roidb", 50_000, {"num_workers": 2, "steps": 70, "batch_size": 16}, 'Photos.records[*]["image"]'),
        ("slots", 5000, {"steps": 50}, "Slots.records[*]"),
        ("private key", 5000, {"steps": 50}, "Photos.records[*][*]"),
    ],
    ids=["short-lived workers", "persistent workers", "many", "slots", "private key"],
)
def test_other_data_sets_that_fill_their_records_are_named(isolated, kind, count, options, path):
    found = finding(isolated(train_on_photos, kind, count, options), "memory_growth")
    assert found.evidence["holders"][0].path == path


@pytest.mark.parametrize(
    ("in_arrays", "batch_bytes", "options"),
    [
        (False, SMALL, {"epochs": 5}),
        (False, NOISY, {"epochs": 5}),
        (False, NOISY, {"epochs": 5, "num_workers": 2}),
        (True, NOISY, {"epochs": 10}),
    ],
    ids=["tensors", "noisy", "workers", "arrays"],
)
def test_what_each_epoch_keeps_is_named_with_its_size(isolated, in_arrays, batch_bytes, options):
    summary = isolated(train_an_engine, in_arrays, batch_bytes, options)
    found = growth_in(summary, "process" if in_arrays else "tensors")
    assert "8.0 MiB an epoch of 20 steps" in found.message and "only the last few" in found.advice
    [holder] = found.evidence["holders"]
    assert (holder.path, holder.count, found.evidence["cause"]) == ("Engine.snapshots", options["epochs"], "held")
    assert found.evidence["bytes_per_step"] == pytest.approx(8 * MIB / 20, rel=0.01)


@pytest.mark.parametrize(("batch_bytes", "most"), [(SMALL, 2), (SMALL, 4), ((64 * KIB, MIB), 1)])
def test_keeping_only_the_last_few_helps(isolated, batch_bytes, most):
    summary = isolated(train_an_engine, False, batch_bytes, {"epochs": 8}, 8 * MIB, most)
    assert "memory_growth" not in alarms(summary)


class Collecting(growing.Noise):
    """It collects one epoch's worth."""

    def __init__(self):
        super().__init__(20, *SMALL)
        self.seen, self.best = [], None

    def __getitem__(self, index):
        self.seen.append(paddle.ones([64 * KIB]))
        return super().__getitem__(index)

    def end_epoch(self):
        self.seen.clear()
        self.best = paddle.ones([MIB])  # which lifts the later epochs, and so sets off the searches


def collect_for_an_epoch():
    rows = Collecting()
    return growing.train(rows, epochs=6, after_epoch=rows.end_epoch, batch_size=1)


def test_a_list_that_each_epoch_empties_is_no_leak(isolated):
    assert "memory_growth" not in alarms(isolated(collect_for_an_epoch))


class Hiding(growing.Noise):
    """Each sample leaves 2 MiB where no search sees it."""

    def __init__(self, how):
        super().__init__(40, *SMALL)
        self.how, self.chain = how, iter([])

    def __getitem__(self, index):
        if self.how == "malloc":
            allocate = ctypes.CDLL(None).malloc
            allocate.restype = ctypes.c_void_p
            ctypes.memset(allocate(2 * MIB), 1, 2 * MIB)
        else:
            self.chain = iter([self.chain, paddle.ones([2 * MIB // 4])])
        return super().__getitem__(index)


def hide(how):
    return growing.train(Hiding(how), batch_size=1)


def hide_beside_unread_variables():
    locals()
    return hide("malloc")


def test_native_is_said_only_after_a_search_that_could_have_found_a_holder(isolated):
    native = finding(isolated(hide, "malloc"), "memory_growth")
    assert native.evidence["cause"] == "native" and "native memory" in native.message
    unknown = finding(isolated(hide_beside_unread_variables), "memory_growth")
    assert "cause" not in unknown.evidence and "native" not in unknown.message


def test_tensors_are_held_even_if_no_holder_is_found(isolated):
    found = growth_in(isolated(hide, "tensors"), "tensors")
    assert found.evidence["cause"] == "held" and "holders" not in found.evidence and "native" not in found.message
