"""Writes what a release stores, for later releases to open. Run it with that release's code:

    git archive COMMIT | tar -x -C OLD
    PYTHONPATH=OLD/src:OLD/tests/helpers python tests/compat/make_fixtures.py tests/compat/vN

Each unfinished run is also resumed by that release, in a copy, and expected.json holds how it ended.
"""

import json
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

from released import PLACEHOLDER, ending, fix_model_times
from support import build_model, write_jsonl

import tersely
from tersely.evaluation.responses import ResponseStore
from tersely.trainer.reinforcement import ReinforcementStep

SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
REWARD = """def even(completion_ids, **_):
    return [0.1 * (len(ids) % 2) for ids in completion_ids]
"""
CONFIG = """extends = "dler"
model = "model"
data = "problems.jsonl"
profile = "cpu"
extract = "last-number"
steps = 4
prompts = 2
group_size = 4
max_tokens = 6
lr = 0.003
keep_checkpoints = 1
report = false
hardware = { device = "cpu", precision = "fp32" }
sampler = { rows = 16, cache_gb = 1 }
learner = { micro_batch_tokens = 64, gradient_checkpointing = true }
loss.clip_high = 0.3
rewards.even = { kind = "function", function = "reward.py:even" }
"""
# Each is evaluated as NAMEbefore and NAMEafter.
EVALUATIONS = {
    "": {},
    "agreement-": {"data": "prompts.jsonl", "limit": 8},
    "exact-": {"data": "labels.jsonl", "verifier": "exact"},
    "default-limit-": {"max_tokens": None, "limit": 8},
}
HARDWARE = {"hardware.device": "cpu", "hardware.precision": "fp32"}
SMALL = {"prompts": 2, "group_size": 4, "max_tokens": 6, "lr": 3e-3, "extract": "last-number"}


def commands(home):
    inputs = home / "model", home / "problems.jsonl"
    quiet = HARDWARE | {"report": False, "keep_checkpoints": 1}
    quiet |= {"advantage.require_success": False}  # so that a model that is always wrong still learns
    small = SMALL | {"rewards": [f"{home}/reward.py:even"]}
    steering = quiet | {"eval_every": 2, "eval.max_tokens": 6, "eval.samples": 2}
    goal = {"profile": "cpu", "steps": 4, "max_loss": 50} | small
    prompts = home / "model", home / "prompts.jsonl"
    return {
        "train": lambda **more: tersely.train(None, None, home / "train", recipe=home / "mine.toml", **more),
        "shorten": lambda **more: tersely.shorten(
            *inputs, home / "shorten", settings=steering, **goal, **more
        ),
        "voted": lambda **more: tersely.shorten(
            *prompts,
            home / "voted",
            gold="self",
            guard_data=[f"exact={home}/labels.jsonl"],
            settings=steering | {"vote.samples": 4, "vote.majority": 0},
            **goal,
            **more,
        ),
        "finished": lambda **more: tersely.shorten(
            *inputs, home / "finished", settings=steering, **goal | {"steps": 1}, **more
        ),
        "continued": lambda **more: tersely.shorten(
            None, None, home / "continued", from_run=home / "finished", steps=4, cut=80, **more
        ),
        "distill": lambda **more: tersely.train(
            *prompts,
            home / "distill",
            recipe="distill",
            profile="cpu",
            steps=4,
            prompts=2,
            lr=3e-3,
            settings=quiet | {"loss.refresh_every": 2, "loss.instruction": "0"},
            **more,
        ),
        "labels": lambda **more: tersely.train(
            home / "model",
            home / "labels.jsonl",
            home / "labels",
            recipe="grpo",
            profile="cpu",
            steps=4,
            verifier="exact",
            settings=quiet,
            **small,
            **more,
        ),
        "pipeline": lambda **more: tersely.train(
            *inputs,
            home / "pipeline",
            recipe="lead-pipeline",
            profile="gpu",
            steps=3,
            settings=quiet | {"stages.sft.steps": 1, "learner.lora_rank": 2},
            **small,
            **more,
        ),
    }


def evaluate(home, name, seed, data="problems.jsonl", **changes):
    options = {"samples": 2, "max_tokens": 6, "extract": "last-number", "settings": HARDWARE} | changes
    return tersely.evaluate(home / "model", home / data, home / name, seed=seed, **options)


def stop_at_step_two(self, step, lr, take=ReinforcementStep.__call__):
    if step == 2:
        signal.raise_signal(signal.SIGINT)
    return take(self, step, lr)


def stop_at_fifth_problem(self, key, group, write=ResponseStore._write):
    if self._file.exists() and len(self._file.read_text().splitlines()) >= 4:
        raise KeyboardInterrupt
    write(self, key, group)


def make(home, target):
    build_model(home / "model", num_hidden_layers=1, **SHAPE)
    fix_model_times(home)
    rows = [
        {"question": f"{'0+' * zeros}{a}+{b}=?", "answer": a + b, "solution": f"={a + b}"}
        for zeros in range(4)
        for a, b in ((1, 1), (2, 1), (0, 1), (2, 0))
    ]
    write_jsonl(home / "problems.jsonl", rows)
    write_jsonl(home / "prompts.jsonl", [{"prompt": row["question"]} for row in rows])
    labels = [{"question": f"{'u' * count}?", "answer": "au"[count % 2]} for count in range(1, 7)]
    write_jsonl(home / "labels.jsonl", labels)
    (home / "reward.py").write_text(REWARD)
    (home / "mine.toml").write_text(CONFIG)
    for run in commands(home).values():
        with patch.object(ReinforcementStep, "__call__", stop_at_step_two), suppress(KeyboardInterrupt):
            run()
    tersely.clean(home / "finished")
    for name, options in EVALUATIONS.items():
        evaluate(home, f"{name}before", 0, **options), evaluate(home, f"{name}after", 1, **options)
    for name in ("", "default-limit-"):
        with patch.object(ResponseStore, "_write", stop_at_fifth_problem), suppress(KeyboardInterrupt):
            evaluate(home, f"{name}interrupted", 0, **EVALUATIONS[name])

    shutil.copytree(home, target, ignore=shutil.ignore_patterns(".lock", "__pycache__", "report.html"))
    for path in target.rglob("*.json"):
        path.write_text(path.read_text().replace(str(home), PLACEHOLDER))
    expected = {
        f"{name}compare": asdict(tersely.compare(home / f"{name}before", home / f"{name}after"))
        for name in EVALUATIONS
    }
    for name, run in commands(home).items():
        run(resume=True)
        expected[name] = ending(home / name)
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder).resolve(), Path(sys.argv[1]))
