"""Running code that may hang or crash where it cannot take the trainer down: in workers, or on a thread."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import IO, Any, get_args

import cloudpickle

from tersely.core.errors import first_line
from tersely.core.values import Grade, Problem, Status
from tersely.plugins.user_code import await_result, files_behind, import_source
from tersely.verifiers.verifier import Verifier
from tersely.verifiers.worker_process import CRASHED

_START_SECONDS = 300.0  # a user's file may load a model
_FORK_GRACE_SECONDS = 2.0  # a worker that forks keeps the time itself, and needs a moment to report
_PROGRAM = f"import sys; sys.path += sys.argv[1:]; from {__package__}.worker_process import serve; serve()"


class WorkerError(Exception):
    """A function cannot be sent to a worker, does not load there, or failed there."""


class _StartError(WorkerError):
    """A new worker did not load its function."""


class WorkerPool:
    """Calls one function in worker processes, from any thread. A worker starts only when all others are busy.

    Args:
        loader: The function that a new worker calls to build the one that it serves, as `MODULE:NAME`.
        setup: The loader's arguments.
        most: The most workers that run at once. Further calls wait.
        forks: Answer in a forked child, so that the worker is ready again at once after a time-out. That is
            unsafe for a user's code, whose threads and GPU contexts would not survive the fork.
        quiet: Discard what the workers print.
    """

    def __init__(
        self, loader: str, *setup: Any, most: int = sys.maxsize, forks: bool = False, quiet: bool = False
    ) -> None:
        forks = forks and hasattr(os, "fork")
        self._start_worker = partial(_Worker, (loader, setup, forks), quiet=quiet)
        self._grace = _FORK_GRACE_SECONDS if forks else 0.0
        self._places = threading.Semaphore(most)
        self._idle: list[_Worker] = []

    def call(self, seconds: float, *arguments: Any) -> tuple[Any, float]:
        """Return the function's result, and the seconds that it worked. Waiting for a worker does not count.

        Raises:
            TimeoutError: The function took more than `seconds`.
            WorkerError: It raised or crashed, or no worker could load it.
        """
        with self._places:
            worker = self._take()
            try:
                return worker.ask((seconds, arguments), seconds + self._grace)
            finally:
                self._idle.append(worker)

    def _take(self) -> "_Worker":
        with suppress(IndexError):
            while True:
                if (worker := self._idle.pop()).process.poll() is None:
                    return worker
        return self._start_worker()


class VerifierPool(WorkerPool):
    """Workers that run a verifier. The first starts at once, to show whether the verifier loads."""

    def __init__(self, setup: bytes, timeout: float) -> None:
        super().__init__(f"{__name__}:_load_verifier", setup)
        self._timeout = timeout
        self._idle.append(self._start_worker())

    def verify(self, reply: str, problem: Problem) -> Grade:
        """Grade a reply in a worker. A hang gets the status `timeout`, and a crash gets `error`."""
        try:
            grade: Grade = self.call(self._timeout, reply, problem)[0]
        except TimeoutError:
            return _timed_out(self._timeout)
        except _StartError as error:
            return Grade("error", reason=f"The verifier does not load: {error}.")
        except WorkerError as error:
            return Grade("error", reason=f"The verifier failed: {error}.")
        return grade


def worker_pool(verifier: Verifier) -> VerifierPool:
    """Return a pool that has loaded the verifier, or raise `WorkerError` if no other process can load it.

    Callers share a pool while the verifier, the working folder and the environment stay the same.
    """
    try:
        setup = pickle.dumps((sys.path, files_behind(verifier.source), cloudpickle.dumps(verifier)))
    except Exception as error:  # pickling runs the user's objects, which may raise anything
        raise WorkerError(first_line(error)) from error
    return _shared_pool(setup, verifier.timeout, (str(verifier.record()), os.getcwd(), *os.environ.items()))  # noqa: PTH109


def verify_here(verifier: Verifier, reply: str, problem: Problem) -> Grade:
    """Grade a reply on this thread. Whatever the verifier raises becomes the status `error`."""
    try:
        returned = await_result(verifier.verify(reply, problem))
        returned = returned.item() if hasattr(returned, "item") else returned  # a numpy or torch scalar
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
    """Grade a reply on a new thread. One that outlasts the verifier's timeout is left running."""
    grades: queue.SimpleQueue[Grade] = queue.SimpleQueue()
    threading.Thread(target=lambda: grades.put(verify_here(verifier, reply, problem)), daemon=True).start()
    try:
        return grades.get(timeout=verifier.timeout)
    except queue.Empty:
        return _timed_out(verifier.timeout)


@lru_cache(2)
def _shared_pool(setup: bytes, timeout: float, _cache_key: tuple[Any, ...]) -> VerifierPool:
    return VerifierPool(setup, timeout)


def _load_verifier(setup: bytes) -> Callable[[str, Problem], Grade]:
    """Rebuild a verifier inside a worker, after importing the user's file that defines it."""
    sys.path[:], files, pickled = pickle.loads(setup)
    for path, content in files.items():
        import_source(path, content)
    return partial(verify_here, pickle.loads(pickled))


def _timed_out(seconds: float) -> Grade:
    return Grade("timeout", reason=f"The verifier ran for over {seconds:g} s.")


class _Worker:
    """One process of `worker_process.py`. It is killed when it fails to answer, or nothing refers to it."""

    def __init__(self, first_message: Any, *, quiet: bool) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if quiet else None,
            start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
        )
        self._stop = weakref.finalize(self, _kill, self.process, os.getpid())
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(self.process.stdout, self._answers), daemon=True).start()
        try:
            self.ask(first_message, _START_SECONDS)
        except TimeoutError:
            raise _StartError(f"it took over {_START_SECONDS:g} s to start") from None
        except WorkerError as error:
            self._stop()
            raise _StartError(error) from None

    def ask(self, message: Any, seconds: float) -> tuple[Any, float]:
        assert self.process.stdin
        request = cloudpickle.dumps(message)
        try:
            with suppress(OSError):  # a worker that has died says so through its output
                pickle.dump(request, self.process.stdin)
                self.process.stdin.flush()
            answer: tuple[Any, float] | str | TimeoutError | None = self._answers.get(timeout=seconds)
            if answer is None:
                raise WorkerError(CRASHED)
        except BaseException as error:  # even after Ctrl-C, since a late answer would go to the next call
            self._stop()
            if isinstance(error, queue.Empty):
                raise TimeoutError from None
            raise
        if isinstance(answer, tuple):
            return answer
        raise WorkerError(answer) if isinstance(answer, str) else answer


def _forward(output: IO[bytes], answers: queue.SimpleQueue[Any]) -> None:
    """Put each answer of a worker on a queue, which can be read with a timeout. None marks the end."""
    with output, suppress(Exception):
        while True:
            answers.put(pickle.load(output))
    answers.put(None)


def _kill(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() != owner:  # a fork of the trainer must leave the trainer's workers alone
        return
    with suppress(OSError):
        if sys.platform != "win32":
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
    process.kill()
    process.wait()
    with suppress(OSError):
        process.stdin.close()  # type: ignore[union-attr]
