"""Finds our threads, which `threading` does not list."""

import sys
import traceback


def count_our_threads():
    """Those that are at work. One that has been told to stop may take a moment more to leave its last frame."""
    stacks = (list(traceback.walk_stack(frame)) for frame in sys._current_frames().values())
    tickers = (stack[-1][0].f_locals.get("self") for stack in stacks if stack[-1][0].f_code.co_name == "_run")
    return sum(type(ticker).__name__ == "Ticker" and not ticker._stopping.is_set() for ticker in tickers)
