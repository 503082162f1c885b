"""Algebra in a separate process, which can be killed when it takes too long, from any thread."""

import atexit
import json
import os
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

_MOST_WORKERS = 4
_START_SECONDS = 120.0
_GRACE_SECONDS = 0.1 if sys.platform == "win32" else 2.0  # with fork, the worker keeps the time itself


class SymbolicError(Exception):
    """The worker failed or died."""


class SymbolicPool:
    """Lends each thread a worker. The last one used goes first, so others start only under load."""

    def __init__(self, module: str = "tersely.verifiers.math.symbolic_process") -> None:
        self._idle: queue.LifoQueue[SymbolicWorker] = queue.LifoQueue()
        for _ in range(min(_MOST_WORKERS, max(1, (os.cpu_count() or 1) // 4))):
            self._idle.put(SymbolicWorker(module))

    def ask(self, gold: str, answer: str, seconds: float) -> tuple[bool, float]:
        worker = self._idle.get()
        try:
            return worker.ask(gold, answer, seconds)
        finally:
            self._idle.put(worker)


class SymbolicWorker:
    """One process, which starts at the first question, and again after it was killed."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._process: subprocess.Popen[str] | None = None
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        atexit.register(self.stop)

    def ask(self, gold: str, answer: str, seconds: float) -> tuple[bool, float]:
        """Return the verdict and the seconds of work it took, or raise TimeoutError or SymbolicError."""
        try:
            requests = self._ready()
            requests.write(json.dumps([gold, answer, seconds]) + "\n")
            requests.flush()
            verdict, spent = json.loads(self._replies.get(timeout=seconds + _GRACE_SECONDS))
        except queue.Empty:
            self.stop()
            raise TimeoutError from None
        except (OSError, ValueError) as error:
            self.stop()
            raise SymbolicError from error
        except BaseException:  # an unread reply would be taken for the next question's
            self.stop()
            raise
        if verdict == "timeout":
            raise TimeoutError
        if verdict is None:
            raise SymbolicError
        return verdict, spent

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()  # its child ends with its input, or at its alarm
            process.wait()
            with suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]

    def _ready(self) -> IO[str]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
            )
            self._replies = queue.SimpleQueue()
            threading.Thread(target=_forward, args=(self._process.stdout, self._replies), daemon=True).start()
            json.loads(self._replies.get(timeout=_START_SECONDS))
        assert self._process.stdin is not None
        return self._process.stdin


def _forward(lines: IO[str], replies: queue.SimpleQueue[str]) -> None:
    with lines:
        for line in lines:
            replies.put(line)
    replies.put("")
