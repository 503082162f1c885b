"""The pool of worker processes, with a function that sleeps and then names its process."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tersely.verifiers.workers import WorkerError, WorkerPool

SLEEPER = """
import os, time

def load():
    print("noise")
    return lambda seconds: time.sleep(seconds) or os.getpid()
"""
FORKING_TRAINER = """
import os
from tersely.verifiers.workers import WorkerPool

pool = WorkerPool("sleeper:load", forks=True, quiet=True)
worker = pool.call(30, 0)[0]
if not os.fork():
    raise SystemExit(pool.call(30, 0)[0] == worker)
assert os.wait()[1] == 0
assert pool.call(30, 0)[0] == worker
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")


@pytest.fixture(autouse=True)
def sleeper(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_worker_starts_only_at_the_first_call():
    pool = WorkerPool("sleeper:missing")
    with pytest.raises(WorkerError, match="missing"):
        pool.call(30, 0)


def test_calls_beyond_the_bound_wait_and_only_their_work_counts():
    pool = WorkerPool("sleeper:load", most=1)
    with ThreadPoolExecutor(12) as threads:
        processes, seconds = zip(*threads.map(lambda _: pool.call(1, 0.1), range(12)), strict=True)
    assert len(set(processes)) == 1
    assert all(0.1 <= spent < 1 for spent in seconds)


@pytest.mark.parametrize("quiet", [False, True])
def test_what_a_worker_prints_goes_to_standard_error_or_nowhere(capfd, quiet):
    WorkerPool("sleeper:load", quiet=quiet).call(30, 0)
    assert capfd.readouterr() == ("", "" if quiet else "noise\n")


def test_a_worker_that_died_while_idle_is_replaced():
    pool = WorkerPool("sleeper:load")
    first = pool.call(30, 0)[0]
    os.kill(first, signal.SIGKILL)
    pool._idle[0].process.wait()
    assert pool.call(30, 0)[0] != first


def test_a_fork_of_the_trainer_gets_its_own_worker_and_leaves_the_trainers_alone(tmp_path):
    subprocess.run([sys.executable, "-c", FORKING_TRAINER], cwd=tmp_path, check=True, timeout=60)
