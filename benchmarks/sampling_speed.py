"""Sampled tokens per second, for Tersely's sampler and for vLLM, in one run and at the same precision.

Two workloads: 8 GSM8K problems x 8 responses of at most 192 tokens, and a few problems x 8 responses of
exactly 1,024 tokens. Install vLLM in a venv of its own, and name that venv's Python.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
from common import GROUP_SIZE, MAX_TOKENS, MODEL, PROMPTS, in_own_process, read_rows
from huggingface_hub import snapshot_download

from tersely.hardware.device import Hardware
from tersely.hardware.settings import HardwareSettings
from tersely.inference.build import build_sampler
from tersely.inference.sampler import Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model

# (prompts, token limit, whether a stop token ends a response)
Workload = tuple[list[list[int]], int, bool]

PEER = """
import json, sys, time
from vllm import LLM, SamplingParams

model, dtype, size, workloads = json.loads(sys.argv[1])
engine = LLM(model, dtype=dtype, max_model_len=2048, enforce_eager=True, logprobs_mode="processed_logprobs")
rates = []
for prompts, limit, stops in workloads:
    engine.reset_prefix_cache()
    options = SamplingParams(n=size, max_tokens=limit, ignore_eos=not stops, logprobs=0, detokenize=False)
    start = time.perf_counter()
    results = engine.generate([{"prompt_token_ids": ids} for ids in prompts], options, use_tqdm=False)
    tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
    rates.append(tokens / (time.perf_counter() - start))
print("\\nRATES", json.dumps(rates))
"""


def time_tersely(model: str, workloads: list[Workload]) -> list[float]:
    chat, weights, rates = ChatFormat.load(model), load_model(model, torch.float32), []
    for prompts, limit, stops in workloads:
        own_chat = chat if stops else replace(chat, stop_ids=())
        sampler = build_sampler(weights, own_chat, SamplerSettings(), Hardware.detect(HardwareSettings()))
        requests = [Request(tuple(ids), GROUP_SIZE, limit, seed) for seed, ids in enumerate(prompts)]
        start = time.perf_counter()
        tokens = sum(len(row.token_ids) for rows in sampler.generate(requests, Sampling()) for row in rows)
        rates.append(tokens / (time.perf_counter() - start))
    return rates


def time_vllm(python: str, model: str, workloads: list[Workload]) -> list[float]:
    folder = (
        model
        if Path(model).is_dir()
        else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    dtype = str(Hardware.detect(HardwareSettings()).dtype).removeprefix("torch.")
    environment = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{torch.get_num_threads() - 1}",
    }
    command = [python, "-c", PEER, json.dumps([folder, dtype, GROUP_SIZE, workloads])]
    done = subprocess.run(command, env=environment | os.environ, stdout=subprocess.PIPE, text=True)
    if "RATES" not in done.stdout:
        sys.exit(f"vLLM failed:\n{done.stdout[-3000:]}")
    return json.loads(done.stdout.rpartition("RATES")[2].splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", required=True, help="a Python that has vLLM")
    parser.add_argument("--data", default="gsm8k", help="GSM8K, as a hub name or a file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--long-problems", type=int, default=2)
    arguments = parser.parse_args()
    chat = ChatFormat.load(arguments.model)
    prompts = [list(chat.prompt(row["prompt"]).token_ids) for row in read_rows(arguments.data, PROMPTS)]
    warm_up = (prompts, 3, False)
    workloads = [warm_up, (prompts, MAX_TOKENS, True), (prompts[: arguments.long_problems], 1024, False)]
    theirs = time_vllm(arguments.vllm_python, arguments.model, workloads)[1:]
    ours = in_own_process(time_tersely, arguments.model, workloads)[1:]

    print(f"{Hardware.detect(HardwareSettings())}, {torch.get_num_threads()} threads")
    print("| Responses | Tersely, tokens/s | vLLM, tokens/s | Ratio |\n|---|---|---|---|")
    for (own, limit, _), our, their in zip(workloads[1:], ours, theirs, strict=True):
        print(
            f"| {len(own) * GROUP_SIZE} of up to {limit} tokens | {our:.0f} | {their:.0f} | "
            f"{our / their:.2f} |"
        )
    sys.exit(ours[0] < 1.25 * theirs[0] or ours[1] < theirs[1])


if __name__ == "__main__":
    main()
