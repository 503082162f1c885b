"""Which of an evaluation's problems its model was trained on."""

from pathlib import Path

from tersely.data.near_duplicates import shared_with
from tersely.data.wording import Wording
from tersely.evaluation.stored import Key, StoredEvaluation
from tersely.storage.run_folder import RunFolder


def seen_in_training(evaluation: StoredEvaluation) -> set[Key]:
    """Find the problems of which training had a copy.

    The evaluation has noted those that the model's own hashes show. Rewordings take the text, which only the
    run's folder has.
    """
    noted = {*evaluation.record.get("trained_on", ())}
    seen = {key for key, rows in evaluation.keyed_groups() if rows[0]["id"] in noted} if noted else set()
    run = _run_that_trained(evaluation)
    if not (run and (trained := [*dict.fromkeys(map(Wording.stored_in, run.trained_on()))])):
        return seen
    tested = [*evaluation.wordings.values()]
    if not all(problem.gold for problem in (*tested, *trained)):  # golds that only one side has cannot match
        tested, trained = ([problem._replace(gold="") for problem in side] for side in (tested, trained))
    if not (tested[0].steps and trained[0].steps):  # nor can what an earlier release did not record
        tested, trained = ([Wording(*problem[:3]) for problem in side] for side in (tested, trained))
    copies = zip(evaluation.wordings, shared_with(tested, trained), strict=True)
    return seen | {key for key, copied in copies if copied}


def _run_that_trained(evaluation: StoredEvaluation) -> RunFolder | None:
    folder = evaluation.folder.resolve()
    if (own := RunFolder(folder.parent.parent)).exists():
        later = (path for step, path in own.evaluations().items() if step)
        if folder in (own.tests / "after", *later):
            return own
    model = Path(evaluation.record["config"].get("model", ""))
    run = RunFolder(model.parent)
    return run if model in (run.model, run.master) and run.exists() else None
