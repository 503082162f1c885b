"""Sampled tokens per second through a whole training step, for Tersely and for TRL, in one run.

The workload: 8 GSM8K problems x 8 responses of at most 192 tokens at temperature 1, then one update of
all weights with no KL. The reward is the parity of the token ids, so that no group can be skipped. Each
trainer runs two steps in a process of its own, and the second is timed. Keep the machine otherwise idle.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from common import (
    GROUP_SIZE,
    LR,
    MAX_TOKENS,
    MODEL,
    PROMPTS,
    in_own_process,
    last_step,
    parity,
    peak_gb,
    read_rows,
)

from tersely.hardware.device import Hardware
from tersely.hardware.matmul import fastest_linear
from tersely.hardware.settings import HardwareSettings
from tersely.models.loading import load_model


@dataclass(frozen=True)
class Timing:
    tokens: int
    seconds: float
    peak_gb: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def time_tersely(model: str, rows: list[dict[str, Any]]) -> tuple[Timing, float, float]:
    """The whole step, and the tokens per second of sampling and of the update."""
    step = last_step(model, rows, 2, MAX_TOKENS)
    tokens = step["sampled_tokens"]
    # A group whose parities happen to be all alike is skipped. TRL cannot do that, so the time is added back.
    learning = step["seconds_learning"] * tokens / step["trained_tokens"]
    whole = Timing(tokens, step["seconds"] - step["seconds_learning"] + learning, step["peak_gb"])
    return whole, tokens / step["seconds_sampling"], tokens / learning


def matmul_limit(model: str) -> tuple[float, float]:
    """Tokens per second of sampling and of the update, were there nothing but responses' matmuls."""
    hardware = Hardware.detect(HardwareSettings())
    layers = [
        layer for layer in load_model(model, torch.float32).modules() if isinstance(layer, torch.nn.Linear)
    ]
    matmuls = [partial(fastest_linear, weight=layer.weight.detach().to(hardware.dtype)) for layer in layers]

    def rate(rows: int) -> float:
        inputs = [
            torch.randn(rows, layer.in_features).to(hardware.device, hardware.dtype) for layer in layers
        ]
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            float(sum(matmul(x)[0, 0] for matmul, x in zip(matmuls, inputs, strict=True)))
            seconds.append(time.perf_counter() - start)
        return rows / min(seconds)

    return rate(PROMPTS * GROUP_SIZE), rate(512) / 3  # the backward pass has two matmuls for each one


def time_trl(model: str, rows: list[dict[str, Any]], micro_batch: int) -> Timing:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokens: list[int] = []
    step_ends: list[float] = []

    def counted_parity(completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return parity(completion_ids)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

    hardware = Hardware.detect(HardwareSettings())
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=2,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=PROMPTS * GROUP_SIZE // micro_batch,
            num_generations=GROUP_SIZE,
            max_completion_length=MAX_TOKENS,
            learning_rate=LR,
            beta=0.0,
            bf16=hardware.dtype == torch.bfloat16,
            use_cpu=hardware.device.type == "cpu",
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list(rows)
        GRPOTrainer(model, counted_parity, config, data, callbacks=[Clock()]).train()
    return Timing(tokens[1], step_ends[1] - step_ends[0], peak_gb())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="gsm8k", help="GSM8K, as a hub name or a file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--trl-micro-batches", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--target", type=float, default=5.0, help="exit with 1 below this ratio")
    arguments = parser.parse_args()

    # With exactly one batch of problems, both trainers meet the same ones in the timed step.
    rows = read_rows(arguments.data, PROMPTS)
    ours, sampling, update = in_own_process(time_tersely, arguments.model, rows)
    limits = in_own_process(matmul_limit, arguments.model)
    peers = {
        f"TRL, micro-batch {size}": in_own_process(time_trl, arguments.model, rows, size)
        for size in arguments.trl_micro_batches
    }

    print(f"{Hardware.detect(HardwareSettings())}, {torch.get_num_threads()} threads")
    print("| Trainer | Tokens | Seconds | Tokens/s | Peak GB |\n|---|---|---|---|---|")
    for name, timing in {"Tersely": ours, **peers}.items():
        print(
            f"| {name} | {timing.tokens} | {timing.seconds:.1f} | {timing.rate:.1f} | {timing.peak_gb:.1f} |"
        )
    ceiling = 1 / sum(1 / limit for limit in limits)
    phases = (
        ("Sampling", sampling, limits[0]),
        ("Update", update, limits[1]),
        ("Whole step", ours.rate, ceiling),
    )
    for name, rate, limit in phases:
        print(f"{name}: {rate:.0f} tokens/s, {rate / limit:.0%} of the matmul limit of {limit:.0f}.")
    if peers:
        ratio = ours.rate / max(timing.rate for timing in peers.values())
        print(f"Tersely reaches {ratio:.2f}x TRL's best setting.")
        sys.exit(ratio < arguments.target)


if __name__ == "__main__":
    main()
