"""Starting a run or a pipeline, on one rank or under torchrun."""

from tersely.config.schema import Goal, Pipeline, Price, SftConfig, TrainConfig
from tersely.hardware.ranks import Ranks, drive
from tersely.reporting.page import write_report
from tersely.storage.run_folder import RunFolder
from tersely.trainer.pipeline import run_pipeline
from tersely.trainer.run import train_run
from tersely.trainer.setup.disk import check_disk
from tersely.trainer.setup.preparation import prepare_run, read_data
from tersely.trainer.setup.run_record import check_folder
from tersely.trainer.setup.token_limit import with_measured_limit


def launch(config: TrainConfig | SftConfig | Pipeline, folder: RunFolder, *, resume: bool) -> None:
    """Train on rank 0, with any other ranks serving it, and write the report."""
    first = next(iter(config.stages.values())) if isinstance(config, Pipeline) else config

    def on_rank_zero(ranks: Ranks | None) -> None:
        earlier = check_folder(folder, resume=resume)
        if isinstance(config, Pipeline):
            run_pipeline(config, folder, ranks, resume=resume)
        else:
            prepared = prepare_run(config, read_data(config, earlier), folder.votes)
            check_disk([prepared], folder)
            with folder.locked():
                train_run(with_measured_limit(prepared, folder, None), folder, ranks, resume=resume)
        if first.report:
            write_report([folder.path], folder.report, Goal(), Price())

    drive(on_rank_zero, first.hardware)
