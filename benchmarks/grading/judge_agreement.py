"""How often a judge agrees with the maths verifier on a small model's replies. Run again, it resumes."""

import argparse
from collections import Counter
from pathlib import Path

import tersely
from tersely.api.demo import MODEL
from tersely.storage.files import read_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--thinking", action="store_true", help="Leave the judge's thinking on.")
    parser.add_argument("--data", default="demo:test")
    parser.add_argument("--replies", type=int, default=100)
    parser.add_argument("--work", type=Path, default=Path("runs/judge"), help="The evaluations' folder.")
    given = parser.parse_args()
    graded = []
    judge = {"kind": "judge", "model": given.judge, "thinking": given.thinking}
    for name, verifier in (("math", {"kind": "math"}), ("judge" + "-thinking" * given.thinking, judge)):
        out, settings = given.work / name, {"verifier": verifier}
        size = {"limit": given.replies, "samples": 1, "max_tokens": 256}
        tersely.evaluate(
            MODEL, given.data, out, extract="last-number", resume=True, settings=settings, **size
        )
        graded.append([*read_lines(out / "samples.jsonl")])
    pairs = [*zip(*graded, strict=True)]
    if any(first["response"] != second["response"] for first, second in pairs):
        raise SystemExit("The two evaluations sampled other replies, so their grades cannot be compared.")
    print("| The verifier | The judge | Replies |\n|---|---|---|")
    for statuses, count in Counter(
        (first["status"], second["status"]) for first, second in pairs
    ).most_common():
        print(f"| {' | '.join(statuses)} | {count} |")


if __name__ == "__main__":
    main()
