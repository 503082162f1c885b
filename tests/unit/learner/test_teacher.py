"""Self-distillation: the exact reverse KL, and the teacher that it is taken from."""

import copy
from dataclasses import replace

import pytest
import torch
from support import CPU, gradients, load_learner, taught_examples

from tersely.algorithms.losses import Distill
from tersely.hardware.device import Hardware
from tersely.learner import divergence
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model
from tersely.models.lora import add_adapters


def dense_loss(student, teacher, examples, size, temperature):
    def predicted(model, prompt, response):
        logits = model(torch.tensor([prompt + response[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
        return torch.distributions.Categorical(logits=logits[:, :size] / temperature)

    return sum(
        e.weight
        * torch.distributions.kl_divergence(
            predicted(student, e.prompt_ids, e.token_ids),
            predicted(teacher, e.teacher_prompt_ids, e.token_ids),
        ).sum()
        for e in examples
    )


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"micro_batch_tokens": 12}),
        ("qwen2", {"lora_rank": 3, "gradient_checkpointing": True}),
        ("gpt2", {}),
        ("gemma2", {}),  # whose head is more than a matmul
    ],
)
def test_the_loss_and_its_gradient_are_those_of_the_dense_reverse_kl(
    tiny, monkeypatch, architecture, settings
):
    monkeypatch.setattr(divergence, "_CHUNK_LOGITS", 60)
    folder, examples = tiny(architecture), taught_examples()
    learner = load_learner(folder, temperature=0.7, teacher=True, **settings)
    student = load_model(folder, torch.float32)
    if "lora_rank" in settings:
        add_adapters(student, rank=3, alpha=32, seed=0)
    teacher = copy.deepcopy(student).requires_grad_(False)
    for refreshed in (False, True):
        if refreshed:
            learner.refresh_teacher()
            teacher.load_state_dict(learner.model.state_dict())
        learner.update(examples, Distill(), lr=0.003)
        student.load_state_dict(learner.model.state_dict())
        expected = dense_loss(student, teacher, examples, ChatFormat.load(folder).vocab_size, 0.7)
        expected.backward()
        assert learner.backward(examples, Distill())[0].item() == pytest.approx(expected.item(), rel=1e-4)
        torch.testing.assert_close(gradients(learner.model), gradients(student), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_refreshed_teacher_is_the_student_exactly_even_in_bf16(tiny, lora_rank):
    learner = load_learner(tiny(), Hardware(CPU.device, torch.bfloat16), teacher=True, lora_rank=lora_rank)
    untold = [replace(example, teacher_prompt_ids=example.prompt_ids) for example in taught_examples()]
    learner.update(taught_examples(), Distill(), lr=0.003)
    assert learner.backward(untold, Distill())[0] > 1e-3
    learner.refresh_teacher()
    assert learner.backward(untold, Distill())[0] == 0


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_holds_its_own_teacher(tiny, tmp_path, lora_rank):
    learner, examples = load_learner(tiny(), teacher=True, lora_rank=lora_rank), taught_examples()
    learner.update(examples, Distill(), lr=0.003)
    learner.save(tmp_path)
    saved = learner.update(examples, Distill(), lr=0.003).loss
    learner.refresh_teacher()
    learner.restore(tmp_path)
    assert learner.update(examples, Distill(), lr=0.003).loss == saved
