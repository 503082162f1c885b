"""How far five small updates move the policy in bf16, beside fp32. It exits with 1 below half as far.

Rounding changes which tokens are drawn, and so a run's course. One seed's figure is therefore noisy.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from common import MODEL, in_own_process

import tersely


def digits(completions: list, **_: object) -> list[float]:
    return [float(sum(map(str.isdigit, str(completion)))) for completion in completions]


def mean_kl(precision: str, lora_rank: int, seed: int) -> float:
    """Give the mean KL from the original over steps 2 to 5."""
    logging.disable(logging.INFO)
    settings = {"hardware.precision": precision, "learner.lora_rank": lora_rank, "rewards.correct": False}
    sizes = {"steps": 5, "prompts": 2, "max_tokens": 12, "lr": 1.5e-5, "seed": seed, "profile": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        options = {"recipe": "grpo", "rewards": [digits], "settings": settings | {"report": False}}
        steps = tersely.train(MODEL, "demo:train", Path(folder, "run"), **options, **sizes).metrics[1:]
    return fmean(step["kl"] for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    found = {}
    for precision in ("fp32", "bf16"):
        runs = [in_own_process(mean_kl, precision, arguments.lora_rank, s) for s in range(arguments.seeds)]
        found[precision] = fmean(runs)
        print(f"{precision}: KL {found[precision]:.3g}; by seed,", *(f"{kl:.3g}" for kl in runs), flush=True)
    sys.exit(found["bf16"] < found["fp32"] / 2)


if __name__ == "__main__":
    main()
