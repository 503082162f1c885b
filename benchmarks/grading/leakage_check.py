"""The leakage check's two error rates, on labelled refinements and on real solutions.

refinements.jsonl holds correct refinements of this project's own problems, which SmolLM2-135M-Instruct and
-360M-Instruct wrote at temperature 1 after a `ground-truth` critique. They are model-labelled, in one pass,
after the check was written and before it had read them. One `derives` its answer if it holds a true step from
the problem's numbers that fits the problem and yields the answer, whatever else it says.
"""

import argparse
import json
import random
import re
import time
from dataclasses import dataclass
from pathlib import Path

from tersely.algorithms.critique.leakage import find_leaks
from tersely.api.arguments import detect_profile
from tersely.config.resolve import resolve_eval
from tersely.core.values import Grade, Group, Problem, Rollout
from tersely.evaluation.evaluator import load_policy
from tersely.hardware.device import Hardware
from tersely.rollout.chat_models import ChatModels
from tersely.rollout.policy import TokenPolicy
from tersely.rollout.workbench import StepWorkbench

_TOKEN_LIMIT = 4096


@dataclass(frozen=True)
class Case:
    question: str
    gold: str
    text: str

    def as_refinement(self, policy: TokenPolicy) -> tuple[Group, Rollout]:
        problem = Problem("", ({"role": "user", "content": self.question},), self.gold)
        rollout = Rollout((), self.text, Grade("correct", self.gold))
        prompt_ids = policy.chat.prompt(problem.messages).token_ids
        return Group(problem, prompt_ids, (rollout,), limit=_TOKEN_LIMIT, solve_rate=0), rollout


def read_rows(path: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def gsm8k_case(row: dict[str, str]) -> Case:
    working, gold = re.sub(r"<<.*?>>", "", row["answer"]).split("#### ")
    return Case(row["question"], gold, f"{working}The answer is {gold}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the policy that reads"
    )
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--math", type=Path, required=True, help="MATH-500, as JSONL")
    parser.add_argument("--solutions", type=int, default=30, help="the number to draw from each of the two")
    arguments = parser.parse_args()

    labelled = read_rows(Path(__file__).with_name("refinements.jsonl"))
    copies, sound = (
        [
            Case(row["question"], row["gold"], row["refinement"])
            for row in labelled
            if row["derives"] == derives
        ]
        for derives in (False, True)
    )
    gsm8k = [gsm8k_case(row) for row in read_rows(arguments.gsm8k)]
    # The check was written from the first half of MATH-500, and from GSM8K's training set.
    math = [Case(row["problem"], row["answer"], row["solution"]) for row in read_rows(arguments.math)[250:]]
    gsm8k, math = (random.Random(0).sample(cases, arguments.solutions) for cases in (gsm8k, math))

    config = resolve_eval({"model": arguments.model, "data": ""}, detect_profile=detect_profile)
    policy = load_policy(config)
    models = ChatModels(Hardware.detect(config.hardware), config.sampler, policy)
    print("| Texts | Count | Passed | Rejected | Milliseconds a text |\n|---|---|---|---|---|")
    for name, cases, by_policy in (
        ("Refinements that copy the gold", copies, True),
        ("Refinements that derive it", sound, True),
        ("GSM8K's solutions", gsm8k, False),
        ("MATH-500's solutions", math, False),
        ("MATH-500's solutions, as if the policy had written them", math, True),
    ):
        start, workbench = time.perf_counter(), StepWorkbench(policy, models, config.eval)
        leaks = find_leaks([case.as_refinement(policy) for case in cases], workbench, by_policy=by_policy)
        passed, each = leaks.count(None), 1000 * (time.perf_counter() - start) / len(cases)
        print(f"| {name} | {len(cases)} | {passed} | {len(cases) - passed} | {each:.0f} |")


if __name__ == "__main__":
    main()
