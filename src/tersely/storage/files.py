"""Writes that either happen whole or leave the old state, and versioned JSON."""

import hashlib
import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from stat import S_ISDIR
from typing import Any, TextIO, TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from tersely.core.errors import InputError
from tersely.storage.migrations import FORMAT_VERSION, migrate

T = TypeVar("T")

_DRAFT = ".tersely-draft"
_appending = threading.Lock()
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def versions() -> dict[str, str]:
    return {package: version(package) for package in ("tersely", "torch", "transformers")}


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tersely", kind).expanduser()


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n"


def write_record(path: Path, *parts: object) -> None:
    """Write one JSON object with the format's version and the fields of these dataclasses or dicts."""
    record = {"format_version": FORMAT_VERSION}
    for part in parts:
        record |= _adapter(type(part)).dump_python(part, mode="json", warnings=False)
    with whole_file(path) as file:
        file.write(json.dumps(record, indent=2, allow_nan=False) + "\n")


def read_record(path: Path, kind: type[T]) -> T:
    """Read a JSON file that this or an earlier release wrote, as a value of the given type.

    Raises:
        InputError: The file is damaged, or a later release wrote it.
    """
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["format_version"] <= FORMAT_VERSION:
            return _adapter(kind).validate_python(migrate(record, path.name))  # type: ignore[no-any-return]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"'{path}' is damaged or not Tersely's. Restore it, or use another folder."
        ) from error
    raise InputError(f"'{path}' was written by a newer Tersely. Upgrade to open it.")


def read_lines(path: Path, *marks: bytes) -> Iterator[Any]:
    """Read a file of JSON lines, if there is one, and pass over any line that a kill has torn.

    With `marks`, only the lines that hold one of them are parsed, since a log may hold gigabytes.
    """
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            if line.endswith(b"\n") and (not marks or any(mark in line for mark in marks)):
                with suppress(ValueError):
                    yield json.loads(line)


def append_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Add rows to a file of JSON lines, in place of a last line that a kill left unfinished."""
    with _appending, naming(path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write("".join(map(json_line, rows)).encode(errors="replace"))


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
    if not lock_file.exists():
        return False
    try:
        with suppress(PermissionError), exclusive(lock_file, lock_file):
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
            flush(draft)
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
                flush(file)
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
            draft.iterdir(), key=lambda one: one.name.endswith(("config.json", "summary.json"))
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


def flush(path: Path) -> None:
    with naming(path), path.open("r+b") as file:
        os.fsync(file.fileno())


def _flush_folder(path: Path) -> None:
    """Flush a folder where the system can, since only then does a rename outlast a power cut."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
