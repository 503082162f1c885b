"""What the fixtures' maker and their tests share. The maker runs under the release that it stores."""

import json
import os

PLACEHOLDER = "@HOME@"


def fix_model_times(home):
    """An unfinished evaluation knows its model by the times of its files, which git does not keep."""
    for path in (home / "model").iterdir():
        os.utime(path, (1e9, 1e9))


def ending(run):
    """What a run sampled and how hard it learnt, step by step, and its verdict if it has one."""
    metrics, rollouts = (
        [json.loads(line) for line in (run / f"{name}.jsonl").read_text().splitlines()]
        for name in ("metrics", "rollouts")
    )
    verdict = json.loads((run / "verdict.json").read_text()) if (run / "verdict.json").exists() else {}
    return {
        "responses": ["|".join(r["response"] for r in rollouts if r["step"] == m["step"]) for m in metrics],
        "grad_norms": [row["grad_norm"] for row in metrics],
        "verdict": [verdict.get(key) for key in ("verdict", "accuracy_after", "tokens_after")],
    }
