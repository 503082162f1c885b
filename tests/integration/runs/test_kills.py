"""Runs that are killed with SIGKILL, again and again."""

import os
import random
import signal
import sys
import time

import pytest
from support import outcome

from tersely.storage import files
from tersely.trainer.reinforcement import ReinforcementStep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has torch loaded")


def killed(run, monkeypatch, place, calls, delay):
    """Run in a child that is killed `delay` seconds after its nth call of `place`. Says if it was."""
    original, seen = getattr(*place), []
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0

    def counting(*arguments):
        seen.append(None)
        if len(seen) == calls:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, delay)
        time.sleep(0.001)
        return original(*arguments)

    try:
        monkeypatch.setattr(*place, counting)
        run()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize(("recipe", "steps"), [("dler", 24), ("lead-pipeline", 8)])
def test_twenty_kills_change_no_weight_and_no_row(train, worked, monkeypatch, tmp_path, recipe, steps):
    def run(out="broken"):
        settings = (
            {"keep_checkpoints": 1, "stages.sft.epochs": 8, "stages.unsolved.select.max_solve_rate": 1}
            if "pipeline" in recipe
            else {"keep_checkpoints": 1}
        )
        return train(
            out, data=worked, recipe=recipe, steps=steps, save_every=2, resume=True, settings=settings
        )

    whole, draw, kills, half_saved = outcome(run("whole")), random.Random(0), 0, 0
    for attempt in range(200):
        if attempt % 2:
            moment = (files, "flush"), draw.randint(2, 6), draw.uniform(1e-5, 0.002)
        else:
            moment = (ReinforcementStep, "__call__"), draw.randint(1, 2), draw.uniform(1e-5, 0.05)
        if killed(run, monkeypatch, *moment):
            kills += 1
            half_saved += any(tmp_path.glob("broken/**/checkpoints/.step-*"))
        if kills == 20:
            break
    assert (kills, half_saved > 0) == (20, True)
    assert outcome(run()) == whole
