"""Algebra in a separate process, which can be killed when it takes too long, from any thread."""

import atexit
import json
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

_START_SECONDS = 120.0
_GRACE_SECONDS = 0.1 if sys.platform == "win32" else 2.0  # with fork, the worker keeps the time itself


class SymbolicError(Exception):
    """The worker failed or died."""


class SymbolicWorker:
    """Starts its process at the first question, and again after killing it."""

    def __init__(self, module: str = "tersely.grading.symbolic_process") -> None:
        self._module = module
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        atexit.register(self.stop)

    def ask(self, gold: str, answer: str, seconds: float) -> tuple[bool, float]:
        """The verdict and the seconds it took, start-up aside. Raises TimeoutError or SymbolicError."""
        with self._lock:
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
