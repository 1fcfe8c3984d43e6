"""Code that works unpatched gives the same results patched, or an error that names the patch and the cure."""

import contextlib
import io
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from patch_support import (
    HIDDEN,
    WIDTH,
    Squared,
    Unproven,
    assert_equal_gradients,
    compare,
    fused_calls,
    gradients,
    mlp,
    pair,
    recomputed_tiles,
    rows,
    square_loss,
    stack,
)
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bitsparse
from bitsparse.patching import arena as patch_arena

pytestmark = pytest.mark.filterwarnings("ignore:The BitSparse patch")


class Block(nn.Module):
    def __init__(self, linear=nn.Linear):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down = linear(WIDTH, HIDDEN), Squared(), linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


def halved(kind):
    plain = kind.forward

    def forward(self, x):
        return 0.5 * plain(self, x)

    forward.__module__, forward.__qualname__ = plain.__module__, plain.__qualname__
    return mock.patch.object(kind, "forward", forward)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("make", "kind"), [(Block, Block), (Block, Squared), (Block, nn.Linear), (mlp, nn.ReLU), (mlp, nn.Sequential)]
)
def test_a_forward_replaced_on_a_class_is_the_one_that_trains(make, kind, patch_first):
    dense, patched = pair(make())
    if not patch_first:
        bitsparse.unpatch(patched)
    with halved(kind):
        with contextlib.suppress(ValueError):  # It may no longer look like a block at all.
            bitsparse.patch(patched)
        assert fused_calls(patched) == 0
        assert_equal_gradients(gradients(patched, square_loss(patched)), gradients(dense, square_loss(dense)))
    bitsparse.patch(patched)
    assert fused_calls(patched) == 1


def test_compiled_code_follows_a_replaced_forward():
    torch.compiler.reset()
    dense, patched = pair(Block())
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert fused_calls(compiled) == 1
    for kind in Block, Squared, nn.Linear:
        with halved(kind):
            assert_equal_gradients(gradients(patched, square_loss(compiled)), gradients(dense, square_loss(dense)))


def test_code_swapped_under_a_function_as_a_notebook_reloads_it(monkeypatch):
    dense, patched = pair(Block())
    assert fused_calls(patched) == 1
    monkeypatch.setattr(Squared.forward, "__code__", (lambda self, x: x.relu()).__code__)
    compare(dense, patched, square_loss, 1)


DOUBLED = False


def with_flag(self, x):
    return F.linear(2 * x if self.doubled else x, self.weight.type_as(x))


def swallows_errors(self, x):
    with contextlib.suppress(Exception):
        x = x * 2
    return F.linear(x, self.weight.type_as(x))


CASTING = {
    "to": lambda self, x: F.linear(x, self.weight.to(x.dtype)),  # and no bias, though the layer has one
    "type_as": lambda self, x: F.linear(x, self.weight.type_as(x), self.bias.type_as(x)),
    "keywords": lambda self, x: F.linear(x, self.weight.to(dtype=x.dtype), bias=self.bias.to(x)),
    "optional bias": lambda self, x: F.linear(
        x, self.weight.type_as(x), self.bias if self.bias is None else self.bias.type_as(x)
    ),
    "flag": with_flag,
}
MORE_THAN_CASTING = {
    "scaled": lambda self, x: F.linear(x, 2 * self.weight.type_as(x)),
    "fixed type": lambda self, x: F.linear(x, self.weight.to(torch.bfloat16)),
    "through another type": lambda self, x: F.linear(x, self.weight.to(torch.float16).type_as(x)),
    "global": lambda self, x: F.linear(2 * x if DOUBLED else x, self.weight.type_as(x)),
    "try": swallows_errors,
}


@pytest.mark.parametrize("name", CASTING | MORE_THAN_CASTING)
def test_layers_that_only_cast_are_fused(name):
    dense, patched = pair(Block(type("Casting", (nn.Linear,), {"forward": (CASTING | MORE_THAN_CASTING)[name]})))

    def forward(model):
        return model(rows().bfloat16()).float().square().sum()

    for doubled in False, True:
        for model in dense, patched:
            model.up.doubled = model.down.doubled = doubled
        assert fused_calls(patched, forward) == (name in CASTING and not (doubled and name == "flag"))
        torch.testing.assert_close(gradients(patched, forward(patched)), gradients(dense, forward(dense)))


@pytest.mark.parametrize("register", [nn.Module.register_parameter, nn.Module.register_module])
def test_a_branch_on_something_that_is_missing(register):
    class Branching(Block):
        def forward(self, x):
            return self.down(self.act(self.up(2 * x if self.bias is None else x)))

    model = Branching()
    register(model, "bias", None)
    compare(*pair(model), square_loss, 0)


def test_a_layer_with_its_own_call_is_called():
    class Loud(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    compare(*pair(Block(Loud)), square_loss, 0)


@pytest.mark.parametrize("shared", ["model", "arena", "arena that each resets"])
def test_threads(shared):
    dense, patched = pair(stack())
    arena, failures = bitsparse.Arena(1 << 22, "cpu"), []

    def direct(x):
        if shared == "arena that each resets":
            arena.reset()
        for up, _, down in patched:
            x = bitsparse.ffn(x, up.weight, down.weight, up.bias, down.bias, "relu", arena)
        return x

    def work(seed):
        x = rows(seed=seed)
        expected = torch.autograd.grad(dense(x).square().sum(), list(dense.parameters()))
        try:
            for _ in range(15):
                y = (patched if shared == "model" else direct)(x)
                torch.testing.assert_close(torch.autograd.grad(y.square().sum(), list(patched.parameters())), expected)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert shared != "model" or bitsparse.arena_stats(patched)[torch.device("cpu")].missed_tiles == 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("event", ["hook", "flop counter", "unpatch", "patch"])
def test_a_checkpoint_recomputes_after_something_has_come_or_gone(event, reentrant):
    dense, patched = pair(stack(1)[0])
    if event == "patch":
        bitsparse.unpatch(patched)
    with contextlib.ExitStack() as during_forward:
        if event == "hook":
            during_forward.enter_context(patched[0].register_forward_hook(lambda *_: None))
        elif event == "flop counter":
            during_forward.enter_context(FlopCounterMode(display=False))
        else:
            during_forward.callback(getattr(bitsparse, event), patched)
        loss = checkpoint(patched, rows().requires_grad_(), use_reentrant=reentrant).square().sum()
    assert_equal_gradients(gradients(patched, loss), gradients(dense, square_loss(dense)))


@pytest.mark.parametrize("hooked", [False, True], ids=["plain", "under hooks, which check no versions"])
def test_the_input_of_a_frozen_block_may_be_overwritten(hooked):
    found = []
    for model in pair(mlp().requires_grad_(False)):
        leaf = rows().requires_grad_()
        x = leaf * 1
        with torch.autograd.graph.saved_tensors_hooks(*[lambda t: t] * 2) if hooked else contextlib.nullcontext():
            x += model(x)
        with recomputed_tiles() as counts:
            found += torch.autograd.grad(x.square().sum(), leaf)
    assert counts == [3]
    torch.testing.assert_close(*found)


def test_what_cannot_work_names_the_cure():
    _, model = pair(mlp())
    cure = r"(?s)BitSparse.*bitsparse\.unpatch"
    with pytest.raises(RuntimeError, match=cure):
        torch.jit.script(model)
    x = rows().requires_grad_()
    with pytest.raises(RuntimeError, match=cure):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].sum().backward()
    with pytest.raises(RuntimeError, match=cure):
        torch.autograd.grad(model(x), x, torch.ones(2, *x.shape), is_grads_batched=True)
    loss = square_loss(model)
    with torch.no_grad():
        model[0].bias.add_(1)
    with pytest.raises(RuntimeError, match=cure):
        loss.backward()
    bitsparse.unpatch(model)
    assert torch.equal(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("between", [(), (Unproven(),)], ids=["fused", "hooks"])
def test_traces_hold_the_plain_model(between):
    dense, model = pair(nn.Sequential(mlp(*between)))
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, rows()), file)
    traces = [torch.jit.load(io.BytesIO(file.getvalue())), torch.fx.symbolic_trace(model)]
    traces += [torch.export.export(model, (rows(),), strict=strict).module() for strict in (False, True)]
    for trace in traces:
        assert "bitsparse" not in trace.code
        assert torch.equal(trace(rows(seed=1)), dense(rows(seed=1)))


def test_forward_mode():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(rows(), rows(seed=1))
        assert torch.equal(*(forward_ad.unpack_dual(model(x)).tangent for model in pair(Block())))


def test_captured_blocks_have_buffers_of_their_own_and_read_nothing():
    dense, model = pair(stack())
    for _ in range(2):
        square_loss(model).backward()
    with (
        mock.patch.object(patch_arena, "is_capturing", return_value=True),
        mock.patch.object(patch_arena.Readings, "request", side_effect=AssertionError),
        mock.patch.object(patch_arena.Readings, "take", side_effect=AssertionError),
    ):
        before, after = compare(dense, model, square_loss, 3)
        assert bitsparse.arena_stats(model)[torch.device("cpu")].tiles == 3
    assert after < 0.75 * before


@pytest.mark.gpu
@pytest.mark.parametrize("shared", ["model", "arena"])
def test_streams(shared):
    dense, patched = (model.cuda() for model in pair(stack()))
    arena, streams = bitsparse.Arena(1 << 24), [torch.cuda.Stream() for _ in range(2)]
    inputs = [rows(1024, seed).cuda() for seed in range(2)]
    expected = [torch.autograd.grad(dense(x).square().sum(), list(dense.parameters())) for x in inputs]

    def direct(x):
        for up, _, down in patched:
            x = bitsparse.ffn(x, up.weight, down.weight, up.bias, down.bias, "relu", arena)
        return x

    torch.cuda.synchronize()
    found = []
    for step in range(6):
        arena.reset()
        losses = []
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**7 * ((step + index) % 2))
                losses.append((patched if shared == "model" else direct)(inputs[index]).square().sum())
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                found.append(torch.autograd.grad(losses[index], list(patched.parameters())))
    torch.cuda.synchronize()
    for index, grads in enumerate(found):
        assert_equal_gradients(dict(enumerate(grads)), dict(enumerate(expected[index % 2])))


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["reduce-overhead", "make_graphed_callables"])
def test_cuda_graphs(how):
    torch.compiler.reset()
    dense, patched = (model.cuda() for model in pair(nn.Sequential(mlp(), nn.LayerNorm(WIDTH), mlp(), nn.Tanh())))
    if how == "reduce-overhead":
        run = torch.compile(patched, mode=how)
    else:
        run = torch.cuda.make_graphed_callables(patched, (rows(512).cuda(),))
    for step in range(6):
        x = rows(512, step).cuda()
        assert_equal_gradients(gradients(patched, run(x).square().sum()), gradients(dense, dense(x).square().sum()))
    assert [(row.path, row.recomputed_tiles) for row in bitsparse.report(patched).values()] == [("fused", 0)] * 2
