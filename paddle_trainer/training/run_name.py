"""Names a run, alike on every rank."""

import itertools
import secrets
import time
from typing import Any

from paddle.distributed import collective

from paddle_trainer.log import harmless

_RANDOM_BITS = 24
_PATIENCE_SECONDS = 2
_runs_of_this_process = itertools.count()


def name_run(world_size: int) -> str:
    # `secrets` leaves Python's seeded generator alone, and differs between runs that share a seed.
    token = int(time.time()) << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
    store = getattr(collective, "_default_store", None)
    if world_size > 1 and store is not None:
        token = _first_ranks_token(store, f"paddle_trainer/{next(_runs_of_this_process)}", token) or token
    seconds, suffix = divmod(token, 1 << _RANDOM_BITS)
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{suffix:06x}"


@harmless
def _first_ranks_token(store: Any, key: str, own: int) -> int:
    """Whichever rank comes first names the run. `add` never waits for another rank, as a collective or `get` would."""
    if store.add(f"{key}/arrivals", 1) == 1:
        return int(store.add(f"{key}/token", own))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (token := store.add(f"{key}/token", 0)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return int(token)
