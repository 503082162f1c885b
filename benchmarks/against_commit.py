"""A whole CPU step of this tree beside earlier commits', in one run. The workload is step_speed.py's.

They take turns, each in a process of its own, and the faster of each one's rounds counts.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path

from common import MAX_TOKENS, MODEL, PROMPTS, last_step, read_rows

ROOT = Path(__file__).parents[1]
NOISE = 0.03


def tokens_a_second(source: Path, rows: bytes) -> float:
    command = [sys.executable, __file__, *sys.argv[1:], "--one-round"]
    environment = os.environ | {"PYTHONPATH": str(source)}
    step = json.loads(subprocess.check_output(command, env=environment, input=rows))
    # A group whose parities happen to be all alike is skipped, so its time is added back.
    skipped = step["seconds_learning"] * (step["sampled_tokens"] / step["trained_tokens"] - 1)
    phases = ", ".join(f"{key} {value:.1f}" for key, value in step.items() if key.startswith("seconds"))
    print(f"{step['sampled_tokens']} tokens, {phases}, peak {step['peak_gb']:.1f} GB", flush=True)
    return step["sampled_tokens"] / (step["seconds"] + skipped)


def source_of(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="+")
    parser.add_argument("--data", default="gsm8k", help="GSM8K, as a hub name or a file")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--one-round", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one_round:
        print(json.dumps(last_step(MODEL, json.load(sys.stdin), 2, MAX_TOKENS, arguments.precision)))
        return
    rows = json.dumps(read_rows(arguments.data, PROMPTS)).encode()
    with tempfile.TemporaryDirectory() as folder:
        sources = [*(source_of(commit, Path(folder, commit)) for commit in arguments.commits), ROOT / "src"]
        rounds = [[tokens_a_second(own, rows) for own in sources] for _ in range(arguments.rounds)]
    *earlier, now = map(max, zip(*rounds, strict=True))
    for commit, before in zip(arguments.commits, earlier, strict=True):
        print(f"{now:.1f} tokens/s, which is {now / before:.2f} times the {before:.1f} of {commit}.")
    sys.exit(now < (1 - NOISE) * max(earlier))


if __name__ == "__main__":
    main()
