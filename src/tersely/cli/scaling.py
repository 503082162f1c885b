"""The commands for larger runs."""

import os
import shutil
import subprocess
import sys
from typing import Annotated

from typer import Context, Option

import tersely
from tersely.cli import flags, output
from tersely.config.catalogue import DEFAULT_RECIPE
from tersely.config.layers import parse_assignments
from tersely.engines.vllm.launch import is_loopback, server_command
from tersely.errors import InputError
from tersely.workflows.run_record import locate


def estimate(
    model: Annotated[str | None, flags.MODEL] = None,
    recipe: flags.Recipe = DEFAULT_RECIPE,
    profile: flags.Profile = None,
    ranks: Annotated[int, Option(help="The number of GPUs that learn.")] = 1,
    gpu_gb: Annotated[float | None, Option(help="The memory of each. By default, this machine's.")] = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Say whether a run fits in memory, without loading the model."""
    output.present(
        lambda: tersely.estimate(
            model,
            recipe=recipe,
            profile=profile,
            ranks=ranks,
            gpu_gb=gpu_gb,
            settings=parse_assignments(settings or ()),
        ),
        output.show_memory,
        as_json,
    )


def serve(
    context: Context,
    model: flags.Model,
    host: Annotated[str, Option(help="Anyone who can reach it can replace its weights.")] = "127.0.0.1",
    port: Annotated[int, Option()] = 8000,
    lora_rank: Annotated[int, Option(min=0, help="The rank of a LoRA run.")] = 0,
    nccl: Annotated[bool, Option("--nccl", help="Take weights over NCCL.")] = False,
    python: Annotated[str | None, Option(help="A Python that has vLLM, if this one does not.")] = None,
) -> None:
    """Start a vLLM server that `train` and `eval` can sample from. Other flags go to vLLM."""
    interpreter = shutil.which(python or sys.executable)
    finder = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"
    if interpreter is None or subprocess.run([interpreter, "-c", finder]).returncode:
        raise InputError(
            f"'{python or sys.executable}' has no vLLM. Install it, or name a Python with --python."
        )
    command, environment = server_command(
        interpreter, locate(model), host, port, lora_rank, nccl, context.args
    )
    if not is_loopback(host):
        print(
            "Warning: the routes that replace weights have no authentication. Keep it private.",
            file=sys.stderr,
        )
    os.execve(interpreter, command, environment)
