"""A run folder with damaged logs, changed data, or a reward function that misbehaves."""

import errno
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import read_jsonl, write_jsonl

import tersely
from tersely import InputError
from tersely.plugins.user_code import Overdue, call_within
from tersely.storage.run_folder import METRICS, RunFolder


@pytest.mark.parametrize(
    ("damage", "kept"),
    [(lambda log: log[:-20], [1]), (lambda log: b"", []), (lambda log: log[:-20] + b"\n", [1])],
    ids=["torn", "empty", "torn and ended"],
)
def test_a_damaged_log_stops_neither_a_report_nor_a_resume(train, damage, kept):
    folder = train(steps=2).folder
    (folder / METRICS).write_bytes(damage((folder / METRICS).read_bytes()))
    assert tersely.report(folder).exists()
    assert [row["step"] for row in train(steps=2, resume=True).metrics] == kept
    assert [row["step"] for row in train(steps=3, resume=True).metrics] == [*kept, 3]


def by_level(completions, level):
    return [float(one) for one in level]


@pytest.mark.parametrize(
    ("column", "rewards", "refused"),
    [("solution", [], True), ("level", [], False), ("level", [by_level], True)],
)
def test_a_resume_refuses_a_change_to_anything_that_is_learnt_from(
    tiny, sums, tmp_path, column, rewards, refused
):
    def train(rows, **options):
        data = write_jsonl(tmp_path / "data.jsonl", rows)
        settings = {"report": False, "prompts": 2, "max_tokens": 4}
        return tersely.train(
            tiny(), data, tmp_path / "run", recipe="grpo", rewards=rewards, settings=settings, **options
        )

    rows = [row | {"solution": "1", "level": "1"} for row in read_jsonl(sums)]
    train(rows, steps=1)
    changed = [row | {column: "2"} for row in rows]
    if refused:
        with pytest.raises(InputError, match="solutions, traces or other columns"):
            train(changed, steps=2, resume=True)
    assert len(train(rows if refused else changed, steps=2, resume=True).metrics) == 2


def press_ctrl_c_twice():
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("misbehave", "error", "message"),
    [
        (lambda: time.sleep(60), InputError, "gave no result"),
        (press_ctrl_c_twice, KeyboardInterrupt, None),
        (lambda: sys.exit(0), InputError, "SystemExit"),
        (lambda: 1e308, InputError, "none beyond"),
        (lambda: 10**400, InputError, "none beyond"),
    ],
)
def test_a_reward_that_misbehaves_loses_no_finished_step(train, tmp_path, misbehave, error, message):
    def reward(completions):
        return [misbehave() if RunFolder(tmp_path / "odd").metrics() else 0.0] * len(completions)

    table = {"kind": "function", "function": reward, "timeout": 1}
    with pytest.raises(error, match=message):
        train("odd", steps=3, save_every=10, settings={"rewards.own": table})
    assert (tmp_path / "odd/checkpoints/step-000001").is_dir()


def test_the_time_limit_holds_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call_within, 5, lambda: 7).result() == 7
        with pytest.raises(Overdue):
            pool.submit(call_within, 0.01, lambda: time.sleep(5)).result()


def test_a_failed_write_names_its_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=METRICS):
        RunFolder(tmp_path).append(METRICS, [{"step": 1}])


def test_check_prints_control_characters_as_text(cli, tmp_path):
    escape = "\x1b]0;title\x07\x1b[2J"
    rows = [{"question": f"1+1?{escape}", "answer": 2}, {"question": f"1+1?{escape}", "answer": 3}]
    printed = str(cli("check", "--data", str(write_jsonl(tmp_path / "a.jsonl", rows))))
    assert r"\\x1b]0;title\\x07" in printed
    assert r"\x1b" not in printed.replace(r"\\x1b", "")
