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
    tested = [*evaluation.wordings.values()]
    if not all(problem.gold for problem in (*tested, *trained)):  # golds that only one side has cannot match
        tested, trained = ([problem._replace(gold="") for problem in side] for side in (tested, trained))
    return {key for key, seen in zip(evaluation.wordings, shared_with(tested, trained), strict=True) if seen}


def _run_that_trained(evaluation: StoredEvaluation) -> RunFolder | None:
    folder = evaluation.folder.resolve()
    if (own := RunFolder(folder.parent.parent)).exists():
        later = (path for step, path in own.evaluations().items() if step)
        if folder in (own.tests / "after", *later):
            return own
    model = Path(evaluation.record["config"].get("model", ""))
    run = RunFolder(model.parent)
    return run if model in (run.model, run.master) and run.exists() else None
