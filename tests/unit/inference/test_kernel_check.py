import pytest
import torch

from tersely.inference.drawing import draw_tokens
from tersely.inference.kernel_check import MismatchError, _check_draws
from tersely.inference.settings import Sampling

VOCABULARY, DRAWS = 152_000, 48


def check(noise, sampling, order=1):
    """Draw from logits with rounding errors of this size, among which a few likely tokens are about equal."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(DRAWS, VOCABULARY, generator=generator)
    logits[::2, ::30_000] = 11 + noise * torch.randn(DRAWS // 2, 6, generator=generator)
    uniforms = torch.rand(DRAWS, generator=generator).tolist()
    rounded = logits + noise * torch.randn(logits.shape, generator=generator)
    tokens, _ = draw_tokens(rounded, uniforms[::order], sampling)
    _check_draws(logits.log_softmax(-1), torch.full((DRAWS, 1), 4 * noise + 1e-3), tokens.tolist(), uniforms)


@pytest.mark.parametrize("noise", [0, 0.01, 0.05])
def test_right_draws_from_a_large_vocabulary_pass_whatever_the_rounding(noise):
    check(noise, Sampling(top_p=0.5))


@pytest.mark.parametrize(("sampling", "order"), [(Sampling(), 1), (Sampling(top_p=0.5), -1)])
def test_draws_without_top_p_or_with_another_tokens_number_do_not(sampling, order):
    with pytest.raises(MismatchError):
        check(0.01, sampling, order)
