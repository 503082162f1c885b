"""The command line and environment of a vLLM server that a run can sample from."""

import ipaddress
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from tersely.core.errors import InputError

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM offers


def find_interpreter(python: str | None, setting: str) -> str:
    """Return the path of `python`, or of this Python if it is None.

    Raises:
        InputError: It has no vLLM. The message names `setting` as the way to choose another Python.
    """
    interpreter = shutil.which(python or sys.executable)
    finder = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"
    if interpreter is None or subprocess.run([interpreter, "-c", finder]).returncode:
        raise InputError(
            f"'{python or sys.executable}' has no vLLM. Install it, or name a Python with {setting}."
        )
    return interpreter


def server_command(
    python: str, model: str, host: str, port: int, lora_rank: int, nccl: bool, extra: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the environment that start a vLLM server for `model`.

    A `lora_rank` above 0 lets the server load adapters, and `nccl` lets it receive weights by broadcast. The
    `extra` flags come last, so they can override the others.

    Raises:
        InputError: The rank is larger than vLLM supports.
    """
    # This module is the command `vllm`, which need not be on the path beside another Python.
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", host]
    command += ["--port", str(port), "--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    needed = {"VLLM_SERVER_DEV_MODE": "1"}
    if is_loopback(host):
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if lora_rank > _LORA_RANKS[-1]:
        raise InputError(
            f"vLLM takes LoRA ranks up to {_LORA_RANKS[-1]}. Lower it, or use sampler.sync=folder."
        )
    if lora_rank:
        command += ["--enable-lora", "--max-lora-rank", str(next(r for r in _LORA_RANKS if r >= lora_rank))]
        needed["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if nccl:
        command += ["--weight-transfer-config", '{"backend": "nccl"}']
    return [*command, *extra], defaults | dict(os.environ) | needed


def is_loopback(host: str) -> bool:
    """Tell whether a host name or address can be reached only from this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
