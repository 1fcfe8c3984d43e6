import gc
import itertools
import random

import pytest
import torch
from blocks import assert_equal_to_dense, dense, make_block, results
from checks import bytes_left_by, error, saved_by
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from bitsparse import Arena, ffn
from bitsparse.kernels import choice
from bitsparse.storage.format import Store

GPU_PATHS = ["portable-tiles", "hopper-tiles", "hopper-fused"]
SIZES = 200, 72, 320  # ragged against tiles, and against the blocks of every matmul
ROOMY = 1 << 20


@pytest.fixture(params=["reference", *(pytest.param(path, marks=pytest.mark.gpu) for path in GPU_PATHS)])
def device(request, monkeypatch):
    """Forces one kernel path, whatever the size."""
    torch.manual_seed(0)
    path, device = request.param, "cpu" if request.param == "reference" else "cuda"
    if path == "portable-tiles":
        monkeypatch.setattr(choice, "is_hopper", lambda device: False)
    elif path.startswith("hopper") and not choice.is_hopper(torch.device(device)):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(choice, "_fusing_pays", lambda *sizes: path == "hopper-fused")
    assert choice.kernel_path(*SIZES, torch.bfloat16, device) == path
    return device


def half_arena(block, device, **options):
    """An arena in which some tiles of this block fit and others miss."""
    probe = Arena(0, device)
    ffn(*block, arena=probe, **options)
    return Arena(probe.stats().demand_bytes // 2, device)


@pytest.mark.parametrize(
    ("dtype", "activation", "biases", "sign_packing"),
    [
        (torch.bfloat16, "relu2", True, False),
        (torch.bfloat16, "relu", False, True),
        (torch.float16, "relu2", False, True),
        (torch.float16, "relu", True, False),
        (torch.float32, "relu2", True, True),
        (torch.float32, "relu", False, False),
    ],
)
def test_gradients_equal_dense_with_any_arena(device, dtype, activation, biases, sign_packing):
    block, dy = make_block((4, 50), *SIZES[1:], dtype, device, biases)
    options = {"activation": activation, "sign_packing": sign_packing}
    empty, half, roomy = Arena(0, device), half_arena(block, device, **options), Arena(ROOMY, device)
    for arena in None, empty, half, roomy:
        assert_equal_to_dense(results(ffn(*block, arena=arena, **options), block, dy), block, dy, activation)
    assert 0 == roomy.stats().missed_tiles < half.stats().missed_tiles < empty.stats().missed_tiles == 20


def test_random_rows_densities_and_arenas_stay_inside_the_arena(device):
    rng = random.Random(0)
    for shift in [-9, 9, *(rng.uniform(-2, 2) for _ in range(12))]:  # from no nonzero value to no zero
        block, dy = make_block(rng.randint(30, 700), *SIZES[1:], torch.bfloat16, device)
        block[3].data += shift
        arena = Arena(rng.randrange(len(dy) * SIZES[2] * 3), device)
        guarded = torch.full((arena.nbytes + 2 * 8192,), 0xA5, dtype=torch.uint8, device=device)
        arena._store = Store(guarded[8192 : 8192 + arena.nbytes], arena._store.counters)
        got = results(ffn(*block, arena=arena, sign_packing=rng.random() < 0.5), block, dy)
        assert_equal_to_dense(got, block, dy)
        assert (guarded[:8192] == 0xA5).all() and (guarded[-8192:] == 0xA5).all()


@pytest.mark.parametrize(("rows", "width", "hidden", "out"), [(1, 1, 1, 1), (65, 13, 129, 7), (130, 40, 64, 13)])
def test_odd_sizes_and_strides(device, rows, width, hidden, out):
    block, dy = make_block(rows, width, hidden, torch.float32, device, out=out)
    strided = [torch.stack([t, t], -1)[..., 1] for t in block]
    for arena in Arena(0, device), Arena(ROOMY, device):
        got = results(ffn(*strided, arena=arena), block, dy.T.contiguous().T, retain_graph=True)
        assert_equal_to_dense(got, block, dy)


def test_no_rows(device):
    block, dy = make_block(0, 8, 64, torch.float32, device)
    assert_equal_to_dense(results(ffn(*block, arena=Arena(ROOMY, device)), block, dy), block, dy)


@pytest.mark.parametrize("event", ["reset", "never reset", "arena deleted"])
def test_gradients_survive_the_arena(device, event):
    block, dy = make_block(*SIZES, torch.bfloat16, device)
    arena = Arena(60_000, device)
    y = ffn(*block, arena=arena)
    assert arena.stats().missed_tiles == 0
    if event == "reset":
        arena.reset()
    for _ in range(3):
        later = ffn(-block[0], *block[1:], arena=arena)
    if event == "arena deleted":
        del arena, later
        gc.collect()
    assert_equal_to_dense(results(y, block, dy), block, dy)


def test_live_graphs_and_retain_graph_overwrite_nothing(device):
    arena = Arena(60_000, device)
    blocks = [make_block(*SIZES, torch.bfloat16, device) for _ in range(3)]
    copies = [[t.detach().clone() for t in (*block, dy)] for block, dy in blocks]
    outputs = [ffn(*block, arena=arena) for block, _ in blocks]
    for index in 1, 0, 2, 1:
        block, dy = blocks[index]
        assert_equal_to_dense(results(outputs[index], block, dy, retain_graph=True), block, dy)
        assert all(torch.equal(now, before) for now, before in zip((*block, dy), copies[index], strict=True))


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (3,), (4,), (0, 2)])
def test_frozen_weights_cost_no_matmuls(device, trained):
    block, dy = make_block(*SIZES, torch.bfloat16, device)
    arena = half_arena(block, device)
    for index, tensor in enumerate(block):
        tensor.requires_grad_(index in trained)
    assert_equal_to_dense(results(ffn(*block, arena=arena), block, dy), block, dy)
    if device == "cpu":
        y = ffn(*block)
        with torch.profiler.profile() as profile:
            results(y, block, dy)
        needed = bool({0, 1, 3} & set(trained)) + len({0, 1, 2} & set(trained))
        assert sum(event.name == "aten::mm" for event in profile.events()) == needed


def test_no_grad_stores_nothing(device):
    block, _ = make_block(*SIZES, torch.bfloat16, device)
    arena = Arena(ROOMY, device)
    with torch.no_grad():
        left, y = bytes_left_by(lambda: ffn(*block, arena=arena))
    assert torch.equal(y, dense(*block)) and left == y.nbytes and arena.stats().tiles == 0


@pytest.mark.parametrize("activation", ["relu", "relu2"])
def test_nan_and_inf_reach_the_gradients_as_in_dense(device, activation):
    for where, value, nbytes in itertools.product(["x", "dy"], [torch.nan, torch.inf], [0, ROOMY]):
        block, dy = make_block(*SIZES, torch.bfloat16, device)
        (block[0] if where == "x" else dy).data[70, 3] = value
        y = ffn(*block, activation, Arena(nbytes, device), sign_packing=True)
        for ours, theirs in zip(results(y, block, dy), results(dense(*block, activation), block, dy), strict=True):
            assert torch.equal(ours.isnan(), theirs.isnan()) and torch.equal(ours.isinf(), theirs.isinf())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    block, dy = make_block(*SIZES, torch.float32, device)
    with torch.autocast(device, dtype):
        ours, theirs = ffn(*block, arena=half_arena(block, device)), dense(*block)
    truths = results(dense(*block), block, dy)
    for a, b, truth in zip(results(ours, block, dy), results(theirs, block, dy), truths, strict=True):
        assert a.dtype == b.dtype and error(a, truth) <= 1.5 * error(b, truth)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(device, reentrant):
    block, dy = make_block(*SIZES, torch.bfloat16, device)
    arena = Arena(50_000, device)
    y = checkpoint(lambda *tensors: ffn(*tensors, arena=arena), *block, use_reentrant=reentrant)
    y.backward(dy)
    assert_equal_to_dense([y.detach(), *(t.grad for t in block)], block, dy)


def test_compiled_is_one_graph_for_all_arenas_and_saves_no_hidden_tensor(device):
    torch.compiler.reset()
    block, dy = make_block(1024, 16, 320, torch.bfloat16, device)
    hidden_bytes = 1024 * 320 * 2

    def kept(f, **options):
        return sum(t.nbytes for t in saved_by(lambda: f(*block, **options)))

    compiled = torch.compile(ffn, fullgraph=True)
    assert kept(dense) > hidden_bytes
    for f in ffn, compiled:
        assert kept(f) < 0.6 * hidden_bytes
        assert kept(f, arena=Arena(ROOMY, device)) < 0.2 * hidden_bytes
    assert bytes_left_by(lambda arena=Arena(0, device): ffn(*block, arena=arena))[0] < 0.2 * hidden_bytes  # noqa: B008
    with torch.compiler.set_stance("fail_on_recompile"):
        for arena in None, Arena(0, device), half_arena(block, device), Arena(ROOMY, device):
            assert_equal_to_dense(results(compiled(*block, arena=arena), block, dy), block, dy)
        assert arena.stats().missed_tiles == 0 < arena.stats().used_bytes
        y = compiled(*block, arena=arena)
        arena.reset()
        compiled((-block[0]).detach().requires_grad_(), *block[1:], arena=arena)
        assert_equal_to_dense(results(y, block, dy), block, dy)


def test_compiled_with_changing_rows():
    compiled = torch.compile(lambda *a, **k: ffn(*a, **k), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 70, 200:
        block, dy = make_block(rows, 16, 128, torch.float32, "cpu")
        assert_equal_to_dense(results(compiled(*block, arena=Arena(20_000, "cpu")), block, dy), block, dy)


def test_plain_calls_skip_the_ops_and_modes_see_them():
    block, dy = make_block(*SIZES, torch.float32, "cpu")

    def run():
        with torch.profiler.profile() as profile:
            found = results(ffn(*block, arena=Arena(20_000, "cpu")), block, dy)
        return found, {event.name for event in profile.events() if event.name.startswith("bitsparse::")}

    plain, skipped = run()
    with FlopCounterMode(display=False):
        watched, seen = run()
    assert not skipped and seen == {"bitsparse::ffn_forward", "bitsparse::ffn_backward"}
    assert all(map(torch.equal, plain, watched))


def test_meta_tensors_give_shapes():
    block, dy = make_block(*SIZES, torch.float32, "cpu")
    block = [tensor.detach().to("meta").requires_grad_() for tensor in block]
    found = results(ffn(*block, arena=Arena(0, "cpu")), block, dy.to("meta"))
    assert [tensor.shape for tensor in found] == [tensor.shape for tensor in (dy, *block)]


def test_compiled_autograd_after_an_eager_forward():
    block, dy = make_block(*SIZES, torch.float32, "cpu")
    y = ffn(*block, arena=(arena := half_arena(block, "cpu")))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        y.backward(dy)
    assert_equal_to_dense([y.detach(), *(t.grad for t in block)], block, dy)
    assert arena.stats().missed_tiles


def test_backward_under_autocast_stays_in_its_own_type(device):
    block, dy = make_block(*SIZES, torch.float32, device)
    y = ffn(*block, arena=Arena(0, device))
    with torch.autocast(device, torch.bfloat16):
        found = results(y, block, dy)
    assert_equal_to_dense(found, block, dy)


def test_double_backward_raises():
    block, dy = make_block(*SIZES, torch.float32, "cpu")
    (dx,) = torch.autograd.grad(ffn(*block), block[0], dy, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        dx.sum().backward()


def test_bad_arguments_are_named():
    (x, w_up, w_down, b_up, _), _ = make_block(*SIZES, torch.float32, "cpu")
    with pytest.raises(ValueError, match="activation must be"):
        ffn(x, w_up, w_down, activation="gelu")
    with pytest.raises(ValueError, match="w_down must have shape"):
        ffn(x, w_up, w_down.T)
    with pytest.raises(ValueError, match="b_up must have shape"):
        ffn(x, w_up, w_down, b_up[1:])
    with pytest.raises(TypeError, match="w_up is torch.float32 but x is torch.bfloat16"):
        ffn(x.bfloat16(), w_up, w_down)
    with pytest.raises(TypeError, match="float64"):
        ffn(x.double(), w_up.double(), w_down.double())
    with pytest.raises(ValueError, match="arena is on meta"):
        ffn(x, w_up, w_down, arena=Arena(0, "meta"))
