"""A vLLM server that a job starts for itself, on its own device, and that ends with it."""

import logging
import math
import os
import signal
import socket
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from tersely.core.errors import ServiceError
from tersely.hardware.device import Hardware
from tersely.hardware.memory import available_gb, release_memory
from tersely.hardware.settings import CPU_CACHE_GB, GB
from tersely.inference.http import RequestError
from tersely.inference.sampler import Completion, OnDone, Request, Sampler
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.inference.vllm.launch import find_interpreter, server_command
from tersely.inference.vllm.server import Server

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_FREE_SHARE = 0.85
_CAN_SLEEP = ("cuda",)
_POLL_SECONDS, _STOP_SECONDS = 0.5, 20
# This shell runs the server, and kills the server's process group when its own standard input closes. That
# happens however our process ends, even if it is killed, so no server is left behind.
_TETHERED = ["/bin/sh", "-c", 'exec 3<&0; (read _ <&3; kill 0) & exec "$@" 3<&- </dev/null', "sh"]


class ManagedServer(Server):
    """Starts vLLM on a free loopback port. It stops on `close`, or when nothing refers to it any more.

    Args:
        model: The folder or hub name of the model to serve.
        settings: The Python, the flags and the time limits to use.
        hardware: The device and the precision.
        gb: The server's memory, weights included. By default it takes most of what is free.
        lora_rank: The rank of the adapters that it must be able to load, or 0.
        sleeps: Whether it gives its memory back to a learner outside `awake`.
        log_file: Where its output goes. By default that is a temporary file.

    Raises:
        InputError: The Python has no vLLM.
        ServiceError: The server ends, or does not start in time.
    """

    def __init__(
        self,
        model: str,
        settings: SamplerSettings,
        hardware: Hardware,
        *,
        gb: float | None = None,
        lora_rank: int = 0,
        sleeps: bool = False,
        log_file: Path | None = None,
    ) -> None:
        self._device = hardware.device
        self._sleeps = sleeps and hardware.device.type in _CAN_SLEEP
        with socket.create_server((_HOST, 0)) as free:
            port = free.getsockname()[1]
        flags = ["--dtype", str(hardware.dtype).removeprefix("torch."), "--max-num-seqs", str(settings.rows)]
        flags += ["--max-model-len", "auto", *["--enable-sleep-mode"] * self._sleeps]
        memory_flags, variables = _memory(hardware.device, gb, settings)
        flags += [*memory_flags, *settings.vllm_args]
        python = find_interpreter(settings.vllm_python, "sampler.vllm_python")
        command, environment = server_command(python, model, _HOST, port, lora_rank, nccl=False, extra=flags)
        with log_file.open("ab") if log_file else _temporary_log() as output:
            self._log_file = Path(output.name)
            log.info(f"Starting vLLM. Its log is '{self._log_file}'.")
            self._process = subprocess.Popen(
                [*_TETHERED, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment | variables,
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _stop, self._process)
        try:
            self._wait_until_started(port, settings.wait)
            super().__init__(f"http://{_HOST}:{port}", settings)
        except BaseException:
            self.close()
            raise
        self._asleep = False

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Wake the server for the block. Asleep, it keeps its weights in main memory and has no KV cache."""
        if self._asleep:
            release_memory(self._device)
            self._command("/wake_up")
            self._asleep = False
        yield
        if self._sleeps:
            self._command("/sleep?level=1")
            self._asleep = True

    def wait_until_up(self, cause: RequestError) -> None:
        """Give up at once on a server that has ended, since nobody else would start it again."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_SECONDS)
        self._check_running("Go on with --resume")
        super().wait_until_up(cause)

    def _command(self, route: str) -> None:
        try:
            self.post(route, parse=False)
        except RequestError as error:
            raise ServiceError(
                f"vLLM failed on {route} ({error}); see '{self._log_file}'. Go on with --resume, and a lower "
                "sampler.cache_gb if it ran out of memory."
            ) from error

    def _wait_until_started(self, port: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._check_running("Change sampler.vllm_args, or use sampler.engine=builtin")
            with suppress(OSError), socket.create_connection((_HOST, port), _POLL_SECONDS):
                return
            time.sleep(_POLL_SECONDS)
        raise ServiceError(
            f"vLLM did not start in {seconds:g} s; see '{self._log_file}'. Raise sampler.wait."
        )

    def _check_running(self, fix: str) -> None:
        """If the server has ended, raise an error with the last error in its log and the advice `fix`."""
        if self._process.poll() is not None:
            lines = reversed(self._log_file.read_text(errors="replace").splitlines())
            cause = next((line for line in lines if "Error" in line and "See root cause" not in line), "")
            raise ServiceError(f"vLLM has ended ({cause.strip()[-300:]}); see '{self._log_file}'. {fix}.")


class TakingTurns:
    """Wraps a sampler so that its server is awake only while it samples or receives weights."""

    def __init__(self, sampler: Sampler, server: ManagedServer) -> None:
        self._sampler = sampler
        self._server = server

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        with self._server.awake():
            return self._sampler.generate(requests, sampling, on_done)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        with self._server.awake():
            self._sampler.load_weights(weights)


def _memory(
    device: torch.device, gb: float | None, settings: SamplerSettings
) -> tuple[list[str], dict[str, str]]:
    """Give the flags and variables that put the server on this device, within its memory."""
    if device.type != "cuda":
        return [], {"VLLM_CPU_KVCACHE_SPACE": str(math.ceil(settings.cache_gb or CPU_CACHE_GB))}
    free, total = available_gb(device), torch.cuda.get_device_properties(device).total_memory / GB
    share = min(gb or _FREE_SHARE * free, 0.95 * free) / total
    index, visible = device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    own = visible.split(",")[index] if visible else str(index)
    return ["--gpu-memory-utilization", f"{share:.3f}"], {"CUDA_VISIBLE_DEVICES": own}


def _temporary_log() -> IO[bytes]:
    return tempfile.NamedTemporaryFile(prefix="tersely-vllm-", suffix=".log", delete=False)


def _stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError, PermissionError):  # a worker may outlive the server, and hold the GPU
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
