"""Calling a user's function that may never return."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class Overdue(BaseException):
    """The time is up. It is no `Exception`, which a loop of retries in the function would swallow."""


class InterruptedInUserCode(KeyboardInterrupt):
    """Ctrl-C stopped a user's function, so that no weight was half written."""


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Return what the function returns, or raise `Overdue`."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    call = _with_a_signal if on_main_thread and hasattr(signal, "pthread_kill") else _on_another_thread
    try:
        return call(seconds, function)
    except KeyboardInterrupt:
        raise InterruptedInUserCode from None


def _with_a_signal(seconds: float, function: Callable[[], T]) -> T:
    """Stay on the main thread, and leave SIGALRM alone: graders such as math-verify need both."""

    def give_up(*_: object) -> None:
        raise Overdue

    previous = signal.signal(signal.SIGVTALRM, give_up)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    try:
        timer.start()
        return function()
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, previous)


def _on_another_thread(seconds: float, function: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if wait([outcome], seconds).not_done:
        raise Overdue
    return outcome.result()
