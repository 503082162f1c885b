"""The program that each worker of a `WorkerPool` runs. It imports little, so that it starts quickly.

The pool first sends the name of a loader, which builds the function that the worker serves, and then one call
at a time. Each message gets one pickled answer: a pair of the result and the seconds of work, a text that
says what failed, or a `TimeoutError`.
"""

import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from tersely.core.errors import first_line

CRASHED = "it exited, or its process crashed"

_GRACE_SECONDS = 5.0


def serve() -> None:
    """Load the function, and answer calls to it until the input ends."""
    # The function may print or read, which must not touch the two pipes.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def answer(value: Any) -> None:
        pickle.dump(value, answers)
        answers.flush()

    loader, setup, forks = pickle.loads(pickle.load(requests))
    try:
        function = pkgutil.resolve_name(loader)(*setup)
    except Exception as error:
        answer(first_line(error))
        return
    answer((None, 0.0))
    if forks:
        _continue_in_a_child(answer)

    def limit_time(seconds: float) -> None:
        """End this process if the call outlasts the seconds. 0 lifts the limit."""
        if forks:  # an alarm works even inside one huge multiplication, where no exception could be raised
            signal.setitimer(signal.ITIMER_REAL, seconds)
        elif seconds:  # the pool keeps the time, but if the trainer is killed, only this ends a hang
            faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True, file=nowhere)
        else:
            faulthandler.cancel_dump_traceback_later()

    while requests.peek(1):
        seconds, arguments = pickle.loads(pickle.load(requests))
        limit_time(seconds)
        outcome = _timed_call(function, arguments)
        limit_time(0)
        answer(outcome)


def _timed_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, float] | str:
    start = time.perf_counter()
    try:
        return function(*arguments), time.perf_counter() - start
    except Exception as error:
        return first_line(error)


def _continue_in_a_child(answer: Callable[[Any], None]) -> None:
    """Fork, and return only in the child. When a child dies, the parent answers for it and forks another."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            sys.exit()
        answer(TimeoutError() if status == -signal.SIGALRM else CRASHED)
