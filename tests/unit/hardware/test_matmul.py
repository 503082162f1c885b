import shutil
import sys

import pytest
import torch

from tersely.hardware import matmul
from tersely.hardware.matmul import adapted_linear, fastest_linear, matmul_fp32

BF16, FP32 = torch.bfloat16, torch.float32
HAS_GCC = shutil.which("gcc") and sys.platform == "linux"


def drawn(*shape, dtype=FP32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.skipif(not HAS_GCC, reason="needs gcc")
@pytest.mark.parametrize(("inputs", "stored"), [(FP32, FP32), (FP32, BF16), (BF16, BF16)])
def test_the_kernel_gives_unrounded_products_that_do_not_depend_on_the_batch(inputs, stored, monkeypatch):
    monkeypatch.setattr(matmul, "_has_amx", lambda: False)
    if inputs == BF16 and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("needs a bf16 unit")
    for columns, depth in (12, 32), (31, 96), (200, 352):
        # A file's tensors need not start on a cache line.
        weight = drawn(columns * depth + 4, dtype=stored)[4:].view(columns, depth)
        rows = drawn(300, depth, dtype=inputs)
        whole = matmul.multiply_few(rows, weight)
        torch.testing.assert_close(whole, rows.float() @ weight.float().T, atol=1e-4, rtol=1e-5)
        for count in (1, 4, 9, 16, 17, 33):
            assert torch.equal(fastest_linear(rows[-count:], weight), whole[-count:])
    for count, columns, depth in (12, 32, 32), (29, 288, 96):
        rows, weight, addend = (
            drawn(count, depth, dtype=inputs),
            drawn(columns, depth, dtype=stored),
            drawn(count, columns, dtype=inputs),
        )
        exact = rows.float() @ weight.float().T
        for own in (weight, weight.T.contiguous().T):
            for added, expected in ((None, exact), (addend.clone(), exact + addend)):
                found = matmul.multiply_many(rows, own, added)
                torch.testing.assert_close(
                    found, expected.to(inputs), atol=1e-4, rtol=2**-7 if inputs == BF16 else 1e-5
                )


@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize("shape", [(96, 64), (5, 20)])
def test_a_bf16_weight_gives_the_values_and_gradients_of_its_fp32_copy(
    shape, compiler, no_compiler, monkeypatch
):
    monkeypatch.setattr(matmul, "_WIDENED_AT_ONCE", 50)
    if not compiler:
        no_compiler()
    weight, bias = drawn(*shape, dtype=BF16), drawn(shape[0])

    def run(own):
        leaves = [drawn(*size).requires_grad_() for size in ((17, shape[1]), (2, shape[1]), (shape[0], 2))]
        outputs = adapted_linear(leaves[0], own, bias, tuple(leaves[1:]))
        return outputs, torch.autograd.grad(outputs.square().sum(), leaves)

    torch.testing.assert_close(run(weight), run(weight.float()), atol=1e-3, rtol=1e-4)
    for right in (weight.T, weight.T.contiguous()):
        left = drawn(3, shape[1], dtype=BF16)
        torch.testing.assert_close(matmul_fp32(left, right), left.float() @ right.float())
