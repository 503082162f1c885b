"""The offline labeller, and any local ones, against line_labels.csv, beside a constant guess.

The 320 labels are model-labelled, by one model in one pass, after the labeller's cues were fixed and without
sight of its output. The lines were drawn at random from those with a letter or a digit: 220 from the odd rows
of the long responses (the cues were written from even rows) and 100 from GSM8K's test solutions.
"""

import argparse
import csv
import hashlib
import json
import sys
import time
from itertools import product
from pathlib import Path
from statistics import fmean, mode

from long_responses import read_responses

from tersely.algorithms.process_mining.labeller import Labelling, reasoning_lines
from tersely.rollout.chat_client import ChatClient

_LINES_A_CALL = (1, 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=Path, required=True, help="the long responses, as JSONL")
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--labeller", action="append", default=[], help="a local model, with thinking off")
    parser.add_argument("--every", type=int, default=1, help="take only one line in so many")
    arguments = parser.parse_args()
    texts = {
        "math500": [response for response, _ in read_responses(arguments.responses)],
        "gsm8k": [json.loads(line)["answer"] for line in arguments.gsm8k.read_bytes().splitlines()],
    }
    rows = list(csv.DictReader(Path(__file__).with_name("line_labels.csv").read_text().splitlines()))
    rows = rows[:: arguments.every]
    places = [(texts[row["source"]][int(row["row"])], int(row["line"])) for row in rows]
    lines = [reasoning_lines(text)[line] for text, line in places]
    for row, line in zip(rows, lines, strict=True):
        if not hashlib.sha256(line.encode()).hexdigest().startswith(row["digest"]):
            sys.exit(f"Row {row['row']} of {row['source']} is not the text that was labelled.")

    def show(name: str, labels: list[str], seconds_a_line: float) -> None:
        agreed = (
            fmean(
                row["activity"] == label
                for row, label in zip(rows, labels, strict=True)
                if row["source"] == source
            )
            for source in texts
        )
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in agreed)} | {1000 * seconds_a_line:.2f} |")

    print("| Labeller | MATH-500 | GSM8K | Milliseconds a line |\n|---|---|---|---|")
    show("The commonest label", [mode(row["activity"] for row in rows)] * len(rows), 0)
    ask, start = ChatClient(), time.perf_counter()
    traces = [trace or [] for trace in Labelling().traces([text for text, _ in places], ask)]
    seconds = (time.perf_counter() - start) / sum(len(reasoning_lines(text)) for text in dict(places))
    show("Offline", [trace[line] for trace, (_, line) in zip(traces, places, strict=True)], seconds)
    for model, size in product(arguments.labeller, _LINES_A_CALL):
        # It is asked only for the calls that hold a labelled line. Its replies are cached, so it resumes.
        labelling = Labelling.parse({"labeller": {"model": model, "thinking": False, "temperature": 0}})
        calls = ["\n".join(reasoning_lines(text)[line - line % size :][:size]) for text, line in places]
        start = time.perf_counter()
        traces = labelling.traces(calls, ask)
        seconds = (time.perf_counter() - start) / sum(len(call.splitlines()) for call in {*calls})
        labels = [
            trace[line % size] if trace else "" for trace, (_, line) in zip(traces, places, strict=True)
        ]
        show(f"{model}, {size} a call", labels, seconds)


if __name__ == "__main__":
    main()
