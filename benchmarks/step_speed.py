"""Sampled tokens per second through a whole training step, for Tersely and for TRL, in one run.

The workload: 8 GSM8K problems x 8 responses of at most 192 tokens at temperature 1, then one update of
all weights with no KL. The reward is the parity of the token ids, so that no group can be skipped. Each
trainer runs two steps in a process of its own, and the second is timed. Keep the machine otherwise idle.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import tersely
from tersely.engines.hardware import Hardware
from tersely.engines.settings import HardwareSettings
from tersely.problems.columns import Columns
from tersely.problems.loading import load_problems

PROMPTS, GROUP_SIZE, MAX_TOKENS, LR = 8, 8, 192, 1e-6


@dataclass(frozen=True)
class Timing:
    tokens: int
    seconds: float
    peak_gb: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def parity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 2) for ids in completion_ids]


def time_tersely(model: str, rows: list[dict[str, Any]]) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "problems.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        run = tersely.train(
            model,
            data,
            Path(folder, "run"),
            recipe="grpo",
            steps=2,
            prompts=PROMPTS,
            group_size=GROUP_SIZE,
            max_tokens=MAX_TOKENS,
            lr=LR,
            rewards=[parity],
            settings={"loss.kl": 0, "loss.average": "tokens", "rewards.correct": False},
        )
    step = run.metrics[1]
    # A group whose parities happen to be all alike is skipped. TRL cannot do that, so the time is added back.
    learning = step["seconds_learning"] * step["sampled_tokens"] / step["trained_tokens"]
    print(
        f"Tersely: sampling {step['sampled_tokens'] / step['seconds_sampling']:.0f} tokens/s, "
        f"update {step['sampled_tokens'] / learning:.0f} tokens/s",
        file=sys.stderr,
    )
    return Timing(step["sampled_tokens"], step["seconds"] - step["seconds_learning"] + learning, _peak_gb())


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
    return Timing(tokens[1], step_ends[1] - step_ends[0], _peak_gb())


def _peak_gb() -> float:
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K, as a hub name or a file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trl-micro-batches", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--target", type=float, default=2.0, help="exit with 1 below this ratio")
    arguments = parser.parse_args()

    # With exactly one batch of problems, both trainers meet the same ones in the timed step.
    problems = load_problems(arguments.data, Columns(), purpose="train")[:PROMPTS]
    rows = [{"prompt": list(problem.messages), "answer": problem.gold} for problem in problems]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        ours = pool.submit(time_tersely, arguments.model, rows).result()
        peers = {
            f"TRL, micro-batch {size}": pool.submit(time_trl, arguments.model, rows, size).result()
            for size in arguments.trl_micro_batches
        }

    print(f"{Hardware.detect(HardwareSettings())}, {torch.get_num_threads()} threads")
    print("| Trainer | Tokens | Seconds | Tokens/s | Peak GB |\n|---|---|---|---|---|")
    for name, timing in {"Tersely": ours, **peers}.items():
        print(
            f"| {name} | {timing.tokens} | {timing.seconds:.1f} | {timing.rate:.1f} | {timing.peak_gb:.1f} |"
        )
    if peers:
        ratio = ours.rate / max(timing.rate for timing in peers.values())
        print(f"Tersely reaches {ratio:.2f}x TRL's best setting.")
        sys.exit(ratio < arguments.target)


if __name__ == "__main__":
    main()
