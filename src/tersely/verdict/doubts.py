"""Whether two evaluations are a fair test of a model, and what else a reader of the verdict should know."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tersely.config.goal import Goal
from tersely.config.stored import differences
from tersely.evaluation import intervals
from tersely.evaluation.stored import Key, StoredEvaluation, Unknown
from tersely.inference.settings import Sampling
from tersely.storage.run_folder import RunFolder
from tersely.tasks.duplicates import shared_with
from tersely.tasks.keys import ProblemKey
from tersely.verdict.comparison import Comparison, describe_control, judge
from tersely.verdict.pairing import pair

_SAMPLING = (*Sampling.model_fields, "control")
_PROMPTS = ("system", "instruction", "template_kwargs")
COMPARED_SETTINGS = (*_SAMPLING, *(f"prompt.{name}" for name in _PROMPTS))
_MOSTLY_SEEN, _MANY_COPIES = 0.2, 0.05  # shares of a test's problems
RIGHT_ENOUGH = 0.05  # whatever the goal allows it to lose


@dataclass(frozen=True)
class Doubt:
    """Something that a reader of the verdict should know. If it `voids` the test, there can be no pass."""

    text: str
    voids: bool = False


def find_doubts(
    before: StoredEvaluation,
    after: StoredEvaluation,
    result: Comparison,
    goal: Goal,
    intended: Collection[str] = (),
) -> list[Doubt]:
    """List the doubts about `result`, which judges these two evaluations by their intervals alone."""
    return [
        *_about_the_original(before, after, result),
        *map(Doubt, _about_the_unknown(before, after)),
        *_about_the_settings(before, after, intended),
        *_about_the_problems(before, after, result, goal),
    ]


def _about_the_original(
    before: StoredEvaluation, after: StoredEvaluation, result: Comparison
) -> Iterator[Doubt]:
    """There is no pass if the original is almost never right, unless the new model clearly beats it."""
    right = "is right" if result.measure == "accuracy" else "agrees with itself"
    share, least = result.accuracy_before, intervals.least_accuracy(pair(before, after)[0].accuracy)
    gained = share > 0 and result.accuracy_change_ci[0] > 0
    if least <= min(max(result.goal_max_loss, 0), RIGHT_ENOUGH) and not gained:
        yield Doubt(
            f"The original {right} only {share:.1%} of the time, too seldom to show what was kept. Check the "
            "verifier and the token limit, or use more or easier problems.",
            voids=True,
        )
    elif share <= result.goal_max_loss:
        lets = f"The original {right} {share:.1%} of the time, and the goal lets it lose all that."
        yield Doubt(lets, voids=not result.accuracy_after)


def _about_the_unknown(before: StoredEvaluation, after: StoredEvaluation) -> Iterator[str]:
    """Say which responses have no grade or no length. The intervals already assume the worst of them."""
    for side, whose, counted_as in ((before, "original", "right"), (after, "changed model", "wrong")):
        responses = [one for own in side.responses.values() for one in own]
        causes = Counter(one.unknown for one in responses)
        told: dict[Unknown, str] = {
            "cut_off": f"The server cut off {{}} at {cap:,} tokens, so raise its own cap."
            if (cap := side.servers_cap)
            else f"The token limit cut off {{}}, so raise eval.max_tokens above {side.result.max_tokens:,}.",
            "ungraded": "The verifier gave no verdict on {}. samples.jsonl says why; --resume tries again.",
            "withheld": "The server returned no reply in {}, or only thinking. Check its reasoning parser.",
        }
        for cause, text in told.items():
            if (count := causes[cause]) and (side is before or cause != "cut_off" or cap):
                share = f"{count:,} of the {whose}'s responses ({count / len(responses):.1%})"
                yield f"{text.format(share)} A pass has to survive their having been {counted_as}."
        if count := sum(not one.counted for one in responses):
            yield (
                f"The server counts too few tokens for the text of {count:,} of the {whose}'s responses, so "
                "their length is unknown. Have it count the thinking in `usage`."
            )


def _about_the_settings(
    before: StoredEvaluation, after: StoredEvaluation, intended: Collection[str]
) -> Iterator[Doubt]:
    """The evaluations may differ in their model or in their settings, and must share their verifier."""
    if (versions := (before.verifier.version, after.verifier.version))[0] != versions[1]:
        yield Doubt(
            "The evaluations had other versions of the verifier ({} and {}). Repeat each one's command with "
            "--resume, which grades it again.".format(*versions),
            voids=True,
        )
    if (control := before.settings.get("control")) and "control" not in intended:
        how = describe_control(control, before.settings.get("control_limit"))
        yield Doubt(f"The baseline is a control: the model was {how}. Evaluate it without --control.", True)
    names = list(differences(_settings(before), _settings(after)))
    recorded = all(side.record.model for side in (before, after))
    models = [side.record.model if recorded else (side.config["model"], side.url) for side in (before, after)]
    if models[0] != models[1] and (unmeant := [name for name in names if name not in intended]):
        yield Doubt(
            f"The evaluations differ in their model and also in {', '.join(unmeant)}, so either may explain "
            f"the change. Use the same settings, or if that is meant, add --intended {unmeant[0]}.",
            voids=True,
        )
    elif names := [name for name in names if name != "control"]:
        yield Doubt(f"The evaluations differ in {', '.join(names)}, which may explain part of the change.")
    if (limits := sorted(side.sampled_to for side in (before, after)))[0] != limits[1]:
        both = "{:,} and {:,}".format(*limits)
        yield Doubt(f"The evaluations had token limits of {both}, so both are judged at the lower.")
    if not all("system" in side.record.key_fields for side in (before, after)):
        yield Doubt("An earlier release made an evaluation, and recorded no weights or system messages.")


def _settings(side: StoredEvaluation) -> dict[str, Any]:
    sampling = {name: side.settings[name] for name in _SAMPLING}
    prompt = side.config["prompt"]
    prompts = {f"prompt.{name}": json.dumps(prompt[name] or None, sort_keys=True) for name in _PROMPTS}
    return sampling | dict.fromkeys({*side.record.refused} & {*_SAMPLING}, "the server's own") | prompts


def _about_the_problems(
    before: StoredEvaluation, after: StoredEvaluation, result: Comparison, goal: Goal
) -> Iterator[Doubt]:
    rows = len(before.responses)
    if rows - result.problems > _MANY_COPIES * rows:
        yield Doubt(
            f"Some of the test's {rows:,} rows are copies, rewordings or steps of one conversation, so it "
            f"counts as {result.problems:,}."
        )
    if seen := (own := seen_in_training(after)) | seen_in_training(before):
        who = "The model" if own == seen else "The baseline's model"
        text = f"{who} was trained on {len(seen):,} of the test's {rows:,} problems, or on copies of them."
        if len(seen) > _MOSTLY_SEEN * rows:
            yield Doubt(f"{text} Test it on others.", voids=True)
            return
        rest = judge(*pair(before, after, (key for key in before.responses if key not in seen)), goal)
        change = f"{100 * rest.accuracy_change:+z.1f} points"
        yield Doubt(
            f"{text} On the others the change is {change}, with the verdict {rest.verdict}.",
            voids=rest.verdict != "pass",
        )


def seen_in_training(evaluation: StoredEvaluation) -> set[Key]:
    """Find the problems of which training had a copy.

    The evaluation has noted those that the model's own hashes show. Rewordings take the text, which only the
    run's folder has.
    """
    noted = {*evaluation.record.trained_on}
    seen = {key for key, rows in evaluation.keyed_groups() if rows[0]["id"] in noted} if noted else set()
    copies = zip(
        evaluation.keys,
        were_trained_on([*evaluation.keys.values()], _run_that_trained(evaluation)),
        strict=True,
    )
    return seen | {key for key, copied in copies if copied}


def were_trained_on(tested: Sequence[ProblemKey], run: RunFolder | None) -> list[bool]:
    """Tell for each problem whether a run was trained on it, in any wording."""
    if not (tested and run and (trained := [*dict.fromkeys(map(ProblemKey.stored_in, run.trained_on()))])):
        return [False] * len(tested)
    if not all(problem.gold for problem in (*tested, *trained)):  # golds that only one side has cannot match
        tested, trained = ([problem._replace(gold="") for problem in side] for side in (tested, trained))
    if not (tested[0].steps and trained[0].steps):  # nor can hashes that only one side has
        tested, trained = ([ProblemKey(*problem[:3]) for problem in side] for side in (tested, trained))
    return [*shared_with(tested, trained)]


def run_that_made(model: Path) -> RunFolder | None:
    run = RunFolder(model.parent)
    return run if model in (run.model, run.master) and run.exists() else None


def _run_that_trained(evaluation: StoredEvaluation) -> RunFolder | None:
    folder = evaluation.folder.resolve()
    if (own := RunFolder(folder.parent.parent)).exists():
        later = (path for step, path in own.evaluations().items() if step)
        if folder in (own.tests / "after", *later):
            return own
    return run_that_made(Path(evaluation.config["model"]))
