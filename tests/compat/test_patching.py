"""One wrapper for each function, whoever subscribes and in whatever order they leave."""

import contextlib
import threading

import pytest

from paddle_trainer.compat.patching import Role, Subscriber, intercepted, keeping_wrappers, muted


@pytest.fixture
def owner():
    class Owner:
        def run(self):
            return []

    return Owner


def adding(name):
    return lambda call, *args: [name, *call(*args)]


def subscribe(owner, name, role=Role.FITTING):
    subscriber = Subscriber(role)
    subscriber.subscribe(owner, "run", adding(name))
    return subscriber


def test_subscribers_share_a_wrapper_and_may_leave_in_any_order(owner):
    original = owner.run
    first = subscribe(owner, "first")
    wrapper = owner.run
    second = subscribe(owner, "second")
    assert owner.run is wrapper and owner().run() == ["second", "first"]
    first.close()
    assert owner().run() == ["second"]
    second.close()
    assert owner.run is original


def test_a_role_is_muted_and_a_measurement_never_is(owner):
    with contextlib.ExitStack() as stack:
        for role in (None, *Role):
            stack.enter_context(contextlib.closing(subscribe(owner, role, role)))
        with muted(Role.TRACING):
            assert owner().run() == [Role.FITTING, None]
            with muted(Role.FITTING):
                assert owner().run() == [None]
        assert owner().run() == [Role.FITTING, Role.TRACING, None]


def test_another_thread_is_left_alone(owner):
    results = []
    with intercepted(owner, "run", adding("ours")):
        thread = threading.Thread(target=lambda: results.append(owner().run()))
        thread.start()
        thread.join()
    assert results == [[]]


def test_a_patch_of_the_programs_over_ours_stays_and_ours_does_nothing_more(owner):
    with intercepted(owner, "run", adding("ours")):
        ours = owner.run
        owner.run = lambda self: ["theirs", *ours(self)]
        with intercepted(owner, "run", adding("later")):
            assert owner().run() == ["later", "theirs", "ours"]
    assert owner().run() == ["theirs"]


def test_a_wrapper_is_kept_between_passes_on_request(owner):
    original = owner.run
    with keeping_wrappers():
        with intercepted(owner, "run", adding("first")):
            wrapper = owner.run
        assert owner().run() == []
        with intercepted(owner, "run", adding("second")):
            assert owner.run is wrapper
    assert owner.run is original
