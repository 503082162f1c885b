"""Knowing a model by its content, and not by where it lies."""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from tersely.core.errors import InputError
from tersely.core.seeds import derive_seed
from tersely.models.saved.folders import CONFIG, GENERATION, find_folder, run_of
from tersely.storage.files import cache_folder, whole_file

_DECIDING_FILES = (
    CONFIG,
    GENERATION,
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
_REMEMBERED_BYTES = 100_000_000  # a larger file takes long enough for its hash to be kept
_SHA256 = re.compile(r"[0-9a-f]{64}")


def identify(model: str) -> dict[str, str]:
    """Hash a model's `weights`, and the other `files` that decide its responses."""
    local = Path(model).is_dir()
    folder = Path(model) if local else downloaded(model)
    weights = [*folder.glob("*.safetensors")] or ([*folder.glob("*.bin")] if local else [])
    # Weights that the hub has only in another format are fetched later, so their revision stands for them.
    return {
        "weights": _hash_all(weights) if weights or local else folder.name,
        "files": _hash_all(folder / name for name in _DECIDING_FILES if (folder / name).is_file()),
    }


def check_base(base: str, weights: str | None, fix: str) -> None:
    """Refuse a base that has other weights than training started from. A run has its model in two forms."""
    run = run_of(Path(base)) if Path(base).is_dir() else None
    forms = [str(run.model), str(run.unrounded)] if run else [base]
    if weights and all(identify(form)["weights"] != weights for form in forms):
        raise InputError(f"The weights of '{base}' are not those that training started from. {fix}")


downloaded = cache(find_folder)  # each search asks the hub


def _hash_all(files: Iterable[Path]) -> str:
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256("".join(sorted(pool.map(_hash, files))).encode()).hexdigest()[:32]


def _hash(path: Path) -> str:
    path, stat = path.resolve(), path.stat()
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):  # as the hub's cache names its files
        return path.name
    # Any write moves a file's time of change, which no program can set back.
    stamp = derive_seed(str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    kept = cache_folder("hashes") / f"{stamp:x}"
    with suppress(OSError):
        return kept.read_text(encoding="utf-8")
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > _REMEMBERED_BYTES:
        with suppress(OSError):  # a cache that cannot be written only costs time
            kept.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(kept) as draft:
                draft.write(found)
    return found
