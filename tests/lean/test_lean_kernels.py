import pytest
import torch
from checks import INTERPRETING, KERNEL_DEVICE, error, needs_kernels

from bitsparse import reference
from bitsparse.kernels import choice
from bitsparse.reference.hidden import Hidden, Up
from bitsparse.reference.lean import IGNORED, Heads, Layers
from bitsparse.storage.format import tile_grid

if INTERPRETING:
    from bitsparse.kernels import portable as kernels
else:  # which takes the portable kernels wherever it does not fuse
    from bitsparse.kernels.hopper import backend as kernels

pytestmark = needs_kernels
EPS = torch.finfo(torch.float32).eps
FORMS = [(torch.float32, False)] + ([] if INTERPRETING else [(torch.bfloat16, False), (torch.bfloat16, True)])


@pytest.fixture(params=FORMS, ids=lambda form: f"{form[0]}{'-fused' * form[1]}")
def draw(request, monkeypatch):
    dtype, fused = request.param
    monkeypatch.setattr(choice, "_fusing_pays", lambda *sizes: fused)
    torch.manual_seed(0)
    return lambda *shape, dtype=dtype: torch.randn(shape).to(KERNEL_DEVICE, dtype)


def assert_close(ours, theirs, like, parts=()):
    """The results at the places in `parts` are sums in parts."""
    ours, theirs = ([result] if torch.is_tensor(result) else result for result in (ours, theirs))
    for at, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        a, b = (a.sum(0), b.sum(0)) if at in parts else (a, b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert error(a, b) < (2e-5 if like.dtype == torch.float32 else 5e-3), at


def assert_same(name, *arguments, like, parts=()):
    assert_close(getattr(kernels, name)(*arguments), getattr(reference, name)(*arguments), like, parts)


@pytest.mark.parametrize("scale", [1, 3e-4])  # the small one shows the epsilon
def test_norms(draw, scale):
    x, gains = draw(69, 384) * scale, draw(384).float()
    for own_gains, d_stream, factors in (gains, None, draw(69).float()), (None, draw(69, 384), None):
        assert_same("normalize", x, own_gains, EPS, like=x)
        assert_same("normalize_backward", x, own_gains, EPS, draw(69, 384), d_stream, factors, like=x, parts=(1, 2))
    assert_same("sum_squares", x, like=x)
    assert_same("row_scales", draw(5, 69).float().square() * scale**2, 384, EPS, like=x)


def test_the_stream(draw):
    tokens = 203
    x, weight, stream = draw(tokens, 72), draw(384, 72) / 8, draw(tokens, 384)
    assert_same("add_to_stream", x, weight, draw(384), stream, like=x, parts=(1,))
    scales = reference.row_scales(reference.sum_squares(stream), 384, EPS).scales
    products = (x.float() * (stream.float() @ weight.float())).sum(1) * scales
    for d_stream in None, draw(tokens, 384):
        arguments = x, weight.T.contiguous(), stream, scales, EPS, torch.stack([products / 4, 3 * products / 4])
        assert_same("through_norm", *arguments, d_stream, like=x, parts=(1,))


@pytest.mark.parametrize("scale", [1, 3e-4])
def test_rotary(draw, scale):
    heads, tokens = Heads(torch.rand(64, device=KERNEL_DEVICE), 19, EPS), 18 * 19
    up, scales = (
        Up(draw(tokens, 40) * scale, draw(768, 40) / 6, draw(768) * scale / 4),
        draw(tokens).float().abs() + 0.5,
    )
    assert_same("rotated_qkv", up, scales, heads, like=up.x)
    kept, grads = reference.rotated_qkv(up, scales, heads), tuple(draw(3, tokens, 256))
    assert_same("rotate_backward", *kept, up.bias, scales, heads, grads, like=up.x, parts=(1, 2))


@pytest.mark.parametrize("fresh", [True, False])
def test_folding_the_weights(draw, fresh):
    def layers():
        tensors = [draw(*shape, dtype=torch.float32) for shape in ((200,), (40, 200), (40, 200), (40,))]
        return Layers.of(*tensors, None)

    parameters, grads, like = layers(), layers(), draw(1)
    assert_same("fold", parameters, like.dtype, like=like)
    d_folded, d_bias, results = draw(80, 200).float(), draw(150, 80).float(), []
    for backend in kernels, reference:
        own = [grad.clone() for grad in grads.flat[:-1]]
        backend.unfold(d_folded, d_bias, parameters, Layers.of(*own, None), fresh)
        results.append(own)
    assert_close(*results, d_folded)


@pytest.mark.parametrize("squared", [True, False])
def test_the_dense_activation(draw, squared):
    up, dy, w_down, results = Up(draw(131, 40), draw(320, 40) / 6, draw(320)), draw(131, 48), draw(48, 320), []
    assert_same("activate", up, squared, None, like=dy)
    for backend in kernels, reference:
        dz, sums = draw(131, 320), draw(tile_grid(131, 320)[0], 320).float()
        backend.differentiate(reference.activate(up, squared, None), Hidden(None, dz, sums, squared), dy, w_down)
        results.append((dz, sums))
    assert_close(*results, dy, parts=(1,))


@pytest.mark.parametrize(("tokens", "vocabulary"), [(67, 2100)] + [(2090, 4160)] * (not INTERPRETING))
def test_head(draw, tokens, vocabulary):
    # Whole numbers, so that every matmul is exact.
    x, weight, bias = ((2 * t).round() for t in (draw(tokens, 24), draw(vocabulary, 24), draw(vocabulary)))
    assert_same("logits_and_totals", x, weight, bias, 15.0, like=x.float())
    targets, results = torch.randint(vocabulary, (tokens,), device=KERNEL_DEVICE), []
    targets[3] = IGNORED
    for backend in kernels, reference:
        logits, totals = reference.logits_and_totals(x, weight, bias, 15.0)
        results.append((backend.differentiate_logits(logits, targets, totals, 15.0), logits))
    assert_close(*results, x)


@pytest.mark.gpu
@pytest.mark.parametrize("fresh", [True, False])
def test_weight_gradients_add_up_in_fp32(fresh):
    a, b = torch.randn(2, 96, 80, device="cuda").bfloat16()
    total = torch.full((80, 80), torch.nan if fresh else 3, device="cuda", dtype=torch.float32)
    kernels.add_product(total, a.T, b, fresh)
    assert error(total, a.T.float() @ b.float() + (0 if fresh else 3)) < 1e-5
