"""A whole step on one GPU: the CUDA path beside the plain path, TRL and the card's own limits.

The model is random, in the shape of Qwen2.5-1.5B, so no network is needed. A step samples 16 x 8 responses
and updates all weights once, with no KL. Each trainer has a process of its own and first takes a short step
to warm up. Whatever has not finished after `--minutes` is left out. It exits with 1 on a missed target.
"""

import argparse
import importlib.util
import json
import multiprocessing
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import in_own_process
from gpu_workload import TRL_MODES, Workload, run_tersely, run_trl, write_inputs

from tersely.models.shape import ModelShape

Steps = dict[str, dict[str, Any]]  # a trainer's metrics, by workload

PHASES = {"Sampling": "seconds_sampling", "Update": "seconds_learning", "Whole step": "seconds"}
TIMES_TRL, TIMES_TRL_WITH_VLLM, SHARE_OF_BANDWIDTH, SHARE_OF_MATMUL = 5, 1.5, 0.6, 0.4


def measure_limits(device: str) -> tuple[float, float]:
    """Measure the bytes that the device moves in a second, and its bf16 operations in a second."""
    side = 8192 if device == "cuda" else 512
    square, block = (torch.randn(rows, side, device=device).bfloat16() for rows in (side, 8 * side))

    def rate(work: Any) -> float:
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            float([work()[0, 0].clone() for _ in range(20)][-1])
            seconds.append(time.perf_counter() - start)
        return 20 / min(seconds)

    return 2 * block.nbytes * rate(block.clone), 2 * side**3 * rate(lambda: square @ square.T)


def run_until(deadline: float, trainer: Any, out: Path) -> Steps:
    """Run a trainer, and read the steps that it finished in time."""
    if (seconds := deadline - time.monotonic()) > 0:
        process = multiprocessing.get_context("spawn").Process(target=trainer, args=(out,))
        process.start()
        process.join(seconds)
        process.kill()
        process.join()
    file = out / "metrics.jsonl"
    rows = file.read_text().splitlines()[1:] if file.exists() else []
    return dict(zip(("even", "ragged"), map(json.loads, rows), strict=False))


def limit_seconds(work: Workload, name: str, bandwidth: float, operations: float) -> dict[str, float]:
    """Decoding must read the weights once a step and each response's KV cache once a token."""
    shape, lengths = ModelShape.load(work.model), work.lengths(name) * work.group_size
    token_bytes = 4 * shape.layers * shape.kv_heads * shape.head_size
    cached = sum(length * (work.prompt_tokens + length / 2) for length in lengths)
    sampling = (2 * shape.weights * max(lengths) + token_bytes * cached) / bandwidth
    update = 6 * shape.weights * sum(lengths) / operations
    seconds = dict(zip(PHASES.values(), (sampling, update, sampling + update), strict=True))
    return seconds | {"sampled_tokens": sum(lengths)}


def speed(step: dict[str, Any], phase: str = "seconds") -> float:
    return step["sampled_tokens"] / step[phase]


def print_table(title: str, steps: dict[str, dict[str, Any] | None]) -> None:
    print(f"\n{title}, in tokens/s\n\n| Trainer | {' | '.join(PHASES)} |\n|---|---|---|---|")
    for name, step in steps.items():
        cells = (f"{speed(step, phase):,.0f}" if step else "not measured" for phase in PHASES.values())
        print(f"| {name} | {' | '.join(cells)} |")


def meets_targets(steps: dict[str, dict[str, Any] | None]) -> bool:
    ours, limits = steps["CUDA path"], steps["The card's limit"]
    if not ours or not limits:
        return False
    shares = {phase: speed(ours, phase) / speed(limits, phase) for phase in PHASES.values()}
    found = {
        "Decoding, as a share of the bandwidth limit": (shares["seconds_sampling"], SHARE_OF_BANDWIDTH),
        "The update, as a share of the matmul limit": (shares["seconds_learning"], SHARE_OF_MATMUL),
    }
    for words, vllm, target in (("without", False, TIMES_TRL), ("with", True, TIMES_TRL_WITH_VLLM)):
        peers = [s for name, s in steps.items() if s and name.startswith("TRL") and ("vLLM" in name) == vllm]
        if peers:
            found[f"A whole step, in times TRL {words} vLLM"] = speed(ours) / max(map(speed, peers)), target
    print(
        "",
        *(f"{what}: {own:.2f}. The target is {target}." for what, (own, target) in found.items()),
        sep="\n",
    )
    return all(own >= target for own, target in found.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--minutes", type=float, default=5.0)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tries the script")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    deadline = time.monotonic() + 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder), arguments.device, arguments.prompts, arguments.max_tokens)
        in_own_process(write_inputs, work, arguments.layers)
        bandwidth, operations = in_own_process(measure_limits, work.device)
        modes = [mode for mode in TRL_MODES if "vLLM" not in mode or importlib.util.find_spec("vllm")]
        trainers = {"CUDA path": partial(run_tersely, work, "cuda")}
        trainers |= {f"TRL, {mode}": partial(run_trl, work, mode) for mode in modes}
        trainers["Plain path"] = partial(run_tersely, work, "plain")
        results = {
            name: run_until(deadline, trainer, work.folder / name) for name, trainer in trainers.items()
        }
        limits = {name: limit_seconds(work, name, bandwidth, operations) for name in ("even", "ragged")}
    results["The card's limit"] = limits
    even, ragged = ({trainer: steps.get(name) for trainer, steps in results.items()} for name in limits)
    card = torch.cuda.get_device_name() if work.device == "cuda" else "The CPU"
    print(f"\n{card} copies {bandwidth / 1e9:,.0f} GB/s and multiplies at {operations / 1e12:.3g} TFLOP/s.")
    print_table(f"Responses of {work.max_tokens:,} tokens", even)
    # TRL takes one limit for all responses, and a random model never stops by itself.
    ragged = {name: step for name, step in ragged.items() if not name.startswith("TRL")}
    print_table(f"Ragged responses of up to {max(work.lengths('ragged')):,} tokens", ragged)
    sys.exit(not meets_targets(even))


if __name__ == "__main__":
    main()
