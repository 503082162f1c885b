"""Where the time of the speed workload goes, by torch operator, on a quarter of a step."""

import argparse
import time
from collections.abc import Callable

import torch
from common import GROUP_SIZE, MAX_TOKENS, MODEL, PROMPTS, read_rows
from torch.profiler import profile

from tersely.algorithms.losses import Clipped
from tersely.core.values import Example
from tersely.hardware.device import Hardware
from tersely.hardware.settings import HardwareSettings
from tersely.inference.build import build_sampler
from tersely.inference.sampler import Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.learner.learner import Learner
from tersely.learner.settings import LearnerSettings
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model


def show(name: str, work: Callable[[], object]) -> None:
    with profile() as profiler:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    shares = {event.key: event.self_cpu_time_total / 1e6 / seconds for event in profiler.key_averages()}
    shares["Python and the attention kernel"] = 1 - sum(shares.values())
    largest = sorted(shares.items(), key=lambda entry: -entry[1])[:8]
    print(f"{name}, {seconds:.1f} s: " + ", ".join(f"{key} {share:.0%}" for key, share in largest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="gsm8k", help="GSM8K, as a hub name or a file")
    chat, hardware = ChatFormat.load(MODEL), Hardware.detect(HardwareSettings())
    prompts = [chat.prompt(row["prompt"]).token_ids for row in read_rows(parser.parse_args().data, PROMPTS)]
    learner = Learner(load_model(MODEL, torch.float32), chat, LearnerSettings(), hardware)
    sampler = build_sampler(learner.model, chat, SamplerSettings(), hardware)
    requests = [Request(ids, GROUP_SIZE, MAX_TOKENS // 4, seed) for seed, ids in enumerate(prompts)]
    show("Sampling", lambda: sampler.generate(requests, Sampling()))
    responses = torch.randint(chat.vocab_size, (2 * GROUP_SIZE, 140)).tolist()
    examples = [Example(prompts[index % 2], tuple(ids)) for index, ids in enumerate(responses)]
    learner.update(examples[:1], Clipped(), 1e-9)
    show("Update", lambda: learner.update(examples, Clipped(), 1e-9))


if __name__ == "__main__":
    main()
