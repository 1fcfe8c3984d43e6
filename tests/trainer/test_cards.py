"""What the trainer believes about a card: its peak speed and its room."""

from types import SimpleNamespace

import pytest
import torch

from speedrun.hardware import cards, memory
from speedrun.hardware.memory import GIB, MIB

import toy

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("name", "flops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A100 80GB PCIe", 312e12),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA H200 NVL", 835e12),
        ("NVIDIA GH200 480GB", 989e12),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_a_card_is_known_by_whole_words(name, flops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert cards.peak_flops(GPU) == flops
    assert cards.peak_flops(toy.CPU) is None


@pytest.mark.parametrize(
    ("is_integrated", "cap", "expected"),
    [
        (False, 0, 3 * GIB - 256 * MIB),
        (False, 2, 2 * GIB),
        (False, 3, 3 * GIB - 256 * MIB),
        (True, 0, 101 * GIB - 256 * MIB),
        (True, 8, 8 * GIB),
    ],
)
def test_the_reserve_comes_out_of_free_memory_and_a_page_cache_is_free(
    is_integrated, cap, expected, monkeypatch, tmp_path
):
    monkeypatch.setattr(memory, "MEMINFO", tmp_path / "meminfo")
    memory.MEMINFO.write_text(f"MemFree:         {2 * 2**20} kB\nMemAvailable:   {100 * 2**20} kB\n")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * GIB, 120 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=is_integrated))
    assert memory.capacity(cap, GPU) == expected
