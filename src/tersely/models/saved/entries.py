"""Writing safetensors files, and reading their tensors in pieces so that none has to be in memory whole."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tersely.core.errors import InputError, first_line

_PIECE_ENTRIES = 1 << 22


class LazyTensor(Protocol):
    """A tensor that is read only when asked for."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def floating(self) -> bool: ...

    def read(self, rows: slice = ...) -> Tensor: ...


@dataclass(frozen=True)
class Entry:
    """One tensor in a safetensors file. Its `dtype` is spelt as the file spells it, such as BF16."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def floating(self) -> bool:
        return self.dtype.startswith(("F", "BF"))

    def read(self, rows: slice = slice(None)) -> Tensor:
        # A file's pages count as this process's memory while it is open, so it is opened for each piece.
        with safe_open(self.file, "pt") as file:
            piece: Tensor = file.get_slice(self.name)[rows] if self.shape else file.get_tensor(self.name)
            return piece.clone()


def pieces(shape: Sequence[int]) -> Iterator[slice]:
    """Divide a tensor into ranges of rows that are small enough to read at once."""
    rows = max(1, _PIECE_ENTRIES // max(1, math.prod(shape[1:])))
    return (slice(start, start + rows) for start in range(0, shape[0] if shape else 1, rows))


def list_entries(path: Path) -> list[Entry]:
    """List a safetensors file's tensors without loading them. Raise `InputError` if it is unreadable."""
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [
                Entry(path, name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()
            ]
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read '{path}': {first_line(error)}. Save the model again, as safetensors."
        ) from error


def write_entries(tensors: dict[str, Tensor], path: Path, what: str) -> None:
    """Write tensors to a safetensors file. `what` names them in an error message.

    The file gets the usual permissions. Safetensors would make it private, and a server may run as another
    user.
    """
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Cannot write {what} to '{path.parent.parent}': {first_line(error)}.") from error
    path.chmod(usual_mode)
