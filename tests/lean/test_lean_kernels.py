import pytest
import torch
from checks import INTERPRETING, KERNEL_DEVICE, error, needs_kernels

from bitsparse import reference
from bitsparse.kernels import choice, portable
from bitsparse.reference.head import IGNORED, Cap, Walk
from bitsparse.reference.hidden import Hidden, Up
from bitsparse.reference.lean import Layers, Mix
from bitsparse.reference.lookup import Gated, Order
from bitsparse.reference.rotary import Heads, LayerGradient, Rotated, Turning, parts_of
from bitsparse.storage.format import tile_grid

if not INTERPRETING and torch.cuda.is_available() and choice.is_hopper(torch.device("cuda")):
    from bitsparse.kernels.hopper import backend as kernels  # which takes the portable ones wherever it does not fuse
else:
    kernels = portable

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
    parts = torch.stack([products / 4, 3 * products / 4])
    assert_same("along", parts, scales, 384, like=parts)
    for d_stream in None, draw(tokens, 384):
        arguments = x, weight.T.contiguous(), stream, reference.along(parts, scales, 384)
        assert_same("through_norm", *arguments, d_stream, like=x, parts=(1,))


def test_scalars_on_the_stream(draw):
    operands = Mix(draw(131, 200), draw(131, 200), *draw(2).float())
    assert_same("mix", operands, like=operands.x)
    for later in None, draw(131, 200):
        assert_same("mix_backward", operands, draw(131, 200), later, like=operands.x, parts=(2, 3))


@pytest.mark.parametrize(("width", "gates"), [(200, 0), (96, 3), (256, 1)])
def test_embeddings(draw, width, gates):
    # Runs of one token, and one over more chunks than a step adds up.
    tokens = torch.cat([torch.randint(90, (333,)), torch.full((2200,), 7), torch.full((150,), 99)])
    tokens = tokens[torch.randperm(len(tokens))].to(KERNEL_DEVICE)
    x, before, results = draw(len(tokens), width), draw(100, width), []
    gated = Gated(draw(100, width), draw(len(tokens), gates)) if gates else None
    for backend in kernels, reference:
        d_table = before.clone()
        d_gates = backend.add_to_rows(d_table, Order.of(tokens), x, gated)
        results.append((*d_table, *([d_gates] if gates else [])))
    assert_close(*results, x)
    if gates:
        assert_same("add_gated_rows", x, tokens, gated, like=x)
        assert_same("add_to_rows", None, Order.of(tokens), x, gated, like=x)


ROTARIES = {
    "angles": (Heads(128, 2, 2, 19, EPS), None),
    "narrow, scaled, the norm last": (Heads(128, 3, 1, 19, EPS, False, 1.2, -0.5), torch.bfloat16),
    "heads of 64": (Heads(64, 4, 2, 19, EPS, True, 1.2), torch.float32),
    "heads that fill no tile": (Heads(32, 4, 2, 19, EPS, False), None),
}


@pytest.mark.parametrize("scale", [1, 3e-4])
@pytest.mark.parametrize("name", ROTARIES)
def test_rotary(draw, name, scale):
    heads, table_dtype = ROTARIES[name]
    rows = 2 if INTERPRETING and name != "angles" else 18  # which take a second program
    tokens, half, outputs = rows * heads.positions, heads.width // 2, sum(heads.counts) * heads.width
    turning = Turning(torch.rand(half, device=KERNEL_DEVICE))
    if table_dtype:
        both = draw(heads.positions, heads.width).to(torch.float32 if INTERPRETING else table_dtype)
        both[3] = 0
        turning = Turning(None, both[:, :half], both[:, half:], direction=-1)
    up = Up(draw(tokens, 40) * scale, draw(outputs, 40) / 6, draw(outputs) * scale / 4)
    scales = draw(tokens).float().abs() + 0.5
    assert_same("make_turns", turning, heads.positions, up.x.dtype, like=up.x)
    turns = reference.make_turns(turning, heads.positions, up.x.dtype)
    assert_same("rotated_qkv", up, scales, heads, turns, like=up.x)
    qkv, head_scales = reference.rotated_qkv(up, scales, heads, turns)
    rotated = Rotated(qkv, head_scales, None if table_dtype is torch.bfloat16 else up.bias, scales, turns)
    grads = [draw(tokens, count, heads.width) for count in heads.counts]
    results = [LayerGradient.empty(rotated, heads) for _ in range(2)]
    for backend, gradient in zip((kernels, reference), results, strict=True):
        for part, grad in zip(parts_of(rotated, heads, gradient), grads, strict=True):
            backend.rotate_backward(part, grad)
    assert_same_gradient(*results)


def assert_same_gradient(ours, theirs):
    assert_close(ours[::2], theirs[::2], ours.u)
    if len(ours.d_bias):
        assert_close(ours.d_bias.sum(0), theirs.d_bias.sum(0), ours.u)


@pytest.mark.parametrize("fresh", [True, False])
def test_folding_the_weights(draw, fresh):
    def layers():
        shapes = (200,), (56, 200), (24, 200), (24, 200), (56,), None, (24,)
        return Layers.of(*[shape and draw(*shape, dtype=torch.float32) for shape in shapes])

    parameters, grads, like = layers(), layers(), draw(1)
    assert_same("fold", parameters, like.dtype, like=like)
    d_folded, d_bias, results = draw(104, 200).float(), draw(300, 104).float(), []
    for backend in kernels, reference:
        own = [None if grad is None else grad.clone() for grad in grads.flat]
        backend.unfold(d_folded, d_bias, parameters, Layers.of(*own), fresh)
        results.append([grad for grad in own if grad is not None])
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
@pytest.mark.parametrize("cap", [Cap(15.0, 15.0), Cap(11.5, 15.0, 5.0, is_tanh=True)], ids=["root", "tanh"])
def test_head(draw, tokens, vocabulary, cap):
    # Whole numbers, so that every matmul is exact.
    x, weight, bias = ((2 * t).round() for t in (draw(tokens, 24), draw(vocabulary, 24), draw(vocabulary)))
    assert_same("logits_and_totals", x, weight, bias, cap, like=x.float())
    targets, results = torch.randint(vocabulary, (tokens,), device=KERNEL_DEVICE), []
    targets[3] = IGNORED
    for backend in kernels, reference:
        logits, totals = reference.logits_and_totals(x, weight, bias, cap)
        results.append((backend.differentiate_logits(logits, targets, totals, cap), logits))
    assert_close(*results, x)
    if x.dtype == torch.bfloat16 or INTERPRETING:  # A GPU takes the factors only in bf16.
        arguments = Up(x, weight, bias), targets, Walk(cap, [], trains_weight=True, trains_bias=True)
        assert_close(*(multiplied(backend.factorize(*arguments)) for backend in (kernels, reference)), x)


def multiplied(factors):
    left = factors.left.float()
    return factors.target_logits, factors.totals, left * factors.right[:, None], left.T @ factors.folded.float()


ATTENTION_SIZES = [(1, 4, 32), (1, 4, 128), (200, 2, 64), (130, 1, 128), (1024, 4, 128)]


@pytest.mark.parametrize(("positions", "keys", "width"), [(70, 1, 16)] + ATTENTION_SIZES * (not INTERPRETING))
def test_attention(positions, keys, width):
    """The heads of q lie side by side, as a linear layer makes them, and those of k and v one after another."""
    torch.manual_seed(0)
    dtype = torch.float32 if INTERPRETING else torch.bfloat16
    q, grad = torch.randn(2, 2, positions, 4, width).to(KERNEL_DEVICE, dtype).transpose(2, 3)
    k, v = torch.randn(2, 2, keys, positions, width).to(KERNEL_DEVICE, dtype)
    attended = reference.attend(q, k, v, 0.1)
    if not INTERPRETING:
        assert_close(kernels.attend(q, k, v, 0.1), attended, q)
    for backend in {kernels, portable}:
        for each in grad, grad[:1, :, :, :1].expand_as(grad):
            found = backend.attend_backward(attended, 0.1, each, (None,) * 3)
            expected = reference.attend_backward(attended, 0.1, each, (None,) * 3)
            assert_close(found[2], expected[2], q)
            if positions > 1:  # or these are zero
                assert_close(found[:2], expected[:2], q)
            assert all(map(torch.equal, found, backend.attend_backward(attended, 0.1, each, (None,) * 3)))


# The heads, the rows, the type of the turns, whether the layer has a bias, and how many of q, k and v go on.
EPILOGUES = {
    "more jobs than processors": (Heads(128, 6, 6, 1024, EPS), 7, torch.float16, True, 3),
    "narrow, scaled, v apart": (Heads(128, 6, 2, 190, EPS, False, 1.2, -0.5), 3, torch.bfloat16, False, 2),
    "short rows of heads of 64": (Heads(64, 4, 2, 19, 0.5), 9, torch.float32, True, 3),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", EPILOGUES)
def test_the_rotary_as_the_epilogue_of_attention(name):
    if kernels is portable:
        pytest.skip("needs a Hopper GPU")
    heads, rows, turns_dtype, has_bias, count = EPILOGUES[name]
    tokens, outputs = rows * heads.positions, sum(heads.counts) * heads.width
    torch.manual_seed(0)
    with torch.device("cuda"):
        up = Up(torch.randn(tokens, 40).bfloat16(), torch.randn(outputs, 40).bfloat16() / 6, None)
        up = up._replace(bias=torch.randn(outputs).bfloat16() if has_bias else None)
        scales = torch.rand(tokens) + 0.5
        turns = (torch.rand(heads.positions, heads.width) * 0.6 + 0.3).to(turns_dtype)
        grad = torch.randn(rows, heads.positions, heads.queries, heads.width).bfloat16().transpose(1, 2)
    rotated = Rotated(*reference.rotated_qkv(up, scales, heads, turns), up.bias, scales, turns)
    qkv = [part.unflatten(0, (rows, -1)).transpose(1, 2) for part in heads.parts(rotated.qkv)]
    attended = reference.attend(*qkv, 0.1)

    def gradient_with(fused):
        gradient = LayerGradient.empty(rotated, heads)
        parts = parts_of(rotated, heads, gradient)
        grads = kernels.attend_backward(attended, 0.1, grad, (*parts[:fused], *[None] * (3 - fused)))
        assert [each is None for each in grads] == [at < fused for at in range(3)]
        for part, dy in zip(parts[fused:], grads[fused:], strict=True):
            reference.rotate_backward(part, dy.transpose(1, 2).flatten(0, 1))
        return gradient

    assert_same_gradient(gradient_with(count), gradient_with(0))
    assert all(map(torch.equal, gradient_with(count), gradient_with(count)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fresh", "tokens", "shape"), [(True, 96, (80, 80)), (False, 96, (80, 80)), (True, 32776, (2304, 768))]
)
def test_weight_gradients_add_up_in_fp32(fresh, tokens, shape):
    a, b = (torch.randn(tokens, size, device="cuda").bfloat16() for size in shape)
    total = torch.full(shape, torch.nan if fresh else 3, device="cuda", dtype=torch.float32)
    kernels.add_product(total, a.T, b, fresh)
    assert error(total, a.T.double() @ b.double() + (0 if fresh else 3)) < (1e-5 if tokens < 100 else 1e-4)
