"""The offline labeller against line_labels.csv, beside always guessing the commonest label.

The 320 labels are model-labelled, by one model in one pass, after the labeller's cues were fixed and without
sight of its output. The lines were drawn at random from those with a letter or a digit: 220 from the odd rows
of the long responses (the cues were written from even rows) and 100 from GSM8K's test solutions.
"""

import argparse
import csv
import hashlib
import json
import sys
from collections import Counter
from pathlib import Path

from long_responses import read_responses

import tersely
from tersely.algorithms.process_mining.lines import reasoning_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=Path, required=True, help="the long responses, as JSONL")
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's test.jsonl")
    arguments = parser.parse_args()
    texts = {
        "math500": [response for response, _ in read_responses(arguments.responses)],
        "gsm8k": [json.loads(line)["answer"] for line in arguments.gsm8k.read_bytes().splitlines()],
    }
    pairs: dict[str, list[tuple[str, str]]] = {"math500": [], "gsm8k": [], "both": []}
    for row in csv.DictReader(Path(__file__).with_name("line_labels.csv").read_text().splitlines()):
        text, line = texts[row["source"]][int(row["row"])], int(row["line"])
        if not hashlib.sha256(reasoning_lines(text)[line].encode()).hexdigest().startswith(row["digest"]):
            sys.exit(f"Row {row['row']} of {row['source']} is not the text that was labelled.")
        for source in (row["source"], "both"):
            pairs[source].append((row["activity"], tersely.conformance(text, []).student[line]))

    print("| Source | Lines | Offline labeller | Majority label |\n|---|---|---|---|")
    for source, found in pairs.items():
        agreed = sum(wanted == got for wanted, got in found)
        majority = max(Counter(wanted for wanted, _ in found).values())
        print(f"| {source} | {len(found)} | {agreed / len(found):.1%} | {majority / len(found):.1%} |")


if __name__ == "__main__":
    main()
