"""Build every kernel for one compute capability, with no GPU, from the arguments that its real caller passes.

Prints a JSON line for each build. Triton must not be interpreting, so this is a program of its own.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tersely.hardware.device import Hardware
from tersely.inference.builtin.cuda.attention import paged_attention
from tersely.inference.builtin.cuda.drawing import DeviceBatch, draw_and_advance
from tersely.inference.builtin.cuda.kv_cache import KVCache
from tersely.inference.builtin.cuda.layer_kernels import add_and_norm, rotate_and_cache, silu_and_multiply
from tersely.inference.settings import Sampling
from tersely.learner.cuda.fused_log_probs import Softmax, fused_log_probs

CPU, ROWS = torch.device("cpu"), 8


def build_in_place_of_launch(kernel, grid):
    def build(*arguments, **options):
        built = kernel.run(*arguments, grid=grid, warmup=True, **options)
        found = sorted(set(re.findall(r"mma\.|cp\.async|ld\.global\.v4", built.asm["ptx"])))
        row = {"kernel": built.name, "binary": built.hash, "shared": built.metadata.shared, "uses": found}
        print(json.dumps(row))

    return build


def layer(dtype, width, inner, heads, kv_heads, head_size, *, head_norms, rows=ROWS, index=0):
    cache = KVCache(SimpleNamespace(layers=28, kv_heads=kv_heads, head_size=head_size), Hardware(CPU, dtype))
    batch, qkv = (
        DeviceBatch(ROWS, 515, 8, (), CPU),
        torch.empty(rows, heads + 2 * kv_heads, head_size).to(dtype),
    )
    slots, ends = batch.places(rows)
    for delta in (None, torch.empty(rows, width, dtype=dtype)):
        add_and_norm(torch.empty(rows, width), delta, torch.empty(width), 1e-6, dtype)
    norms = torch.empty(heads + kv_heads, head_size) if head_norms else None
    rotate_and_cache(qkv, norms, tuple(torch.empty(2, rows, head_size // 2)), cache, slots, index, 1e-6)
    paged_attention(qkv, cache, index, batch.block_tables, batch.prompt_lengths, ends)
    silu_and_multiply(torch.empty(rows, 2 * inner, dtype=dtype))


def head(dtype, vocab_size, padded_size, rows=ROWS):
    draw_and_advance(torch.empty(rows, padded_size), vocab_size, DeviceBatch(ROWS, 1, 8, (), CPU), Sampling())
    hidden, weight = torch.empty(rows, 8, requires_grad=True), torch.empty(padded_size, 8, dtype=dtype)
    scores = fused_log_probs(hidden, weight, weight, torch.zeros(rows).long(), Softmax(vocab_size, 1.0, 256))
    sum(scores).sum().backward()


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    triton.JITFunction.__getitem__ = build_in_place_of_launch
    for rows, index in ((ROWS, 0), (1, 1), (ROWS, 16)):  # Qwen2.5-1.5B; Triton treats 1 and 16 apart
        layer(torch.bfloat16, 1536, 8960, 12, 2, 128, head_norms=False, rows=rows, index=index)
        head(torch.bfloat16, 151_665, 151_936, rows)
    print()
    layer(torch.float32, 4096, 12288, 32, 8, 128, head_norms=True)  # Qwen3-8B
