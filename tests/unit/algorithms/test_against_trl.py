"""Our recipes' loss and gradient beside TRL's own trainer, on one fixed batch."""

from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from support import EOS, build_model, gradients, load_learner, uneven_examples
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from tersely.config.resolve import resolve_train

LIMIT = 8
TRL_SETTINGS = {
    "grpo": {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False},
    "dr-grpo": {"loss_type": "dr_grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "dler": {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 10.0},
}


def trl_batch(examples):
    def padded(rows, side="right", value=0):
        return pad_sequence(list(map(torch.as_tensor, rows)), True, value, side)

    prompts, responses = [e.prompt_ids for e in examples], [e.token_ids for e in examples]
    return {
        "prompt_ids": padded(prompts, "left", EOS),
        "prompt_mask": padded([[1] * len(ids) for ids in prompts], "left"),
        "completion_ids": padded(responses, value=EOS),
        "completion_mask": padded([[1] * len(ids) for ids in responses]),
        "advantages": torch.tensor([e.advantage for e in examples]),
        "old_per_token_logps": padded([e.old_log_probs for e in examples]),
        "ref_per_token_logps": padded([e.reference_log_probs for e in examples]),
        "num_items_in_batch": torch.tensor(sum(map(len, responses))),
    }


@pytest.mark.parametrize("recipe", TRL_SETTINGS)
def test_loss_and_gradient_match(tmp_path, recipe):
    # TRL masks no spare output rows, and has no k2 estimator for DLER's KL.
    folder = build_model(tmp_path / "model", vocab_size=17, attention_dropout=0.0)
    flags = {"model": folder, "data": "", "profile": "paper"} | ({"loss.kl": 0} if recipe == "dler" else {})
    loss = resolve_train(recipe, flags, detect_profile=None).loss
    learner, examples = load_learner(folder, temperature=0.8, micro_batch_tokens=14), uneven_examples()
    torch.manual_seed(1)
    weights = loss.weights([len(example.token_ids) for example in examples], LIMIT)
    examples = [
        replace(e, weight=w, old_log_probs=now + 1.5 * torch.randn_like(now), reference_log_probs=now * 0.9)
        for e, w, now in zip(examples, weights, learner.log_probs(examples), strict=True)
    ]
    ours, _ = learner.backward(examples, loss)

    config = GRPOConfig(
        output_dir=tmp_path / "trl",
        per_device_train_batch_size=6,
        num_generations=2,
        max_completion_length=LIMIT,
        temperature=0.8,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **TRL_SETTINGS[recipe],
    )
    trainer = GRPOTrainer(folder, lambda **_: [], config, Dataset.from_list([{"prompt": "1"}]))
    trainer.current_gradient_accumulation_steps = 1
    theirs = trainer.compute_loss(trainer.model.train(), trl_batch(examples))
    theirs.backward()
    assert ours == pytest.approx(theirs.item(), rel=1e-5)
    torch.testing.assert_close(gradients(learner.model), gradients(trainer.model), atol=1e-5, rtol=1e-4)
