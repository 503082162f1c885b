"""The ways in which the learner's weights reach a vLLM server.

Each keeps the weights that it last published, so that a server that restarts can get them again.
"""

import shutil
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import torch
from torch import Tensor

from tersely.core.errors import InputError
from tersely.inference.http import RequestError
from tersely.inference.vllm.server import Server
from tersely.learner.learner import Trainable
from tersely.models.saved.adapter import write_adapter
from tersely.models.saved.model import SavedModel
from tersely.models.saved.writer import Weights, saved_tensors, write_weights

TAG = "tersely-"  # begins the name of each published version of the weights


class WeightSync(Protocol):
    """A weight sync carries the learner's weights to vLLM servers."""

    def publish(self, tag: str) -> None:
        """Take a copy of the learner's present weights."""

    def deliver(self, server: Server, *, fresh: bool) -> None:
        """Send the published weights. A `fresh` server has had nothing from this sync since it started."""


class FixedModel:
    """A weight sync for weights that never change. A server loads them from their folder or the hub."""

    def __init__(self, model: str) -> None:
        self._model = model

    def publish(self, tag: str) -> None:
        pass

    def deliver(self, server: Server, *, fresh: bool) -> None:
        server.model = server.base["id"]
        started_with_it = server.base.get("root") == self._model and not server.version().startswith(TAG)
        if fresh and not started_with_it:
            server.reload(self._model)


class FolderSync:
    """Writes all weights to a folder that the servers reload."""

    def __init__(self, learner: Trainable, original: SavedModel, folder: Path) -> None:
        self._learner = learner
        self._original = original
        self._parent = folder
        self._folder = folder

    def publish(self, tag: str) -> None:
        """Write the weights under a new name, so that no cache on the way can serve the old files."""
        for old in self._parent.glob(f"{TAG}*"):
            shutil.rmtree(old)
        self._folder = self._parent / tag
        self._folder.mkdir(parents=True)
        self._write()

    def deliver(self, server: Server, *, fresh: bool) -> None:
        server.reload(str(self._folder))

    def _write(self) -> None:
        learner = self._learner
        write_weights(self._original, Weights.of(learner.weights()), learner.hardware.dtype, self._folder)


class LoraSync(FolderSync):
    """Writes only the LoRA adapter, which the servers load beside the base model."""

    def __init__(self, learner: Trainable, original: SavedModel, folder: Path, base: str) -> None:
        super().__init__(learner, original, folder)
        self._base = FixedModel(base)

    def deliver(self, server: Server, *, fresh: bool) -> None:
        self._base.deliver(server, fresh=fresh)
        for loaded in server.get("/v1/models")["data"]:
            if loaded["id"].startswith(TAG):
                server.post("/v1/unload_lora_adapter", {"lora_name": loaded["id"]}, parse=False)
        name = self._folder.name
        server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder)}, parse=False)
        server.model = name

    def _write(self) -> None:
        adapters = {self._original.saved_layer(name): one for name, one in self._learner.adapters().items()}
        write_adapter(adapters, self._folder, str(self._original.folder))


class NcclSync:
    """Broadcasts from rank 0's GPU, over one communicator for each server. It needs vLLM importable here."""

    def __init__(self, learner: Trainable, original: SavedModel) -> None:
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init
        except ImportError as error:
            raise InputError(
                "sampler.sync=nccl uses vLLM's own communicator. Install the servers' vLLM here, or use "
                "`folder`."
            ) from error
        self._open = trainer_init
        self._learner = learner
        self._original = original
        self._tensors: dict[str, Tensor] = {}
        self._communicators: dict[Server, Any] = {}

    def publish(self, tag: str) -> None:
        self._tensors.clear()  # first, so that two copies of the model are never held at once
        weights = Weights.of(self._learner.weights())
        self._tensors.update(saved_tensors(self._original, weights, self._learner.hardware.dtype))

    def deliver(self, server: Server, *, fresh: bool) -> None:
        device = self._learner.hardware.device
        update = {
            "names": list(self._tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in self._tensors.values()],
            "shapes": [list(tensor.shape) for tensor in self._tensors.values()],
        }

        def broadcast() -> None:
            for tensor in self._tensors.values():
                self._communicators[server].broadcast(tensor.to(device), src=0)
                if device.type == "cuda":  # or the copies would pile up on the GPU
                    torch.cuda.synchronize(device)

        if fresh:
            self._connect(server)
        server.post("/start_weight_update")
        _together(broadcast, lambda: server.post("/update_weights", {"update_info": update}), device)
        server.post("/finish_weight_update", {})

    def _connect(self, server: Server) -> None:
        size = server.get("/get_world_size")["world_size"]
        meeting = {**_meeting_point(server.url), "world_size": 1 + size}
        self._communicators[server] = _together(
            lambda: self._open(meeting),
            lambda: server.post("/init_weight_transfer_engine", {"init_info": meeting | {"rank_offset": 1}}),
            self._learner.hardware.device,
        )


def _together(own: Callable[[], Any], theirs: Callable[[], Any], device: torch.device) -> Any:
    """Run our side and the server's side of a collective at the same time, and return our result.

    Our side runs in a thread, so that a failure of the server is raised at once and does not leave us
    waiting.
    """
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            outcome.set_result(own())
        except Exception as error:
            outcome.set_exception(RequestError(f"NCCL: {error}"))

    threading.Thread(target=run, daemon=True).start()
    theirs()
    return outcome.result()


def _meeting_point(url: str) -> dict[str, Any]:
    """Find this machine's address on the route to the server, and a free port."""
    target = urlsplit(url)
    with socket.create_connection((target.hostname, target.port or 80), timeout=10) as connection:
        address = connection.getsockname()[0]
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as free:
        return {"master_address": address, "master_port": free.getsockname()[1]}
