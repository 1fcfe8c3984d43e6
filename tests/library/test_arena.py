import copy
import re
import warnings
from unittest import mock

import pytest
import torch
from blocks import assert_equal_to_dense, make_block, results

import bitsparse.storage.arena
from bitsparse import Arena, ffn
from bitsparse.reference import tiles as reference
from bitsparse.storage import keeping


@pytest.fixture
def block(device):
    return make_block(128, 8, 64, torch.float32, device)[0]


def test_a_reading_stays_as_it_arrived_when_its_memory_is_used_again():
    readings = bitsparse.storage.arena.Readings()
    with torch.inference_mode():
        first = readings.request(torch.tensor([7, 1, 0]), "first")
    assert readings.take() == [first]
    second = readings.request(torch.tensor([5, 0, 0]), "second")
    assert second.copy is first.copy and readings.arrived() == [second]
    assert first.has_arrived() and (first.counts, second.counts) == ([7, 1, 0], [5, 0, 0])


def run(block, arena, passes=1, reset=True):
    """Returns the last pass's stats, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(passes):
            if reset:
                arena.reset()
            ffn(*block, arena=arena)
            stats = arena.stats()
    return stats, [str(warning.message) for warning in caught if "BitSparse" in str(warning.message)]


def test_demand_is_the_size_that_just_fits(block, device):
    demand = run(block, Arena(0, device))[0].demand_bytes
    assert run(block, Arena(demand, device))[0] == (demand, demand, demand, 2, 0)
    assert run(block, Arena(demand - 16, device))[0].missed_tiles == 1


def test_a_self_sizing_arena_follows_demand_up_and_down(block, device):
    arena, few = Arena(device=device), [block[0][:20], *block[1:]]
    assert run(block, arena)[0].missed_tiles == 2
    for tensors, passes in (block, 2), (few, 34), (block, 3):
        stats, said = run(tensors, arena, passes)
        assert stats.missed_tiles == 0 and stats.capacity_bytes <= 1.25 * stats.demand_bytes and not said


def test_lasting_misses_are_reported_once_with_a_size_that_does(block, device):
    arena = Arena(1024, device)
    assert run(block, arena, 50)[1] == []
    (said,) = run(block, arena, 200)[1]
    size = int(re.search(r"([\d,]+) bytes would do", said)[1].replace(",", ""))
    stats, said = run(block, Arena(size, device), 110)
    assert stats.missed_tiles == 0 and size < 1.2 * stats.demand_bytes and not said


def test_misses_are_not_reported_while_demand_falls(block, device):
    arena = Arena(1024, device)
    for _ in range(120):
        block[3].data -= 0.004
        stats, said = run(block, arena)
        assert stats.missed_tiles and not said


def test_a_forgotten_reset_is_reported_once(block, device):
    (said,) = run(block, Arena(50_000, device), 520, reset=False)[1]
    assert "never been reset" in said


def test_a_reset_before_every_backward_is_reported(block, device):
    arena = Arena(50_000, device)
    y = ffn(*block, arena=arena).sum()
    arena.reset()
    with pytest.warns(RuntimeWarning, match="between forward and backward"):
        for _ in range(256):
            y.backward(retain_graph=True)


@pytest.mark.parametrize("nbytes", [1024, None])
def test_a_captured_arena_reads_nothing_in_the_capture_and_follows_replays(nbytes):
    """A replay is played here by writing the counters as the captured kernels would."""
    block, arena = make_block(128, 8, 64, torch.float32, "cpu")[0], Arena(nbytes, "cpu")
    with (
        mock.patch.object(bitsparse.storage.arena, "is_capturing", return_value=True),
        mock.patch.object(arena._readings, "request", side_effect=AssertionError),
        mock.patch.object(arena, "_take_readings", side_effect=AssertionError),
    ):
        run(block, arena, 2)
        captured = run(block, arena, 299, reset=False)[0]
    buffer, counters = arena._store.values, arena._store.counters.clone()
    assert captured.tiles == 600
    assert run(block, arena)[0].tiles == 2  # an eager pass in between
    with pytest.warns(RuntimeWarning, match="bytes would do"):
        for _ in range(110):
            arena.reset()
            arena._store.counters.add_(counters)
            assert arena.stats() == captured
    assert arena._store.values is buffer


@pytest.mark.gpu
def test_replays_give_dense_gradients_as_the_density_changes():
    (block, dy), arena = make_block(512, 64, 256, torch.bfloat16, "cuda"), Arena(120_000, "cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        results(ffn(*block, arena=arena), block, dy)
    torch.cuda.synchronize()
    arena.reset()
    with torch.cuda.graph(graph):
        got = results(ffn(*block, arena=arena), block, dy)
    for shift, misses in (0, False), (2, True), (-2, False):
        block[3].data += shift
        arena.reset()
        graph.replay()
        assert_equal_to_dense(got, block, dy)
        assert arena.stats().tiles == 32 and bool(arena.stats().missed_tiles) == misses


def test_a_reset_leaves_its_values_to_an_op_that_another_thread_is_still_in():
    arena, matrix = Arena(50_000, "cpu"), torch.randn(64, 64).relu()
    tiles, _ = keeping.claim(arena.handle, 1, matrix, False)
    reference.pack(matrix, tiles)
    arena.reset()
    reference.pack(2 * matrix, keeping.claim(arena.handle, 1, matrix, False)[0])
    reference.unpack(found := torch.empty_like(matrix), tiles)
    assert torch.equal(found, matrix)


def test_a_copy_is_an_arena_of_its_own(block, device):
    arena = Arena(50_000, device)
    twin = copy.deepcopy(arena)
    assert run(block, twin)[0].capacity_bytes == 50_000 and arena.stats().tiles == 0


@pytest.mark.parametrize("nbytes", [-1, 2**36])
def test_impossible_sizes_are_refused(nbytes):
    with pytest.raises(ValueError, match="an arena holds from 0"):
        Arena(nbytes, "cpu")
