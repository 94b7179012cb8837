"""Has `paddle.load` leave an optimizer's state on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paddle_trainer.compat import optimizer_state as state
from paddle_trainer.compat.patching import Subscriber
from paddle_trainer.levers.optimizer_state.pieces import check_host_room
from paddle_trainer.nesting import leaves
from paddle_trainer.protocols import Call


class StateLoader:
    """Finds the state in what a file holds, at any depth. All else in the file goes where it always does."""

    def __init__(self, subscriber: Subscriber, must_leave: Callable[[int], bool]) -> None:
        self._must_leave = must_leave
        self._arrays: set[int] = set()  # the ids of the state's, in the file that is being loaded
        self._bytes = 0
        self._is_leaving: bool | None = None  # until the first is made a tensor
        state.FILE_READ.add(subscriber, self._find_state)
        state.LOAD_ARRAY.add(subscriber, self._load_array)

    def _find_state(self, call: Call, content: object) -> object:
        content = call(content)
        arrays = [leaf for leaf in leaves(list(state.saved_state_in(content))) if isinstance(leaf, np.ndarray)]
        self._arrays = {id(array) for array in arrays if array.size > 1}
        self._bytes = sum(array.nbytes for array in arrays)
        self._is_leaving = None
        return content

    def _load_array(self, call: Call, saved: Any, return_numpy: bool) -> object:
        array = saved[1] if isinstance(saved, tuple) else saved  # after its name
        is_state = id(array) in self._arrays
        self._arrays.discard(id(array))  # another array may get that id
        if return_numpy or not is_state or not state.computes_on_device():
            return call(saved, return_numpy)
        if self._is_leaving is None:
            self._is_leaving = self._must_leave(self._bytes)
        if not self._is_leaving:
            return call(saved, return_numpy)
        check_host_room(array.nbytes)
        with state.tensors_made_on_host():
            return call(saved, return_numpy)
