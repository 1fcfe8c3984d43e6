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
        assert_same("add_and_normalize", stream, other, gains)
        assert_same("normalize_backward", stream, gains, draw(3, 23, 384), other)


@pytest.mark.parametrize("scale", [1, 3e-4])
def test_rotary(draw, scale):
    qkv, angular_freq = draw(2, 19, 3, 3, 128) * scale, torch.rand(64, device=KERNEL_DEVICE)
    assert_same("rotate", qkv, angular_freq)
    assert_same("rotate_backward", qkv, angular_freq, *(draw(2, 3, 19, 128).transpose(1, 2) for _ in range(3)))


def test_head(draw):
    logits, targets = draw(131, 4200) * 20, torch.randint(4200, (131,), device=KERNEL_DEVICE)
    assert_same("capped_losses", logits, targets, 15.0)
    assert_same("differentiate_logits", logits, targets, reference.capped_losses(logits, targets, 15.0)[1], 15.0)


@pytest.mark.gpu
def test_weight_gradients_add_up_in_fp32():
    a, b = torch.randn(2, 96, 80, device="cuda").bfloat16()
    total = torch.randn(80, 80, device="cuda")
    want = total + a.T.float() @ b.float()
    kernels.add_product(total, a.T, b)
    assert error(total, want) < 1e-5
