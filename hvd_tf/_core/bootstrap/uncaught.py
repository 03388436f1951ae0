"""Tells a callback when an exception or a failing ``sys.exit`` is about to end the process."""

import functools
import sys
import threading
import traceback
from typing import Any, Callable, NoReturn

# Takes the exit status, what the process did, and a traceback that Python will not print itself.
Callback = Callable[[int, str, str], None]


def watch(callback: Callback) -> None:
    _watch_exceptions(callback)
    _watch_sys_exit(callback)


def _watch_exceptions(callback: Callback) -> None:
    previous = sys.excepthook

    def hook(kind: Any, error: BaseException, trace: Any) -> None:
        try:
            previous(kind, error, trace)
        finally:
            if not hasattr(sys, "ps1"):  # an interactive prompt goes on after an exception
                status = 130 if issubclass(kind, KeyboardInterrupt) else 1
                callback(status, f"failed with {kind.__name__}", "")

    sys.excepthook = hook


def _watch_sys_exit(callback: Callback) -> None:
    """Python shows neither SystemExit to the excepthook nor its status to exit handlers.

    It does read the ``code`` of a SystemExit that nobody caught, just before it shuts down.
    """
    previous = sys.exit

    class Exit(SystemExit):
        stack = ""

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if name == "code" and value not in (None, 0):
                status = (value if isinstance(value, int) else 1) % 256 or 1
                how = f"called sys.exit({value!r})"
                _if_shutdown_follows(functools.partial(callback, status, how, self.stack))
            return value

    @functools.wraps(previous)
    def exit(status: Any = None) -> NoReturn:
        if status is None or status == 0:
            previous(status)
        error = Exit(status)
        error.stack = "Traceback (most recent call last):\n"
        error.stack += "".join(traceback.format_stack()[:-1])
        raise error

    sys.exit = exit  # type: ignore[assignment]


def _if_shutdown_follows(action: Callable[[], None]) -> None:
    """Runs the action if Python shuts down next, and not if the script goes on.

    A script that goes on must return from some function that is running now, before Python can
    shut down. So we count calls and returns until one of the two has happened.
    """
    if sys.getprofile() is not None:  # under a profiler, the engine's own exit handler must do
        return
    open_calls = 2  # this function and its caller

    def count(_: Any, event: str, __: Any) -> None:
        nonlocal open_calls
        open_calls += {"call": 1, "return": -1}.get(event, 0)
        if open_calls < 0 or (open_calls == 0 and event == "c_call"):
            sys.setprofile(None)
        elif getattr(threading, "_SHUTTING_DOWN", False) or not threading.main_thread().is_alive():
            sys.setprofile(None)
            action()

    if threading.current_thread() is threading.main_thread() and threading.main_thread().is_alive():
        sys.setprofile(count)
