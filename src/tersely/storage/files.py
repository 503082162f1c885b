"""Writes that either happen whole or leave the old state, and versioned JSON."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from stat import S_ISDIR
from typing import Any, TextIO

from filelock import FileLock, Timeout

from tersely.core.errors import InputError
from tersely.storage.migrations import FORMAT_VERSION, migrate

_DRAFT = ".tersely-draft"


def versions() -> dict[str, str]:
    return {package: version(package) for package in ("tersely", "torch", "transformers")}


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tersely", kind).expanduser()


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n"


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    with whole_file(path) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, allow_nan=False) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """Read a record of this or any earlier release, in the present format."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["format_version"] <= FORMAT_VERSION:
            return migrate(record)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"'{path}' is damaged or not Tersely's. Restore it, or use another folder."
        ) from error
    raise InputError(f"'{path}' was written by a newer Tersely. Upgrade to open it.")


def whole_lines(path: Path) -> list[bytes]:
    """Read a file that grows by lines, and cut off a last one that a kill left unfinished."""
    if not path.exists():
        return []
    *lines, torn = path.read_bytes().split(b"\n")
    if torn:
        os.truncate(path, path.stat().st_size - len(torn))
    return lines


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the file's name to an error such as a full disk's, which comes without one."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def disk_bytes(folders: Iterable[Path]) -> int:
    """Add up the sizes of the files in these folders. Hard links to one file count once."""
    sizes = {}
    for file in (file for folder in folders for file in folder.rglob("*")):
        with suppress(OSError):  # a run that is going on may delete it meanwhile
            found = file.lstat()
            sizes[found.st_dev, found.st_ino] = found.st_size * (not S_ISDIR(found.st_mode))
    return sum(sizes.values())


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written to, before the work and not after it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to '{folder}': '{existing}' is not a writable folder. Change --out.")


def check_unused(folder: Path) -> None:
    check_writable(folder)
    if folder.exists() and any(_DRAFT not in entry.name for entry in folder.iterdir()):
        raise InputError(f"'{folder}' is not empty. Choose another --out, or delete it first.")


@contextmanager
def exclusive(lock_file: Path, guarded: Path) -> Iterator[None]:
    lock = FileLock(lock_file.resolve(), is_singleton=True)  # so that its holder may take it again
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is using '{guarded}'. Wait for it, or change --out.") from None
    try:
        yield
    finally:
        lock.release()


def is_locked(lock_file: Path) -> bool:
    """Tell whether another process holds a lock. A folder that cannot be written to is in no use."""
    try:
        with (
            suppress(PermissionError),
            exclusive(lock_file, lock_file) if lock_file.exists() else nullcontext(),
        ):
            pass
    except InputError:
        return True
    return False


@contextmanager
def whole_file(path: Path) -> Iterator[TextIO]:
    """Yield a draft file that takes the place of `path` once the block has filled it."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with naming(path):
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                yield file
            _flush(draft)
        draft.replace(path)
        _flush_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder that takes the place of `path` once the block has filled it."""
    path = path.resolve()
    draft, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("draft", "old"))
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        with naming(path):
            yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                _flush(file)
        _flush_folder(draft)
        if path.exists():
            path.rename(old)
        draft.rename(path)
        _flush_folder(path.parent)
    finally:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def filled_folder(path: Path) -> Iterator[Path]:
    """Yield a draft whose files move into the user's folder once the block has written them all.

    The folder itself stays, with its mode and with whatever has arrived in it meanwhile. A file that is in
    the way is renamed.
    """
    created, draft = not path.exists(), path / _DRAFT
    try:
        with whole_folder(draft) as unfinished:
            yield unfinished
        # A model or a summary counts as whole once its config or summary.json is there.
        for file in sorted(
            draft.iterdir(), key=lambda file: file.name.endswith(("config.json", "summary.json"))
        ):
            if (target := path / file.name).exists():
                target.rename(target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.kept"))
            file.rename(target)
        _flush_folder(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if created and not any(path.iterdir()):
            path.rmdir()


@contextmanager
def scratch_folder(parent: Path, run: Path) -> Iterator[Path]:
    """Yield a folder that ends with the run. It is named by the run, so a resume clears what a kill left."""
    folder = parent.resolve() / f".sync-{hashlib.sha256(bytes(run.resolve())).hexdigest()[:8]}"
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def link_folder(source: Path, path: Path) -> None:
    """Copy a folder whole or not at all, by hard links."""
    with whole_folder(path) as draft:
        link_files(source, draft)


def link_files(source: Path, folder: Path) -> None:
    """Copy a folder's files by hard links, which take no space, where the file system has them."""

    def link(original: str, copy: str) -> None:
        try:
            os.link(original, copy)
        except OSError:
            shutil.copy2(original, copy)

    shutil.copytree(source, folder, copy_function=link, dirs_exist_ok=True)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _flush_folder(path: Path) -> None:
    """Flush a folder where the system can, since only then does a rename outlast a power cut."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
