"""Python runs this as it starts. It imports nothing until the program imports Paddle, so other children pay nothing."""

import atexit
import os
import sys

TYPE_CHECKING = False  # `typing` takes milliseconds
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120
_PACKAGE = os.path.dirname(_FOLDER)  # noqa: PTH120


def _import_package() -> None:
    """Import the `paddle_trainer` that `run` came from, even if this Python has another or none."""
    from importlib import machinery, util

    if "paddle_trainer" not in sys.modules:
        spec = machinery.PathFinder.find_spec("paddle_trainer", [os.path.dirname(_PACKAGE)])  # noqa: PTH120
        assert spec and spec.loader
        spec.loader.exec_module(sys.modules.setdefault(spec.name, util.module_from_spec(spec)))


class _WaitForPaddle:
    """A finder that loads this package when the program first imports Paddle, and then steps aside."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> "ModuleSpec | None":
        if name != "paddle":
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not cls]  # the import is going through it
        _import_package()
        from paddle_trainer.startup import before_paddle

        before_paddle()
        for finder in sys.meta_path:
            if hasattr(finder, "find_spec"):  # an old one has not
                spec = finder.find_spec(name, None)
                if spec:
                    return spec
        return None


def _say_where_the_trace_is() -> None:
    # After Ctrl-C this is left to the watcher: an import would make Python forget to die by the signal.
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    if os.environ.get("PADDLE_TRAINER_ROOT") == str(os.getpid()) and not is_interrupted:
        _import_package()
        from paddle_trainer.ledger import close_ledger

        close_ledger()


def _run_the_users_own() -> None:
    """Import the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036  a job may start any Python
        sys.meta_path.insert(0, _WaitForPaddle)
        atexit.register(_say_where_the_trace_is)
    _run_the_users_own()
