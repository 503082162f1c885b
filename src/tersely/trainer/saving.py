"""A run's trained model: the unrounded weights, the rounded model to serve, and its card."""

from pathlib import Path

import torch

from tersely.core.errors import InputError
from tersely.learner.learner import Trainable
from tersely.models.chat_format import ChatFormat
from tersely.models.saved.adapter import export_adapter
from tersely.models.saved.card import write_card
from tersely.models.saved.identity import check_base
from tersely.models.saved.model import SavedModel, check_match
from tersely.models.saved.original import open_original
from tersely.models.saved.settings import Dtype
from tersely.models.saved.writer import Weights, choose_dtype, declared_stop_ids, write_model
from tersely.reporting.model_card import describe_model
from tersely.storage.files import filled_folder, link_folder, read_record, whole_folder
from tersely.storage.provenance import Provenance
from tersely.storage.run_folder import RunFolder
from tersely.tasks.keys import ProblemKey, marks_left_by


def save_unrounded(learner: Trainable, original: SavedModel, chat: ChatFormat, path: Path) -> None:
    """Write the learner's weights in fp32, which merges and later stages work from."""
    with whole_folder(path) as draft:
        write_model(original, Weights.of(learner.weights()), torch.float32, draft, chat.stop_ids)


def publish(unrounded: Path, original: SavedModel, dtype: Dtype, run: RunFolder) -> None:
    """Make those weights the run's own, and round them into its model."""
    if unrounded != run.master:
        link_folder(unrounded, run.master)
    if (chosen := choose_dtype(dtype, original)) == torch.float32:
        link_folder(run.master, run.model)
    else:
        master = SavedModel(run.master)
        with whole_folder(run.model) as draft:
            write_model(master, Weights.of(master), chosen, draft)
    write_run_card(run, run.model, original.folder)


def write_run_card(run: RunFolder, folder: Path, original: Path, relation: str = "finetune") -> None:
    """Write a model's card and its provenance."""
    write_card(folder, run.configs()[0]["model"], original, relation, describe_model(run))
    marks = marks_left_by([*dict.fromkeys(map(ProblemKey.stored_in, run.trained_on()))])
    provenance = Provenance(_base_weights(run), frozenset(marks)).after(Provenance.read(original))
    for model in (folder, run.unrounded) if folder == run.model else (folder,):
        provenance.write(model)


def _base_weights(run: RunFolder) -> str | None:
    """Give the hash of the weights that a run started from. An earlier release did not record it."""
    weights: str | None = ((run.stages() or [run])[0].record() or {}).get("model", {}).get("weights")
    return weights


def export_run(run: RunFolder, out: Path, dtype: Dtype, *, adapter: bool) -> torch.dtype:
    """Write a run's model like its original, or as an adapter to it. Returns the dtype that it has."""
    if not run.exists():
        raise InputError(f"'{run.path}' is not a run folder: it has no run.json. Give the --out of a run.")
    if not run.unrounded.exists():
        raise InputError(f"The run in '{run.path}' has no model yet. Finish it with --resume.")
    name, trained = run.configs()[0]["model"], SavedModel(run.unrounded)
    rank = _adapter_rank(run) if adapter else 0
    try:
        original = open_original(name)
        check_match(original, trained, fix := "Put the model that the run started from back in its place.")
        check_base(name, _base_weights(run), fix)
    except InputError as error:
        if adapter or not run.master.exists():
            raise InputError(f"The export needs the run's original, '{name}'. {error}") from error
        original = SavedModel(run.model)  # it has all the original's files
    chosen = torch.float32 if adapter and dtype == "auto" else choose_dtype(dtype, original)
    with filled_folder(out) as draft:
        if adapter:
            export_adapter(original, trained, rank, chosen, draft, name)
        else:
            write_model(original, Weights.of(trained), chosen, draft, declared_stop_ids(trained.folder))
        write_run_card(run, draft, original.folder, "adapter" if adapter else "finetune")
    return chosen


def _adapter_rank(run: RunFolder) -> int:
    """Add up the ranks of the run's stages, each of which merged an adapter of its own."""
    ranks: list[int] = [config["learner"]["lora_rank"] for config in run.configs()]
    if not all(ranks):
        raise InputError(
            "This run trained all weights, so it has no adapter. Export it without --adapter, or train with "
            "--set learner.lora_rank=16."
        )
    if run.configs()[0].get("start_from"):
        raise InputError(
            "This run goes on from another's model, so it has no adapter to the original. Drop --adapter."
        )
    if run.search.exists() and read_record(run.search)["chosen"]["merged"]:
        raise InputError(
            "This run chose a selective merge, which no adapter can express. Export it without --adapter."
        )
    return sum(ranks)
