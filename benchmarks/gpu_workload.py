"""The workload of gpu_step.py, and each trainer's run of it. A run leaves its steps in metrics.jsonl."""

import json
import logging
import math
import string
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import torch
from common import GROUP_SIZE, parity
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config, TrainerCallback

import tersely
from tersely.inference.builtin.sampler import BuiltinSampler
from tersely.trainer.loop import Trainer
from tersely.trainer.reinforcement import ReinforcementStep

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
VOCABULARY, WARM_UP_TOKENS = 151_936, 8
TRL_MODES: dict[str, dict[str, Any]] = {
    "colocated vLLM": {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048},
    "continuous batching": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.4},
    },
    "generate": {},
}


@dataclass(frozen=True)
class Workload:
    folder: Path
    device: str
    prompts: int
    max_tokens: int
    group_size: int = GROUP_SIZE
    prompt_tokens: int = 150

    @property
    def model(self) -> str:
        return str(self.folder / "model")

    @property
    def questions(self) -> list[str]:
        return [f"{100 + number}+1?" * (self.prompt_tokens // 6) for number in range(self.prompts)]

    def lengths(self, name: str) -> list[int]:
        """Give each prompt's token limit. Ragged ones are log-normal, up to nearly four times as long."""
        if name != "ragged":
            return [
                self.max_tokens if name == "even" else min(WARM_UP_TOKENS, self.max_tokens)
            ] * self.prompts
        quantiles = [NormalDist(sigma=0.6).inv_cdf((i + 0.5) / self.prompts) for i in range(self.prompts)]
        return [math.ceil(self.max_tokens * 4000 / 1024 * math.exp(own - quantiles[-1])) for own in quantiles]


def write_inputs(work: Workload, layers: int) -> None:
    tokens = ["</s>", *string.printable]
    tokens += (f"t{index}" for index in range(len(tokens), VOCABULARY))
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
    tokenizer.save_pretrained(work.model)
    config = Qwen2Config(
        vocab_size=VOCABULARY, num_hidden_layers=layers, tie_word_embeddings=True, eos_token_id=0, **SHAPE
    )
    with torch.device(work.device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(work.model)
    rows = (json.dumps({"question": question, "answer": 1}) + "\n" for question in work.questions)
    (work.folder / "data.jsonl").write_text("".join(rows))


def run_tersely(work: Workload, engine: str, out: Path) -> None:
    """The real training loop, with each step's lengths set from outside and with nothing saved."""
    take_step, generate, lengths = ReinforcementStep.__call__, BuiltinSampler.generate, []

    def step_of_the_workload(step: ReinforcementStep, number: int, lr: float) -> Any:
        if number > 3:
            raise SystemExit  # before the model is exported
        if json.loads((out / "run.json").read_text())["engine"]["reasons"]:
            raise SystemExit("The CUDA path did not pass its start-up check.")
        lengths[:] = work.lengths(("warm-up", "even", "ragged")[number - 1])
        return take_step(step, number, lr)

    def generate_to_length(sampler: BuiltinSampler, requests: list[Any], *rest: Any) -> Any:
        for request, length in zip(requests, lengths, strict=False):
            vars(request)["max_tokens"] = length
        return generate(sampler, requests, *rest)

    ReinforcementStep.__call__, BuiltinSampler.generate = step_of_the_workload, generate_to_length
    Trainer.save = lambda *_: None
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tersely").setLevel(logging.INFO)
    # An entropy bonus this small changes nothing, but lets no group be skipped, which TRL cannot do.
    loss = {"kl": 0, "average": "tokens", "entropy_bonus": 1e-12}
    settings = {"loss": loss, "rewards.correct": False, "hardware": {"device": work.device, "engine": engine}}
    sizes = {
        "prompts": work.prompts,
        "group_size": work.group_size,
        "max_tokens": max(work.lengths("ragged")),
    }
    data = work.folder / "data.jsonl"
    tersely.train(work.model, data, out, recipe="grpo", steps=4, rewards=[parity], settings=settings, **sizes)


def run_trl(work: Workload, mode: str, out: Path) -> None:
    """TRL at its fastest: bf16 weights with no fp32 copy, and no gradient checkpointing."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    step: dict[str, float] = {}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        step["sampled_tokens"] = sum(map(len, completion_ids))
        step["seconds_sampling"] = time.perf_counter() - step["start"]
        return parity(completion_ids)

    class Clock(TrainerCallback):
        def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            limit = work.lengths("even" if state.global_step else "warm-up")[0]
            if config.use_vllm:
                trainer.vllm_generation.max_completion_length = limit
            else:
                trainer.generation_config.max_new_tokens = limit
            step["start"] = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.get_device_module(work.device).synchronize()
            step["seconds"] = time.perf_counter() - step["start"]
            step["seconds_learning"] = step["seconds"] - step["seconds_sampling"]
            with (out / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(step) + "\n")

    config = GRPOConfig(
        str(out),
        max_steps=2,
        per_device_train_batch_size=work.group_size,
        gradient_accumulation_steps=work.prompts,
        num_generations=work.group_size,
        max_completion_length=work.max_tokens,
        beta=0.0,
        bf16=True,
        use_cpu=work.device == "cpu",
        model_init_kwargs={"dtype": "bfloat16"},
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **TRL_MODES[mode],
    )
    data = Dataset.from_list([{"prompt": question} for question in work.questions])
    trainer = GRPOTrainer(work.model, reward, config, data, callbacks=[Clock()])
    trainer.train()
