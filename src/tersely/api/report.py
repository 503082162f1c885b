"""`tersely report`."""

from collections.abc import Sequence
from pathlib import Path

from tersely.config.layers import given
from tersely.config.schema import Goal, Price
from tersely.errors import InputError
from tersely.progress import show_messages
from tersely.storage.files import check_writable


def report(
    *folders: str | Path,
    out: str | Path | None = None,
    cut: float | None = None,
    max_loss: float | None = None,
    price_per_mtok: float | None = None,
    requests_per_day: float | None = None,
    intended: Sequence[str] = (),
) -> Path:
    """Write one HTML file about runs and evaluations. It opens offline.

    Each evaluation is judged against the first one that has the same problems. The goal applies where no
    verdict is stored. The arguments that are not listed here are those of `shorten`.

    Args:
        folders: The folders of runs and evaluations.
        out: The file to write. If you leave it out, it is report.html, inside a single folder or else here.
        intended: A setting, such as `temperature`, that is meant to differ although the model does too.

    Example:
        >>> path = tersely.report("evals/before", "runs/dler")
    """
    from tersely.reporting.page import is_report, write_report

    show_messages()
    if not folders:
        raise InputError("There is nothing to report on. Name a run's or an evaluation's folder.")
    paths = list(dict.fromkeys(map(Path, folders)))
    file = Path(out) if out else (paths[0] if len(paths) == 1 else Path()) / "report.html"
    if file.is_dir() or (file.exists() and file.stat().st_size and not is_report(file)):
        raise InputError(f"'{file}' exists and is no report of Tersely's. Give --out another name.")
    if paths[0].is_dir():
        check_writable(file.parent)
    price = Price.parse(given(per_mtok=price_per_mtok, requests_per_day=requests_per_day))
    write_report(paths, file, Goal.parse(given(cut=cut, max_loss=max_loss)), price, intended)
    return file
