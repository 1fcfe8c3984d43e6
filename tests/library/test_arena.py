import copy
import re
import warnings

import pytest
import torch
from blocks import make_block

from bitsparse import Arena, ffn


@pytest.fixture
def block(device):
    return make_block(128, 8, 64, torch.float32, device)[0]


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


def test_a_copy_is_an_arena_of_its_own(block, device):
    arena = Arena(50_000, device)
    twin = copy.deepcopy(arena)
    assert run(block, twin)[0].capacity_bytes == 50_000 and arena.stats().tiles == 0


@pytest.mark.parametrize("nbytes", [-1, 2**36])
def test_impossible_sizes_are_refused(nbytes):
    with pytest.raises(ValueError, match="an arena holds from 0"):
        Arena(nbytes, "cpu")
