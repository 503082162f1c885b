"""How often the verdict passes a model's accuracy, in simulated tests of each size.

The original solves each problem at a rate from Beta(9.5, 0.5). One model is the same but for a share of the
problems, which it never solves, and lies just outside the goal. Another is as good as the original. It exits
with 1 if the first passes more than 4% of the time.
"""

import argparse
import sys
from itertools import product

import numpy as np

from tersely.evaluation import intervals

MOST_FALSE_PASSES = 0.04
MEAN_RATE = 0.95


def passes(problems: int, samples: int, loss: float, allowed: float, trials: int) -> float:
    random, passed = np.random.default_rng(0), 0
    for _ in range(trials):
        rates = random.beta(9.5, 0.5, problems)
        kept = random.random(problems) >= loss / MEAN_RATE
        before, after = (random.binomial(samples, own) / samples for own in (rates, rates * kept))
        # With a count of 1 this is the verdict's own lower bound, without the slower upper one.
        passed += intervals.one_of_several_changes(before, after, 1).low >= -allowed
    return passed / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--max-loss", type=float, nargs="+", default=[1, 3])
    arguments = parser.parse_args()
    print(
        "| Problems x samples |",
        *(f"--max-loss {goal:g}: just outside, as good |" for goal in arguments.max_loss),
    )
    worst = 0.0
    for size in product((30, 200, 1000), (1, 4, 16)):
        cells = []
        for allowed in (goal / 100 for goal in arguments.max_loss):
            false, true = (passes(*size, loss, allowed, arguments.trials) for loss in (1.01 * allowed, 0))
            worst = max(worst, false)
            cells.append(f"{false:.1%} | {true:.0%} |")
        print("| {:,} x {} |".format(*size), *cells)
    sys.exit(worst > MOST_FALSE_PASSES)


if __name__ == "__main__":
    main()
