"""`tersely serve`, which replaces this process with a vLLM server."""

import os
import sys
from typing import Annotated

from typer import Context, Option

from tersely.api.arguments import locate
from tersely.inference.vllm.launch import find_interpreter, is_loopback, server_command


def serve(
    context: Context,
    model: Annotated[str, Option(help="A Hugging Face model's name or folder.")],
    host: Annotated[str, Option(help="The address. Whoever reaches it can replace weights.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on.")] = 8000,
    lora_rank: Annotated[int, Option(min=0, help="The rank of a LoRA run.")] = 0,
    nccl: Annotated[bool, Option("--nccl", help="Take weights over NCCL.")] = False,
    python: Annotated[str | None, Option(help="A Python that has vLLM, if this one does not.")] = None,
) -> None:
    """Start a vLLM server that `train` and `eval` can sample from. Other flags go to vLLM."""
    interpreter = find_interpreter(python, "--python")
    command, variables = server_command(interpreter, locate(model), host, port, lora_rank, nccl, context.args)
    if not is_loopback(host):
        warning = "Warning: the routes that replace weights have no authentication. Keep it private."
        print(warning, file=sys.stderr)
    os.execve(interpreter, command, variables)
