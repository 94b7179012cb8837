"""Shares a reference run between the cases of a test.

    expected = once(mode, lambda: mode.run(start_on_device, train, tmp_path))

The key must hold everything that the result depends on. Do not change the result: later cases get the same object.
"""

_results = {}


def once(key, compute):
    """Return `compute()`, or what this `lambda` returned earlier for a key with the same `repr`."""
    __tracebackhide__ = True
    entry = (compute.__code__.co_filename, compute.__code__, repr(key))
    if entry not in _results:
        _results[entry] = compute()
    return _results[entry]
