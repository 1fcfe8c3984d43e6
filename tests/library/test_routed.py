import pytest
import torch
from blocks import dense, results
from checks import error, saved_by

from bitsparse import Arena, routed_ffn

EXPERTS, WIDTH, HIDDEN, OUT = 7, 24, 136, 16
ROUTINGS = {
    "random": lambda: torch.rand(101, EXPERTS).topk(3).indices,
    "all on one": lambda: torch.full((150, 1), 4),
    "first, middle and last unused": lambda: torch.tensor([1, 2, 5])[torch.randint(3, (3, 37, 2))],
    "one token": lambda: torch.tensor([6, 0], dtype=torch.int32),
    "some name no expert": lambda: torch.randint(-1, EXPERTS + 2, (90, 2)),
}


def make_experts(experts, dtype, device, hidden=HIDDEN):
    """x, w_up, w_down and the routing weights, then the incoming gradient."""
    tokens = experts.shape[:-1]
    tensors = (
        torch.randn(*tokens, WIDTH),
        torch.randn(EXPERTS, hidden, WIDTH) / 5,
        torch.randn(EXPERTS, OUT, hidden) / 9,
    )
    block = [t.to(device, dtype) for t in tensors] + [torch.rand(experts.shape, device=device)]
    return [t.requires_grad_() for t in block], torch.randn(*tokens, OUT).to(device, dtype)


def one_by_one(x, w_up, w_down, weights, experts, activation="relu2"):
    shares = [(weights * (experts == expert)).sum(-1, keepdim=True) for expert in range(EXPERTS)]
    return sum(s * dense(x, w_up[e], w_down[e], activation=activation) for e, s in enumerate(shares)).to(x.dtype)


def assert_equal_to_one_by_one(got, block, experts, dy, activation="relu2"):
    wide = [t.detach().float().requires_grad_(t.requires_grad) for t in block]
    want = results(one_by_one(*block, experts, activation), block, dy)
    exact = results(one_by_one(*wide, experts, activation), wide, dy.float())
    for ours, theirs, truth in zip(got, want, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, truth) <= (1e-5 if dy.dtype == torch.float32 else 1.5 * error(theirs, truth))


def run(block, experts, *options, function=routed_ffn):
    return function(*block[:3], experts, block[3], *options)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(
    ("dtype", "activation"), [(torch.float32, "relu"), (torch.float32, "relu2"), (torch.bfloat16, "relu2")]
)
def test_any_routing_with_any_arena(device, routing, dtype, activation):
    experts = ROUTINGS[routing]().to(device)
    if dtype != torch.float32:  # Errors need many values to compare, and the Hopper kernels whole tiles.
        experts = experts.expand(8, *experts.shape)
    block, dy = make_experts(experts, dtype, device, HIDDEN if dtype == torch.float32 else 192)
    empty, roomy = Arena(0, device), Arena(1 << 22, device)
    run(block, experts, activation, roomy, True)
    half = Arena(roomy.stats().demand_bytes // 2, device)
    for arena in None, empty, half, roomy:
        y = run(block, experts, activation, arena, arena is half)
        assert_equal_to_one_by_one(results(y, block, dy), block, experts, dy, activation)
    assert 0 == roomy.stats().missed_tiles < half.stats().missed_tiles <= empty.stats().missed_tiles
    with torch.no_grad():
        assert torch.equal(run(block, experts, activation), y)


@pytest.mark.parametrize("trained", range(4))
def test_frozen_tensors(device, trained):
    experts = ROUTINGS["random"]().to(device)
    block, dy = make_experts(experts, torch.float32, device)
    block = [t.requires_grad_(index == trained) for index, t in enumerate(block)]
    assert_equal_to_one_by_one(results(run(block, experts), block, dy), block, experts, dy)


def test_no_tokens():
    experts = torch.zeros(0, 2, dtype=torch.int64)
    block, dy = make_experts(experts, torch.float32, "cpu")
    assert_equal_to_one_by_one(results(run(block, experts), block, dy), block, experts, dy)


def test_compiled_or_not_it_keeps_no_row_for_each_choice(device):
    torch.compiler.reset()
    compiled = torch.compile(routed_ffn, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 256, 333:
        experts = torch.rand(tokens, EXPERTS, device=device).topk(4).indices
        block, dy = make_experts(experts, torch.bfloat16, device, 192)
        for function in routed_ffn, compiled:
            options = "relu2", Arena(1 << 20, device)
            saved = saved_by(lambda: run(block, experts, *options, function=function))  # noqa: B023
            assert sum(t.nbytes for t in saved) - sum(t.nbytes for t in block) < 0.1 * experts.numel() * 192 * 2
            assert_equal_to_one_by_one(
                results(run(block, experts, *options, function=function), block, dy), block, experts, dy
            )


@pytest.mark.gpu
def test_the_host_never_waits():
    experts = ROUTINGS["random"]().cuda()
    (block, dy), arena = make_experts(experts, torch.bfloat16, "cuda", 192), Arena(9000)
    expected = results(run(block, experts, "relu2", arena), block, dy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = results(run(block, experts, "relu2", arena), block, dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(error(a, b) < 1e-2 for a, b in zip(actual, expected, strict=True))


def test_bad_arguments_are_named():
    experts = ROUTINGS["random"]()
    (x, w_up, w_down, weights), _ = make_experts(experts, torch.float32, "cpu")
    with pytest.raises(ValueError, match="one matrix for each of the same experts"):
        routed_ffn(x, w_up, w_down[1:], experts, weights)
    with pytest.raises(ValueError, match="w_down must have shape"):
        routed_ffn(x, w_up, w_down.mT, experts, weights)
    with pytest.raises(ValueError, match="must both list the choices"):
        routed_ffn(x, w_up, w_down, experts, weights[:, :2])
    with pytest.raises(TypeError, match="experts must be int32 or int64"):
        routed_ffn(x, w_up, w_down, weights, experts)
    with pytest.raises(ValueError, match="multiples of 4, not 24, 135 and 16"):
        routed_ffn(x, w_up[:, 1:], w_down[..., 1:], experts, weights)
