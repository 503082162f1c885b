"""Which of an evaluation's problems its model was trained on."""

from pathlib import Path

from tersely.data.near_duplicates import Wording, shared_with
from tersely.evaluation.stored import Key, StoredEvaluation
from tersely.storage.run_folder import RunFolder


def seen_in_training(evaluation: StoredEvaluation) -> set[Key]:
    """Find the problems of which training had a copy. Only a model in its run folder says what that was."""
    run = _run_that_trained(evaluation)
    if not (run and (trained := [Wording(*problem) for problem in run.trained_on()])):
        return set()
    if evaluation.result.measure == "agreement":  # its problems have no gold to match
        trained = [problem._replace(gold="") for problem in trained]
    elif evaluation.is_maths:  # and these no context
        trained = [problem._replace(context="") for problem in trained]
    tested = [Wording(*key[:3]) for key in evaluation.means]
    seen = shared_with(tested, trained)
    if any(not problem.gold for problem in trained):
        blind = shared_with([problem._replace(gold="") for problem in tested], trained)
        seen = [either or other for either, other in zip(seen, blind, strict=True)]
    return {key for key, shared in zip(evaluation.means, seen, strict=True) if shared}


def _run_that_trained(evaluation: StoredEvaluation) -> RunFolder | None:
    folder = evaluation.folder.resolve()
    if (own := RunFolder(folder.parent.parent)).exists():
        later = (path for step, path in own.evaluations().items() if step)
        if folder in (own.tests / "after", *later):
            return own
    model = Path(evaluation.record["config"].get("model", ""))
    run = RunFolder(model.parent)
    return run if model in (run.model, run.master) and run.exists() else None
