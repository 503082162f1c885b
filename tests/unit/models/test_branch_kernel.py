import pytest
import torch
from support import CPU, build_model, gradients, load_learner, plain_gradients, uneven_examples

from tersely.algorithms.losses import Clipped
from tersely.hardware.device import Hardware
from tersely.models.branch_kernel import suits_the_kernel
from tersely.models.prefix_tree import PrefixTree

pytestmark = pytest.mark.skipif(
    not suits_the_kernel(*[torch.empty(1, 1, 32, dtype=torch.bfloat16)] * 2),
    reason="needs gcc and a bf16 unit",
)


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (4, 1, 128), (1, 1, 32)])
def test_the_kernel_equals_attention_in_fp32_and_so_do_its_gradients(
    heads, kv_heads, size, threads, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    start = tuple(range(45))
    tree = PrefixTree([(0,), start, (*start, 1), (*start, *[2] * 70), (*start[:7], *[3] * 33)], CPU.device)
    torch.manual_seed(0)
    *inputs, upstream = (
        (2 * torch.randn(len(tree.tokens), n, size)).bfloat16() for n in (heads, kv_heads, kv_heads, heads)
    )

    def run(dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        mixed = tree.attend(*leaves)
        return mixed.detach(), *torch.autograd.grad(mixed, leaves, upstream.to(dtype))

    for found, exact, again in zip(run(torch.bfloat16), run(torch.float32), run(torch.bfloat16), strict=True):
        assert (found - exact).norm() < 0.01 * exact.norm()
        assert (found - exact).abs().max() < 0.03 * exact.abs().max()
        assert torch.equal(found, again)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_learner_on_the_kernel_has_transformers_gradients(tmp_path, checkpointing):
    folder = build_model(tmp_path, "smollm3", hidden_size=128)
    learner = load_learner(folder, Hardware(CPU.device, torch.bfloat16), gradient_checkpointing=checkpointing)
    learner.backward(uneven_examples(), Clipped())
    found, exact = gradients(learner.model), plain_gradients(folder, uneven_examples())
    assert all((found[name] - exact[name]).norm() < 0.1 * exact[name].norm() for name in exact)
