"""Reading tensors that FSDP has sharded by rows. Each function also works on a tensor that is not sharded."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor

from tersely.models.saved.entries import LazyTensor


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. Every rank must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> tuple[Tensor, slice]:
    """Return this rank's shard of a tensor, and the rows of the whole that it holds."""
    if not isinstance(tensor, DTensor):
        return tensor, slice(0, len(tensor))
    local, mesh = tensor.to_local(), tensor.device_mesh
    start = min(mesh.get_local_rank() * math.ceil(len(tensor) / mesh.size()), len(tensor))
    return local, slice(start, start + len(local))


def read_own_rows(pieces: Sequence[LazyTensor], target: Tensor) -> Tensor:
    """Fill this rank's shard from saved pieces that make up the tensor in order. No other rows are read."""
    (local, wanted), start = own_rows(target), 0
    for piece in pieces:
        end = start + piece.shape[0]
        if (first := max(start, wanted.start)) < (last := min(end, wanted.stop)):
            local[first - wanted.start : last - wanted.start] = piece.read(slice(first - start, last - start))
        start = end
    if start != len(target):
        raise IndexError(f"it holds {start} of the {len(target)} rows of '{pieces[0].name}'")
    return target
