import pytest
import torch
from checks import INTERPRETING, KERNEL_DEVICE, error, needs_kernels

from speedrun.lean import kernels, reference

pytestmark = needs_kernels


@pytest.fixture(params=[torch.float32, torch.float16 if INTERPRETING else torch.bfloat16], ids=str)
def draw(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(KERNEL_DEVICE, request.param)


def assert_same(name, *arguments):
    """Compares the results, and the first argument, which some functions change in place."""
    outcomes = []
    for backend in kernels, reference:
        first = arguments[0].clone()
        result = getattr(backend, name)(first, *arguments[1:])
        outcomes.append((first, *(result if isinstance(result, tuple) else [result])))
    for ours, theirs in zip(*outcomes, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, theirs) < (2e-5 if arguments[0].dtype == torch.float32 else 1e-3)


@pytest.mark.parametrize("scale", [1, 3e-4])  # the small one shows the epsilon
def test_norms(draw, scale):
    stream, gains = draw(3, 23, 384) * scale, draw(384).float()
    for other in None, draw(3, 23, 384) * scale:
        assert_same("add_and_normalize", stream, None if other is None else (other, draw(384).float() * scale), gains)
        assert_same("normalize_backward", stream, gains, draw(3, 23, 384), other)


@pytest.mark.parametrize("scale", [1, 3e-4])
def test_rotary(draw, scale):
    qkv, angular_freq = draw(18, 19, 3, 2, 128) * scale, torch.rand(64, device=KERNEL_DEVICE)
    assert_same("rotate", qkv, angular_freq)
    assert_same("rotate_backward", qkv, angular_freq, *(draw(18, 2, 19, 128).transpose(1, 2) for _ in range(3)))


# The second size takes the Hopper matmul.
@pytest.mark.parametrize(("tokens", "vocabulary"), [(67, 2100)] + [(2090, 4160)] * (not INTERPRETING))
def test_head(draw, tokens, vocabulary):
    # Whole numbers, so that every matmul is exact.
    x, weight, bias = ((2 * t).round() for t in (draw(tokens, 24), draw(vocabulary, 24), draw(vocabulary)))
    assert_same("logits_and_totals", x, weight, bias, 15.0)
    logits, totals = reference.logits_and_totals(x, weight, bias, 15.0)
    assert_same(
        "differentiate_logits", logits, torch.randint(vocabulary, (tokens,), device=KERNEL_DEVICE), totals, 15.0
    )


@pytest.mark.gpu
def test_weight_gradients_add_up_in_fp32():
    a, b = torch.randn(2, 96, 80, device="cuda").bfloat16()
    total = torch.randn(80, 80, device="cuda")
    want = total + a.T.float() @ b.float()
    kernels.add_product(total, a.T, b)
    assert error(total, want) < 1e-5
