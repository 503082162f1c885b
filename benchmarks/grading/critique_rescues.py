"""How many of a model's persistent failures each kind of critique rescues.

The critic takes nearly all of the time. Its reviews are cached as they come, so a second run resumes.
"""

import argparse
import shutil
from pathlib import Path

import tersely


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The problems, such as MAWPS's. The first 80 are tried.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--critic", default="HuggingFaceTB/SmolLM3-3B", help="It is asked with thinking off.")
    parser.add_argument("--work", type=Path, default=Path("runs/rescues"), help="The folder to write in.")
    given = parser.parse_args()
    shutil.rmtree(out := given.work / "refinements", ignore_errors=True)
    result = tersely.rescue(
        given.model,
        given.data,
        out,
        critic=given.critic,
        limit=80,
        samples=4,
        max_tokens=128,
        extract="last-number",
        settings={"refiner.responses": 2, "refiner.critic.thinking": False, "refiner.critic.max_tokens": 384},
    )
    print(f"{result.failed} of {result.problems} problems were failed in every sample.\n")
    print("| Critique | Reached the gold | Also passed the check | Critic's tokens |\n|---|---|---|---|")
    for kind, own in result.kinds.items():
        print(f"| `{kind}` | {own['answered']:.0%} | {own['rescued']:.0%} | {own['critique_tokens']:,} |")


if __name__ == "__main__":
    main()
