"""Running a verifier where it cannot take the trainer down with it: in worker processes, or on a thread."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import lru_cache
from typing import IO, Any, get_args

import cloudpickle

from tersely.core.errors import first_line
from tersely.core.values import Grade, Problem, Status
from tersely.plugins.user_code import files_behind, finish
from tersely.verifiers.verifier import Verifier

_START_SECONDS = 300.0  # a user's file may load a model
_PROGRAM = f"import sys; sys.path += sys.argv[1:]; from {__package__}.worker_process import serve; serve()"


class WorkerError(Exception):
    """The verifier cannot be sent to another process, or does not load there."""


def verify_here(verifier: Verifier, reply: str, problem: Problem) -> Grade:
    """Call the verifier, and turn whatever it raises into the status `error`."""
    try:
        returned = finish(verifier.verify(reply, problem))
        returned = returned.item() if hasattr(returned, "item") else returned  # of numpy or torch
        if isinstance(returned, bool):
            return Grade("correct" if returned else "wrong", reply.strip())
        if not (isinstance(returned, Grade) and returned.status in get_args(Status)):
            raise TypeError(f"it returned {returned!r:.60}, and not true, false or a valid Grade")
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Grade("error", reason=f"The verifier raised {type(error).__name__}: {first_line(error)}.")
    return returned


def verify_on_thread(verifier: Verifier, reply: str, problem: Problem) -> Grade:
    grades: queue.SimpleQueue[Grade] = queue.SimpleQueue()
    threading.Thread(target=lambda: grades.put(verify_here(verifier, reply, problem)), daemon=True).start()
    try:
        return grades.get(timeout=verifier.timeout)
    except queue.Empty:
        return _timed_out(verifier.timeout)


def worker_pool(verifier: Verifier) -> "WorkerPool":
    """Return a pool that has loaded the verifier. It is shared for as long as nothing that it saw changes."""
    try:
        setup = pickle.dumps((sys.path, files_behind(verifier.source), cloudpickle.dumps(verifier)))
    except Exception as error:  # pickling runs the user's objects, which may raise anything
        raise WorkerError(first_line(error)) from error
    return _shared_pool(setup, verifier.timeout, (str(verifier.record()), os.getcwd(), *os.environ.items()))  # noqa: PTH109


@lru_cache(2)
def _shared_pool(setup: bytes, timeout: float, _surroundings: tuple[Any, ...]) -> "WorkerPool":
    return WorkerPool(setup, timeout)


class WorkerPool:
    """Lends each thread a worker, and starts another only when all are busy."""

    def __init__(self, setup: bytes, timeout: float) -> None:
        self._setup, self._timeout = setup, timeout
        self._idle = [_Worker(setup)]

    def verify(self, reply: str, problem: Problem) -> Grade:
        request = cloudpickle.dumps((reply, problem))
        try:
            worker = self._take()
        except WorkerError as error:
            return Grade("error", reason=f"The verifier does not load: {error}.")
        try:
            grade: Grade = worker.ask(request, self._timeout)
        except TimeoutError:
            return _timed_out(self._timeout)
        except WorkerError as error:
            return Grade("error", reason=f"The verifier failed: {error}.")
        self._idle.append(worker)
        return grade

    def _take(self) -> "_Worker":
        with suppress(IndexError):
            return self._idle.pop()
        return _Worker(self._setup)


class _Worker:
    """One process of `worker_process.py`. It ends when it fails, and when nothing refers to it."""

    def __init__(self, setup: bytes) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
        )
        self._stop = weakref.finalize(self, _kill, self._process)
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(self._process.stdout, self._answers), daemon=True).start()
        try:
            self.ask(setup, _START_SECONDS)
        except TimeoutError:
            raise WorkerError(f"it took over {_START_SECONDS:g} s to start") from None

    def ask(self, request: bytes, seconds: float) -> Any:
        assert self._process.stdin
        with suppress(OSError):  # a worker that has died says so through its output
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
        try:
            answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            self._stop()
            raise TimeoutError from None
        if answer is EOFError or isinstance(answer, str):
            self._stop()
            raise WorkerError(answer if isinstance(answer, str) else "it exited, or its process crashed")
        return answer


def _forward(output: IO[bytes], answers: queue.SimpleQueue[Any]) -> None:
    with output, suppress(Exception):
        while True:
            answers.put(pickle.load(output))
    answers.put(EOFError)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        if sys.platform != "win32":
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
    process.kill()
    process.wait()
    with suppress(OSError):
        process.stdin.close()  # type: ignore[union-attr]


def _timed_out(seconds: float) -> Grade:
    return Grade("timeout", reason=f"The verifier ran for over {seconds:g} s.")
