"""The self-resetting arena under loops of every shape. Needs only torch."""

import copy
import random
from unittest import mock

import pytest
import torch
from patch_support import (
    HIDDEN,
    Allocations,
    Unproven,
    arena_bytes,
    assert_equal_gradients,
    compare,
    gradients,
    mlp,
    no_garbage_collection,
    pair,
    recomputed_tiles,
    rows,
    saved_bytes,
    stack,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitsparse
from bitsparse import reference
from bitsparse.storage.arena import Reading

CPU = torch.device("cpu")


def loss_of(model, seed=0, count=64):
    return model(rows(count, seed)).square().sum()


def settled(blocks=3):
    """A model, its patched copy, and the size of that one's arena during a pass."""
    dense, model = pair(stack(blocks))
    loss_of(model).backward()
    loss = loss_of(model)
    nbytes = arena_bytes(model)
    loss.backward()
    assert 0 < nbytes < 0.7 * blocks * 64 * HIDDEN * 4
    return dense, model, nbytes


def test_first_pass_recomputes_and_the_next_does_not():
    _, model = pair(stack())
    loss_of(model).backward()
    first = bitsparse.arena_stats(model)[CPU]
    assert first.missed_tiles == first.tiles == 9
    loss_of(model).backward()
    second = bitsparse.arena_stats(model)[CPU]
    assert second.missed_tiles == 0
    assert first.demand_bytes == second.used_bytes <= second.capacity_bytes < 1.11 * second.used_bytes


@pytest.mark.parametrize("between", [(), (nn.Dropout(),)], ids=["fused", "hooks"])
def test_memory_is_flat_over_fifty_steps_and_abandoned_passes(between):
    torch.manual_seed(0)
    _, model = pair(nn.Sequential(mlp(*between), mlp(*between)))
    during, after = [], []
    with no_garbage_collection(), Allocations() as allocations:
        for step in range(50):
            torch.manual_seed(0)
            loss = loss_of(model)
            during.append(allocations.nbytes + arena_bytes(model))
            if step % 5:
                loss.backward()
                model.zero_grad()
            del loss
            after.append(allocations.nbytes + arena_bytes(model))
    assert set(after) == {0}
    assert len(set(during[1:])) == 1


def test_backward_launches_no_recomputation_once_the_host_knows_of_no_miss():
    _, model = pair(stack())
    for complete in False, True:
        with mock.patch.object(reference, "recompute_and_differentiate") as recompute:
            loss_of(model).backward()
        assert recompute.call_count == (0 if complete else 3)


def test_a_pass_that_raises():
    dense, model, nbytes = settled()
    with model[2].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        loss_of(model)
    assert arena_bytes(model) == 0
    compare(dense, model, loss_of, 3)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_graph_that_is_kept_for_ever(from_the_start):
    dense, model, nbytes = settled()
    if from_the_start:  # when the arena has no room at all
        model = copy.deepcopy(model)
    kept = loss_of(model, seed=99)
    for step in range(50):
        with recomputed_tiles() as counts:
            loss = loss_of(model, step)
            assert arena_bytes(model) < 3.2 * nbytes
            loss.backward()
        assert step < 5 or counts == [0, 0, 0]
    loss = loss_of(model)
    assert arena_bytes(model) < 2.1 * nbytes
    with recomputed_tiles() as counts:
        assert_equal_gradients(gradients(model, kept), gradients(dense, loss_of(dense, seed=99)))
    assert from_the_start or counts == [0, 0, 0]


def test_some_graph_is_always_alive():
    dense, model, nbytes = settled()
    waiting = loss_of(model)
    for step in range(50):
        loss = loss_of(model, step + 1)
        assert arena_bytes(model) < (4.2 if step < 40 else 2.1) * nbytes
        with recomputed_tiles() as counts:
            assert_equal_gradients(gradients(model, waiting), gradients(dense, loss_of(dense, step)))
        assert step < 2 or counts == [0, 0, 0]
        waiting = loss


def test_retained_graph_survives_later_passes():
    dense, model, _ = settled()
    loss = loss_of(model, seed=5)
    loss.backward(retain_graph=True)
    loss_of(model, seed=6).backward()
    with recomputed_tiles() as counts:
        assert_equal_gradients(gradients(model, loss), gradients(dense, loss_of(dense, seed=5)))
    assert counts == [0, 0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_graphs_in_any_order_with_readings_that_come_late(seed, monkeypatch):
    chance, has_arrived = random.Random(seed), Reading.has_arrived
    monkeypatch.setattr(Reading, "has_arrived", lambda own: (own.counts or chance.random() < 0.6) and has_arrived(own))
    (dense, model), waiting = pair(stack()), []
    with recomputed_tiles() as counts:
        for step in range(60):
            x, first = rows(chance.choice([64, 100]), step) * chance.choice([0, 1, 1]), chance.randrange(3)
            waiting.append([each[first:](x).square().sum() for each in (model, dense)])
            while waiting and chance.random() < 0.55:
                ours, theirs = waiting.pop(chance.randrange(len(waiting)))
                if chance.random() < 0.8:  # or else it is abandoned
                    assert_equal_gradients(gradients(model, ours), gradients(dense, theirs))
    assert any(counts) and not all(counts)


@pytest.mark.parametrize("reentrant", [True, False])
def test_some_layers_checkpointed(reentrant):
    def forward(model):
        x = rows()
        for index, layer in enumerate(model):
            x = checkpoint(layer, x, use_reentrant=reentrant) if index % 2 else layer(x)
        return x.square().sum()

    dense, model = pair(stack(12))
    for _ in range(2):
        before, after = compare(dense, model, forward, 6)
        assert after < before


def test_one_dense_layer_among_many_short_passes_is_not_forgotten():
    _, model = pair(stack(40))
    with torch.no_grad():
        for layer in model[1:]:
            layer[0].bias.sub_(0.15)
    for step in range(3):
        for layer in model:  # each a pass of its own
            with recomputed_tiles() as counts:
                loss_of(layer).backward()
            assert step == 0 or counts == [0]


def test_follows_the_density_down_and_up():
    _, model, nbytes = settled(1)
    bias = model[0][0].bias.data
    bias.sub_(0.7)
    for _ in range(34):
        loss_of(model).backward()
    assert bitsparse.arena_stats(model)[CPU].capacity_bytes < 0.4 * nbytes
    bias.add_(5)
    missed = []
    for _ in range(2):
        loss_of(model).backward()
        missed.append(bitsparse.arena_stats(model)[CPU].missed_tiles)
    assert missed == [3, 0]


def test_hooks_that_copy_saved_tensors_cost_only_time():
    dense, model, _ = settled()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        loss = loss_of(model)
    with pytest.warns(RuntimeWarning, match="offloading"):
        assert_equal_gradients(gradients(model, loss), gradients(dense, loss_of(dense)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(backend):
    torch.compiler.reset()
    dense, model = pair(stack(2))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    loss_of(compiled).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        loss_of(compiled)  # abandoned
        assert arena_bytes(model) == 0
        for count in 64, 256, 128:
            before, loss = saved_bytes(dense, lambda m, n=count: loss_of(m, count=n))
            expected = gradients(dense, loss)
            with recomputed_tiles() as counts:
                after, loss = saved_bytes(compiled, lambda m, n=count: loss_of(m, count=n))
                assert_equal_gradients(gradients(model, loss), expected)
            assert counts == [0, 0]
            assert after < 0.75 * before
            assert arena_bytes(model) == 0


def test_layers_compiled_one_by_one_share_a_graph_and_hooks_step_aside():
    torch.compiler.reset()
    torch.manual_seed(0)
    dense, model = pair(nn.Sequential(mlp(), mlp(), mlp(), mlp(Unproven())))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    run = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend=backend)
    x = rows().requires_grad_()
    for layer in model:
        x = run(layer, x)
    assert ["ffn_forward" in graph.code for graph in graphs] == [True, False]
    assert_equal_gradients(gradients(model, x.square().sum()), gradients(dense, loss_of(dense)))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_gpu_a_step_never_waits_and_leaves_nothing(compiled):
    torch.compiler.reset()
    dense, model = (m.cuda() for m in pair(stack()))  # moved after patching
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    x = rows(512).cuda()
    expected = gradients(dense, dense(x).square().sum())
    for _ in range(3):
        run(x).square().sum().backward()
        torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            actual = gradients(model, run(x).square().sum())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal_gradients(actual, expected)
    assert bitsparse.arena_stats(model)[x.device].missed_tiles == 0
    assert arena_bytes(model) == 0
