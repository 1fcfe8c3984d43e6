"""What the data sheets say about a card."""

import re

import torch

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by words of the card's name. The first that fits counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989, "A100": 312}


def peak_flops(device: torch.device) -> float | None:
    """Dense bf16 FLOP/s, or None for a CPU, a slice of a card, or a card that the table lacks."""
    if device.type != "cuda":
        return None
    words = set(re.findall(r"\w+", torch.cuda.get_device_name(device)))
    if "MIG" in words:
        return None
    return next((tflops * 1e12 for card, tflops in _PEAK_TFLOPS.items() if words.issuperset(card.split())), None)
