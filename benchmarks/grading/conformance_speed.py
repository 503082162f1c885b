"""Seconds a pair for discovery, alignment and precision, for Tersely and for pm4py, in one run.

pm4py is AGPL and no dependency of ours: install it in a venv of its own, and name that venv's Python.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median

from long_responses import read_responses

import tersely
from tersely.algorithms.process_mining.conformance import MOST_EVENTS
from tersely.algorithms.process_mining.labeller import Labelling

CASES = Path(__file__).parents[2] / "tests" / "cases" / "conformance.jsonl"
PEER = """
import json, sys, time
import pm4py
from pm4py.objects.log.obj import Event, EventLog, Trace

def log(steps):
    return EventLog([Trace([Event({"concept:name": step}) for step in steps])])

seconds = []
for student, teacher in json.load(sys.stdin):
    start = time.perf_counter()
    net = pm4py.discover_petri_net_inductive(log(student))
    pm4py.fitness_alignments(log(teacher), *net)
    pm4py.precision_alignments(log(teacher), *net)
    seconds.append(time.perf_counter() - start)
print("\\n" + json.dumps(seconds))
"""


def timed(pairs: list) -> list[float]:
    seconds = []
    for student, teacher in pairs:
        start = time.perf_counter()
        tersely.conformance(student, teacher)
        seconds.append(time.perf_counter() - start)
    return seconds


def show(name: str, seconds: list[float]) -> None:
    figures = " | ".join(f"{1000 * statistic(seconds):,.1f}" for statistic in (fmean, median, max))
    print(f"| {name} | {len(seconds)} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pm4py-python", help="a Python that has pm4py")
    parser.add_argument("--responses", type=Path, help="the long responses, as JSONL")
    arguments = parser.parse_args()
    draw, names = random.Random(0), Labelling().names

    def random_pairs(events: int, count: int) -> list:
        return [(draw.choices(names, k=events), draw.choices(names, k=events)) for _ in range(count)]

    cases = [json.loads(line) for line in CASES.read_text().splitlines()]
    pairs = [(c["student"], c["teacher"]) for c in cases if min(len(c["student"]), len(c["teacher"])) >= 25]
    timed(pairs[:1])
    print("| Pairs | Count | Mean ms | Median ms | Slowest ms |\n|---|---|---|---|---|")
    show("25 to 30 events", ours := timed(pairs))
    show("100 random events", hundred := timed(random_pairs(100, 50)))
    show(f"{MOST_EVENTS} random events, the bound", timed(random_pairs(MOST_EVENTS, 2)))
    if arguments.responses:
        show(
            "Long responses and their solutions, labelling included",
            timed(read_responses(arguments.responses)),
        )
    missed = max(hundred) > 0.25
    if arguments.pm4py_python:
        command = [arguments.pm4py_python, "-c", PEER]
        done = subprocess.run(command, input=json.dumps(pairs), capture_output=True, text=True, check=True)
        show("25 to 30 events, pm4py", theirs := json.loads(done.stdout.splitlines()[-1]))
        print(f"Tersely reaches {sum(theirs) / sum(ours):.0f}x pm4py's speed.")
        missed |= sum(theirs) < 50 * sum(ours)
    sys.exit(missed)


if __name__ == "__main__":
    main()
