"""The one walker of objects."""

from paddle_trainer.objects import Walker, attributes_of, closure_of, items_of

GRAPH = {"a": "bc", "b": "da", "c": "d", "d": "e", "e": ""}


def walk(walker, roots="a", **limits):
    return "".join(walker.walk(roots, GRAPH.get, **limits))


def test_each_object_comes_once_and_the_nearest_first_even_in_a_second_walk():
    walker = Walker(identity=str)
    assert walk(walker, "c") == "cde"
    assert walk(walker) == "ab" and not walker.was_cut_short


def test_a_walk_stops_at_its_limits_and_says_when_objects_ran_out():
    walker = Walker(identity=str)
    assert walk(walker, max_depth=2) == "abcd" and not walker.was_cut_short
    for most, expected, is_cut in ((2, "ab", True), (3, "abc", True), (6, "abcd", True), (7, "abcde", False)):
        walker = Walker(identity=str)
        assert (walk(walker, most_objects=most), walker.was_cut_short) == (expected, is_cut)
        assert walker.objects_taken == most


def test_a_long_container_gives_an_even_sample():
    assert [item.value for item in items_of(list(range(100)), 4)] == [0, 25, 50, 75]
    assert items_of({"a": 1}) == [("a", 1)] and items_of(set()) == []


def test_slots_and_cells_without_a_value_are_left_out():
    class Slotted:
        __slots__ = ("__dict__", "empty", "full")

    def function():
        return slotted, later

    slotted = Slotted()
    slotted.full, slotted.other = 1, 2
    assert dict(attributes_of(slotted)) == {"full": 1, "other": 2}
    assert closure_of(function) == [("slotted", slotted)]
    later = None
